"""The meter's times against a stopwatch. On a CPU, only bounds that hold under any load are asserted."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from tests.gpu.comparison import assert_counted, open_meter
from tests.support.counting import step_of

pytestmark = pytest.mark.exclusive


class Work:
    """One large 16-bit layer. A step is 2.2 TFLOP on a GPU, which takes far longer than launching it."""

    def __init__(self, device):
        size = 8192 if device == "cuda" else 32
        lacks_bf16 = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
        dtype = torch.float16 if lacks_bf16 else torch.bfloat16
        self.flops = 2 * 2 * size**3  # forward and the weight's gradient
        self.model = torch.nn.Linear(size, size, bias=False, device=device, dtype=dtype)
        self.batch = torch.randn(size, size, device=device, dtype=dtype)
        self.backend = torch.get_device_module(device)
        self.steps(None, 200)  # until the clocks have settled
        self.backend.synchronize()

    def steps(self, meter, count, passes=1):
        for _ in range(count):
            with step_of(meter, self.batch):
                for _ in range(passes):
                    self.model.zero_grad()
                    self.model(self.batch).backward(self.batch)


@pytest.fixture
def work(device, host):
    return Work(device)


@pytest.mark.parametrize("stream", ["default_stream", "side_stream"])
def test_step_time_is_within_one_percent_of_a_synchronised_stopwatch(
    device, work, host, stream, record_property
):
    with Meter(work.model) as meter:
        work.steps(meter, 5)
        work.backend.synchronize()
        with work.backend.stream(work.backend.Stream()) if stream == "side_stream" else nullcontext():
            work.steps(meter, 5)
            meter.state_dict()  # waits for the device
            before, started = meter.snapshot().seconds["step"], host.monotonic()
            work.steps(meter, 500)
            work.backend.synchronize()
            stopwatch = host.monotonic() - started
    booked = meter.snapshot().seconds["step"] - before
    record_property("step time", f"{booked:.4f} s")
    record_property("stopwatch", f"{stopwatch:.4f} s")
    assert_counted(meter.snapshot(), work.flops, steps=510)
    assert booked == approx(stopwatch, rel=0.01) if device == "cuda" else 0 < booked <= stopwatch


def test_a_large_16_bit_matmul_is_between_half_and_all_of_the_peak(device, work, record_property):
    with Meter(work.model) as meter:
        work.steps(meter, 100)
    snapshot = meter.snapshot()
    assert_counted(snapshot, work.flops, steps=100)
    assert snapshot.peak_source == ("datasheet" if device == "cuda" else "measured")
    record_property("MFU", f"{snapshot.mfu:.1%} of {snapshot.peak_flops / 1e12:.4g} TFLOP/s")
    if device == "cuda":
        assert 0.5 < snapshot.mfu < (1.2 if "GeForce" in snapshot.device else 1)


def test_a_fetch_that_hides_behind_the_device_is_not_data_wait(device, work, host, record_property):
    with Meter(work.model) as meter:
        for _ in meter.batches(host.sleep(0.001) for _ in range(50)):
            work.steps(meter, 1, passes=5)
    waited = meter.snapshot().seconds["data_wait"]
    record_property("data wait", f"{1000 * waited:.2f} ms")
    assert_counted(meter.snapshot(), 5 * work.flops, steps=50)
    # A CPU has no queue to hide behind. The first fetch is start-up.
    assert waited < 0.2 * 50 * 0.001 if device == "cuda" else waited >= 49 * 0.001


def test_a_fetch_that_starves_the_device_is_data_wait(device, work, host, record_property):
    fetches = []

    def loader():
        for _ in range(11):
            started = host.monotonic()
            host.sleep(0.03)
            fetches.append(host.monotonic() - started)
            yield

    with Meter(work.model) as meter:
        for _ in meter.batches(loader()):
            work.steps(meter, 1)
            work.backend.synchronize()  # as `loss.item()` would
    waited, stopwatch = meter.snapshot().seconds["data_wait"], sum(fetches[1:])  # the first is start-up
    record_property("data wait", f"{waited:.4f} s")
    record_property("stopwatch", f"{stopwatch:.4f} s")
    assert waited == approx(stopwatch, rel=0.05) if device == "cuda" else waited >= stopwatch


def test_queued_steps_are_not_booked_to_the_phase_that_waits_for_them(device, work, host, record_property):
    with Meter(work.model) as meter:
        work.steps(meter, 25, passes=4)
        with meter.phase("checkpoint"):
            work.backend.synchronize()  # as copying the weights to the host would
            started = host.monotonic()
            host.sleep(0.2)
            stopwatch = host.monotonic() - started
    booked = meter.snapshot().seconds["checkpoint"]
    record_property("checkpoint", f"{booked:.4f} s")
    record_property("stopwatch", f"{stopwatch:.4f} s")
    assert booked == approx(stopwatch, rel=0.05) if device == "cuda" else booked >= stopwatch


@contextmanager
def synchronising_forbidden():
    with mock.patch.object(torch.cuda.Event, "synchronize", None):  # which the debug mode would not report
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Polling an event is a wait too, and would have kept the queue empty.
    assert not torch.cuda.current_stream().query(), "the host did not run ahead of the device"


@pytest.mark.parametrize("way", ["meter", "attach"])
def test_no_step_synchronises(device, work, way):
    optimizer = torch.optim.SGD(work.model.parameters(), lr=0)
    masked = {"x": work.batch, "attention_mask": torch.ones(4, 4, dtype=torch.long, device=device)}
    with (
        open_meter(way, work.model, optimizer) as meter,
        synchronising_forbidden() if device == "cuda" else nullcontext(),
    ):
        for _ in range(200):
            with step_of(way == "meter" and meter, masked):
                work.steps(None, 1)
                optimizer.step()
            meter.snapshot()
    assert_counted(meter.snapshot(), work.flops, steps=200)
