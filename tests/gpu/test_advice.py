"""The advice, against what its fixes saved on an H100 and against what they save on this card."""

from dataclasses import replace

import pytest
import torch
from pytest import approx

from benchmarks.advice import describe, rounds_of
from benchmarks.ordinary_jobs import JOBS
from mfu_meter import Meter
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.step_times import train_share
from tests.card.state import simulated_card
from tests.gpu.test_whole_jobs import llama

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive, pytest.mark.filterwarnings("ignore")]


def advice_for_llama(
    host, rows, length, milliseconds, update_milliseconds, *, fused=True, checkpointing=False
):
    """The ops are real, and the times are those that an H100 took. Returns each kind's gain, and the findings."""
    if not simulated_card():
        pytest.skip("it sets the simulated card's times")
    pytest.importorskip("transformers")
    model, ids = llama().train(), torch.zeros(rows, length, dtype=torch.long, device="cuda")
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)

    def end_backward(weight):
        torch.cuda.synchronize()
        host.sleep(began + (milliseconds - update_milliseconds) / 1000 - host.monotonic())

    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(end_backward)
    with Meter(model, explain="off") as meter:
        for _ in range(8):
            with meter.step(ids):
                began = host.monotonic()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(ids, labels=ids).loss
                loss.backward()
                host.sleep(update_milliseconds / 1000)
                optimizer.step()
                optimizer.zero_grad()
    job = Job([replace(meter._core.details(), framework="huggingface")])
    assert job.step_seconds == approx(milliseconds / 1000, rel=0.02)
    return {each.kind: (each.gain / train_share(job), each.action) for each in findings_of(job)}


@pytest.mark.slow
def test_on_an_h100_compiling_saved_31_percent_and_fusing_10(host):
    """The update's times are its bytes at 85% of the bandwidth, which gives the 23 ms that fusing saved."""
    found = advice_for_llama(host, 4, 2048, 205, 12)
    assert list(found) == ["eager"] and found["eager"][0] == approx(1 - 141 / 205, abs=0.05)
    assert "torch_compile=True in" in found["eager"][1]
    found = advice_for_llama(host, 4, 2048, 228, 35, fused=False)
    assert next(iter(found)) == "eager" and found["optimizer"][0] == approx(1 - 205 / 228, abs=0.02)
    assert 'optim="adamw_torch_fused"' in found["optimizer"][1]


@pytest.mark.slow
def test_on_an_h100_a_small_batch_was_bound_by_launches_and_checkpointing_cost_32_percent(host):
    found = advice_for_llama(host, 1, 1024, 90, 12, checkpointing=True)
    assert set(found) == {"batch_size", "launch_bound", "recomputation"}
    assert (
        found["recomputation"][0] == approx(1 - 61 / 90, abs=0.05)
        and "reduce-overhead" in found["launch_bound"][1]
    )


@pytest.mark.parametrize(
    ("host_us", "card_us", "is_launch_bound"),
    [(300, 20, True), (60, 10, True), (10, 60, False), (100, 300, False)],
)
def test_it_sees_which_of_host_and_card_waits_for_the_other(on_card, host_us, card_us, is_launch_bound):
    """Steps of equal length and equal ops can be bound by either. A layer has three ops."""

    def spend(*_):
        on_card.launch(card_us / 2e6, host_us / 2e6)

    model = torch.nn.Sequential(
        *(torch.nn.Linear(8, 8, bias=False, dtype=torch.bfloat16) for _ in range(100))
    )
    for layer in model:
        layer.register_forward_hook(spend)
        layer.weight.register_hook(spend)
    with Meter(model, explain="off") as meter:
        for _ in range(20):
            with meter.step(batch := torch.ones(8, 8, dtype=torch.bfloat16)):
                loss = model(batch).sum()
                loss.backward()
            torch.cuda.synchronize()
    assert ("launch_bound" in {each.kind for each in findings_of(meter._core.job())}) == is_launch_bound


@pytest.mark.slow
@pytest.mark.real_card("its kernels' times")
@pytest.mark.parametrize("name", JOBS)
def test_the_first_advice_comes_true(name, record_property):
    """Compiling would outlast a case's limit. `python -m benchmarks.advice --device cuda` has it, and every round."""
    pytest.importorskip({"classify": "lightning", "regress": "torch"}.get(name, "transformers"))
    first = next(rounds_of(name, "cuda", 1, compiles=False))
    record_property("samples/s | promised / measured | best unnamed", describe(first))
    assert first.advice and first.names_the_largest_gain and first.keeps_its_bounds
    assert first.measured[first.advice[0].fix] == approx(first.advice[0].gain, abs=0.25)
