"""Traces that the installed torch exports on this machine's CPU."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

from mfu_meter.explain.traces.analysis import analyze
from mfu_meter.explain.traces.files import read_trace
from mfu_meter.explain.traces.ranks import slowest_of
from tests.support.programs import torchrun

pytestmark = pytest.mark.filterwarnings("ignore")


def profiled(step, name="trace.json"):
    """Three steps, after one that is not recorded."""
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=1, active=3, repeat=1),
        record_shapes=True,
        on_trace_ready=lambda done: done.export_chrome_trace(name),
    ) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    return analyze(read_trace(Path(name)))


@pytest.mark.parametrize("way", ["eager", "compiled", "closure"])
def test_a_training_loop(way):
    model = nn.Sequential(nn.Linear(32, 48, bias=False), nn.GELU(), nn.Linear(48, 16, bias=False))
    optimizer = torch.optim.AdamW(model.parameters())
    forward, batch = torch.compile(model) if way == "compiled" else model, torch.randn(64, 32)

    def closure():
        forward(batch).sum().backward()

    def step():
        if way != "closure":
            closure()
        optimizer.step(closure if way == "closure" else None)

    step()
    analysis = profiled(step, "trace.json.gz")
    got = analysis.profile
    # Forward and the weights' gradients for both layers, and the input's gradient for the second.
    flops = 2 * 64 * (2 * 32 * 48 + 3 * 48 * 16)
    assert sum(each.calls * each.shape.flops for each in analysis.matmuls) == 3 * flops
    assert (got.steps, got.has_device, got.communication_seconds) == (3, False, 0)
    assert got.kernel_seconds["matmul"] == approx(sum(each.seconds for each in analysis.matmuls))
    assert got.kernel_seconds["optimizer"] > 0 and got.kernel_seconds["other"] > 0
    assert sum(got.kernel_seconds.values()) == approx(got.compute_seconds, rel=1e-3)


def test_convolutions_are_matmuls_and_fused_attention_is_attention():
    convolution, heads = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 16, 16, requires_grad=True)
    kinds = profiled(lambda: convolution(heads).sum().backward()).profile.kernel_seconds
    assert kinds["matmul"] > 0 == kinds["attention"]
    attend = nn.functional.scaled_dot_product_attention
    kinds = profiled(lambda: attend(heads, heads, heads).sum().backward()).profile.kernel_seconds
    assert kinds["attention"] > 0 == kinds["matmul"]


@pytest.mark.slow
def test_ddp_over_gloo_shows_the_rank_that_the_other_waits_for():
    Path("train.py").write_text("""
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    dist.barrier()
    for _ in range(3):
        loss = model(torch.ones(2, 8)).sum()
        time.sleep(rank)
        loss.backward()
profiler.export_chrome_trace(f"{rank}.json")
dist.destroy_process_group()
""")
    torchrun("train.py")
    waiting, late = ranks = [analyze(read_trace(Path(f"{rank}.json"))) for rank in (0, 1)]
    assert slowest_of(ranks).rank == 1
    assert (waiting.profile.verdict, late.profile.verdict) == ("communication-bound", "launch-bound")
