"""A stream that does not finish, as when a collective's peer has died. On a CPU there is only the flush to check."""

import json
import signal
from pathlib import Path

import pytest
import torch

from mfu_meter import Meter
from tests.gpu.comparison import sgd_step
from tests.gpu.models import MLP, mlp, rows
from tests.support.programs import NOTHING, run_python

pytestmark = pytest.mark.exclusive

FINISHED_STEPS = 10
PATIENCE_SECONDS = 10
HANG_CYCLES = 26_000_000_000  # 13 s at 2 GHz, an H100's top clock


@pytest.fixture
def hung_meter(device, host):
    """A meter whose last step is stuck on the device."""
    model, batch = mlp().to(device), rows().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Meter(model, run_dir="run") as meter:
        for _ in range(FINISHED_STEPS):
            with meter.step(batch):
                sgd_step(model, optimizer, batch)
        torch.get_device_module(device).synchronize()
        with meter.step(batch):
            sgd_step(model, optimizer, batch)
            if device == "cuda":
                torch.cuda._sleep(HANG_CYCLES)
        yield meter


def assert_gives_up(call, device, host, record_property):
    started = host.monotonic()
    call()
    seconds = host.monotonic() - started
    record_property("returned after", f"{seconds:.2f} s")
    if device == "cuda":
        assert not torch.cuda.current_stream().query(), (
            f"it waited {seconds:.1f} s, until the device was done"
        )
        assert seconds < PATIENCE_SECONDS


def test_close_gives_up_and_flushes(device, hung_meter, host, record_property):
    assert_gives_up(hung_meter.close, device, host, record_property)
    run_python("-m", "mfu_meter", "report", "run", "--json", "report.json", imported=NOTHING)
    report = json.loads(Path("report.json").read_text())
    assert report["status"] in ("finished", "failed")  # which only the last flush writes
    assert report["steps"] in (FINISHED_STEPS, FINISHED_STEPS + 1)  # the stuck step may be credited or not
    assert report["model_flops"] == report["steps"] * MLP
    assert json.loads(Path("run/ledger.json").read_text())["totals"]["kept"]["flops"] == report["model_flops"]


def test_state_dict_in_a_signal_handler_gives_up(device, hung_meter, host, record_property):
    states = []
    before = signal.signal(signal.SIGUSR1, lambda *_: states.append(hung_meter.state_dict()))
    try:
        assert_gives_up(lambda: signal.raise_signal(signal.SIGUSR1), device, host, record_property)
    finally:
        signal.signal(signal.SIGUSR1, before)
    kept = json.loads(states[0]["mfu_meter"])["totals"]["kept"]
    assert kept["flops"] in (FINISHED_STEPS * MLP, (FINISHED_STEPS + 1) * MLP)


@pytest.mark.gpu
def test_close_waits_for_a_healthy_step_that_is_long(card_clock):
    with Meter(mlp().cuda(), flops_per_step=1e9) as meter:
        for step in range(4):
            with meter.step():
                card_clock.launch(20)
            if step < 2:
                torch.cuda.synchronize()
    assert meter.snapshot().steps == 4
