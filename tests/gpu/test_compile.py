"""Inductor, CUDA graphs, and compiled code inside activation checkpoints."""

import time

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from tests.gpu.comparison import REORDERED_SUMS, Comparison, assert_counted, compiled
from tests.gpu.models import LINEAR, MLP, linear, mlp, rows
from tests.support import zoo
from tests.support.counting import count

PAST_AN_AUDIT = 70  # the meter counts again between steps 32 and 63, by when a CUDA graph is being replayed


@pytest.mark.parametrize("way", ["meter", "attach"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(device, compare, mode, way, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay  # how many each run has made

    def counted_replay(graph):
        replays[-1] += 1
        replay(graph)

    def prepare(model):
        replays.append(0)
        return torch.compile(model, mode=mode, fullgraph=True)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted_replay)
    snapshot = compare.loop(mlp(), rows(), way=way, steps=PAST_AN_AUDIT, prepare=prepare)
    assert_counted(snapshot, MLP, steps=PAST_AN_AUDIT)
    assert snapshot.seconds["compile"] > 0
    if (device, mode) == ("cuda", "reduce-overhead"):  # forward and backward, but for a few steps of warm-up
        assert replays[0] == replays[1] >= 2 * (PAST_AN_AUDIT - 5)


class HandsOnAMask(nn.Module):
    """Three graphs, of which the first gives the second a mask that the program drops before the third."""

    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()

    def forward(self, x):
        x, mask = self.first(x), x > 0
        torch._dynamo.graph_break()
        x = self.second(x) * mask
        del mask
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["meter", "attach"])
def test_reduce_overhead_records_no_more_graphs(way, monkeypatch, record_property):
    captures, begin = [], torch.cuda.CUDAGraph.capture_begin  # how many each run has made

    def counted_begin(*args, **kwargs):
        captures[-1] += 1
        begin(*args, **kwargs)

    def prepare(model):
        captures.append(0)
        return torch.compile(model, mode="reduce-overhead")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", counted_begin)
    compare = Comparison("cuda", record_property)
    snapshot = compare.loop(HandsOnAMask(), rows(), way=way, steps=PAST_AN_AUDIT, prepare=prepare)
    record_property("graphs", f"{captures[0]}, and {captures[1]} unmetered")
    assert_counted(snapshot, MLP, steps=PAST_AN_AUDIT)
    assert captures[0] == captures[1] >= 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize("blocks", ["plain", "checkpointed"])
def test_a_compiled_gpt_under_autocast(device, compare, blocks):
    model = zoo.GPT(zoo.non_reentrant) if blocks == "checkpointed" else zoo.GPT()
    snapshot = compare.loop(
        model, zoo.ids(), prepare=lambda model: Autocast(model, device), tolerance=REORDERED_SUMS
    )
    again = zoo.ATTENTION // 2 + (zoo.BLOCK if blocks == "checkpointed" else 0)  # Q K^T, and the whole block
    assert_counted(snapshot, zoo.gpt_flops(), recomputed=zoo.LAYERS * again)
    assert snapshot.flops_by_precision == {"bf16": snapshot.model_flops}


class Autocast(nn.Module):
    """Compiles `model`, and calls it under bf16 autocast."""

    def __init__(self, model, device):
        super().__init__()
        self.model, self.device = compiled(model, device), device

    def forward(self, batch):
        with torch.autocast(self.device, torch.bfloat16):
            return self.model(batch)


class CheckpointedBlocks(nn.Module):
    """Each block is two layers, and the first of them is compiled."""

    COUNT = 16

    def __init__(self, device, reentrant):
        super().__init__()
        self.first, self.second = (nn.ModuleList(linear() for _ in range(self.COUNT)) for _ in range(2))
        self.reentrant = reentrant
        self.gated = compiled(lambda x, weight: nn.functional.silu(x @ weight), device)

    def block(self, index, x):
        # tanh keeps its output, so the second forward must run to the end.
        return torch.tanh(x + self.second[index](self.gated(x, self.first[index].weight)))

    def forward(self, x):
        for index in range(self.COUNT):
            x = checkpoint(self.block, index, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
def test_checkpointing_with_a_compiled_part(device, compare, kind):
    """On a GPU the second forward runs on the device's thread, which numbers its autograd nodes apart."""
    model = CheckpointedBlocks(device, kind == "reentrant").to(device)
    batch, forward = rows().to(device).requires_grad_(), model.COUNT * 2 * LINEAR
    # In a fresh process both threads start near 0, and each step shifts which of their numbers coincide.
    for _ in range(6):
        snapshot = count(lambda: model(batch).sum().backward(), batch, model)
        assert_counted(snapshot, 3 * forward, recomputed=forward, steps=1)
    assert_counted(compare.loop(model, batch), 3 * forward, recomputed=forward)


def test_a_backward_that_compiles_on_first_use_is_compile_time(device, record_property):
    def slowly(graph, inputs):
        time.sleep(0.3)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=lambda graph, inputs: make_boxed_func(graph), bw_compiler=slowly)
    model, batch = torch.compile(mlp().to(device), backend=backend), rows().to(device)
    with Meter(model) as meter, meter.step(batch):
        loss = model(batch).sum()
        after_forward = meter.snapshot().seconds["compile"]
        loss.backward()
    booked = meter.snapshot().seconds["compile"] - after_forward
    record_property("booked of 0.3 s", f"{booked:.3f} s")
    assert booked >= 0.3
    assert_counted(meter.snapshot(), MLP, steps=1)
