"""`explain="profile"`: the real profiler on a few steps, which on a GPU is CUPTI."""

import threading
import time

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.explain import profiler
from tests.gpu.comparison import assert_counted, compiled, open_meter, sgd_step
from tests.gpu.models import MLP, mlp, rows
from tests.support.counting import step_of
from tests.support.lin import LIN, Loop

STEPS = 12
each_way = pytest.mark.parametrize("way", ["meter", "attach"])


def profiled(device, compare, way, prepare=lambda model: model, after_step=lambda: None):
    """The snapshot and the profile of a run that ended as one with no meter does."""
    meters = []

    def train(metered):
        model, batch, losses = mlp().to(device), rows().to(device), []
        optimizer, forward = torch.optim.SGD(model.parameters(), lr=0.01), prepare(model)
        with open_meter(metered and way, forward, optimizer, explain="profile") as meter:
            for _ in range(STEPS):
                with step_of(way == "meter" and meter, batch):
                    losses.append(sgd_step(forward, optimizer, batch))
                after_step()
        meters.append(meter)
        return meter, model, losses

    return compare.runs(train), meters[0]._core.details().profile


@each_way
@pytest.mark.real_card("CUPTI")
def test_a_loop_that_pauses_between_steps_is_launch_bound(device, compare, way, record_property):
    snapshot, profile = profiled(device, compare, way, after_step=lambda: time.sleep(0.03))
    assert_counted(snapshot, MLP, steps=STEPS)
    record_property("idle", f"{profile.idle_seconds / profile.total_seconds:.1%}")
    record_property("meter's time", f"{snapshot.meter_seconds:.2f} s")
    assert (profile.steps, profile.has_device, profile.verdict) == (3, device == "cuda", "launch-bound")
    assert profile.idle_seconds >= 2 * 0.03  # the pauses between three steps
    assert profile.kernel_seconds["matmul"] > 0 and profile.kernel_seconds["optimizer"] > 0
    parts = (profile.compute_seconds, profile.exposed_copy_seconds, profile.idle_seconds)
    assert sum(parts) == approx(profile.total_seconds)


@each_way
@pytest.mark.real_card("CUPTI")
def test_a_compiled_model_is_not_compiled_again(device, compare, way):
    graphs = []

    def count_graphs():
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    snapshot, profile = profiled(device, compare, way, lambda model: compiled(model, device), count_graphs)
    assert_counted(snapshot, MLP, steps=STEPS)
    assert len(set(graphs[:STEPS])) == 1
    assert profile.steps == 3 and profile.kernel_seconds["matmul"] > 0


@pytest.mark.gpu
@pytest.mark.exclusive
@pytest.mark.real_card("CUPTI")
def test_how_much_slower_launches_are_after_a_capture(record_property):
    """Torch leaves CUPTI attached. This measures what that costs a loop that is bound by its launches."""
    model, batch = mlp().cuda(), rows().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step_seconds(steps=500):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            sgd_step(model, optimizer, batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    before = min(step_seconds() for _ in range(3))
    with open_meter("attach", model, optimizer, explain="profile") as meter:
        step_seconds(STEPS)
    after = min(step_seconds() for _ in range(3))
    record_property("step before", f"{before * 1e6:.0f} us")
    record_property("step after", f"{after * 1e6:.0f} us")
    assert meter._core.details().profile.has_device


def test_steps_are_not_timed_while_the_trace_is_read(clock, monkeypatch):
    may_finish, read = threading.Event(), profiler.profile_of
    monkeypatch.setattr(profiler, "profile_of", lambda path: may_finish.wait() and read(path))
    loop = Loop(clock)
    with Meter(loop.model, explain="profile", peak_flops=LIN / 0.4 * 10) as meter:
        loop.steps(meter, 4, seconds=0.1)
        loop.steps(meter, 3 + 4, seconds=0.2)  # three are captured, and four share the GIL with the reader
        may_finish.set()
    assert meter.snapshot().mfu == approx(0.4)
