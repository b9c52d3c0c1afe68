"""Steps that use several streams. An event on a side stream says nothing of when the step's own work ran."""

from contextlib import nullcontext

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from tests.gpu.comparison import open_meter
from tests.gpu.test_timing import Work
from tests.support.counting import step_of

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive, pytest.mark.parametrize("way", ["meter", "attach"])]

STEPS = 200


def fetches_on_a_copy_stream(work, side, fetch, teacher):
    """As torchrec's train pipelines do."""
    output = work.model(work.batch)
    with torch.cuda.stream(side):
        fetch()
    output.backward(work.batch)


def begins_with_a_teacher_on_a_side_stream(work, side, fetch, teacher):
    with torch.cuda.stream(side), torch.no_grad():
        teacher(work.batch[:1])
    work.steps(None, 1)


def computes_on_a_side_stream(work, side, fetch, teacher):
    """And never joins it to the stream that the step began on."""
    with torch.cuda.stream(side):
        work.steps(None, 1)
    fetch()


@pytest.mark.parametrize(
    "step", [fetches_on_a_copy_stream, begins_with_a_teacher_on_a_side_stream, computes_on_a_side_stream]
)
def test_step_time_and_mfu_are_a_synchronised_stopwatchs(host, way, step, record_property):
    work, side = Work("cuda"), torch.cuda.Stream()
    teacher = torch.nn.Linear(8192, 8, device="cuda", dtype=work.batch.dtype).requires_grad_(False)
    optimizer, loader = torch.optim.SGD(work.model.parameters(), lr=0), DataLoader(range(2 * STEPS))
    with open_meter(way, [work.model, teacher], optimizer) as meter:
        batches = iter(meter.batches(loader) if way == "meter" else loader)

        def steps(count):
            for _ in range(count):
                with step_of(way == "meter" and meter, work.batch):
                    step(work, side, lambda: next(batches), teacher)
                    with torch.cuda.stream(side) if step is computes_on_a_side_stream else nullcontext():
                        optimizer.step()
                host.sleep(0.001)  # less than a step takes the card, which thus never idles

        steps(5)
        torch.cuda.synchronize(), meter.state_dict()
        before, started = meter.snapshot().seconds["step"], host.monotonic()
        steps(STEPS)
        torch.cuda.synchronize()
        stopwatch = host.monotonic() - started
    snapshot = meter.snapshot()
    booked = snapshot.seconds["step"] - before
    record_property("step time", f"{booked:.4f} s, and {stopwatch:.4f} s by the stopwatch")
    assert booked == approx(stopwatch, rel=0.02)
    assert snapshot.compute_mfu == approx(STEPS * work.flops / stopwatch / snapshot.peak_flops, abs=0.02)
