"""A run's status, and the time at its two ends."""

import signal
import socket
import time

import pytest
import torch
from prometheus_client import CollectorRegistry

from mfu_meter import Meter, attach
from mfu_meter.cli.arguments import read_job
from tests.support.jobs import Attempt, ledger_in
from tests.support.lin import layer, rows
from tests.support.programs import NOTHING, run_python, start_python
from tests.support.time import eventually


@pytest.fixture
def handled():
    """The script's own handlers, which only take note."""
    before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def train(clock, steps, *, signals=None, update_seconds=lambda step: 0, **options):
    model = layer()
    optimizer, done = torch.optim.Adam(model.parameters()), []
    meter = attach(model, optimizer, run_dir="run", peak_flops=1e9, **options)
    optimizer.register_step_pre_hook(lambda *_: clock.sleep(update_seconds(len(done) + 1)))
    for step in range(steps):
        model(rows()).sum().backward()
        clock.sleep(0.125)
        done.append(optimizer.step())
        if step in (signals or {}):
            signal.raise_signal(signals[step])
    return meter


@pytest.mark.parametrize(
    ("steps", "total", "signals", "status"),
    [
        pytest.param(10, None, {}, "finished", id="no total"),
        pytest.param(10, 10, {}, "finished", id="at its total"),
        pytest.param(10, 1000, {}, "stopped", id="short of its total"),
        pytest.param(10, None, {9: signal.SIGTERM}, "stopped", id="preempted"),
        pytest.param(200, None, {5: signal.SIGTERM}, "stopped", id="preempted, and ends its epoch"),
        pytest.param(10, None, {9: signal.SIGUSR1}, "stopped", id="warned of its time limit"),
        pytest.param(200, None, {5: signal.SIGUSR1}, "finished", id="asked to save, and goes on"),
        pytest.param(10, 10, {9: signal.SIGTERM}, "finished", id="preempted at its last step"),
    ],
)
def test_a_loop_that_ends_in_good_order(clock, handled, steps, total, signals, status):
    registry = CollectorRegistry()
    train(clock, steps, signals=signals, total_steps=total, registry=registry, run="r").close()
    shown = [
        each for family in registry.collect() for each in family.samples if each.name == "mfu_meter_status"
    ]
    assert [(each.labels["status"], each.value) for each in shown] == [(status, 1)]
    assert registry.get_sample_value("mfu_meter_finished", {"run": "r", "rank": "0"}) == (
        status == "finished"
    )
    assert read_job("run").status == status
    assert train(clock, 2).snapshot().restarts == (status == "stopped")


def test_a_programs_own_wake_up_descriptor_is_left_to_it(clock):
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        train(clock, 2).close()
        assert signal.set_wakeup_fd(-1) == writer.fileno()
    train(clock, 2).close()
    assert signal.set_wakeup_fd(-1) == -1


def test_forked_workers_that_leave_by_os_exit_are_no_restarts():
    script = """
import os, torch, mfu_meter
for _ in range(2):
    if os.fork() == 0:
        mfu_meter.attach(model := torch.nn.Linear(4, 4), run_dir="run", peak_flops=1e12)
        model(torch.ones(2, 4)).sum().backward()
        os._exit(0)
    assert os.wait()[1] == 0
"""
    run_python("-c", script)
    assert (read_job("run").status, read_job("run").totals.restarts) == ("finished", 0)


def test_a_slow_update_with_a_period_is_no_stall_and_one_without_is(clock):
    meter = train(clock, 100, update_seconds=lambda step: 4 * (step % 20 == 0) + 30 * (step == 70))
    assert meter.snapshot().seconds["stall"] == pytest.approx(30, abs=0.01)


def test_the_time_after_the_last_step_is_shutdown_once_the_meter_closes(clock):
    run = Attempt(clock).steps(3)
    clock.sleep(2)
    run.steps(1).save(5)
    run.loop.spend(run.meter, "upload", 7)
    clock.sleep(11)
    known = {"step": 4, "checkpoint": 5, "upload": 7}
    assert run.spent() == {**known, "other": 2 + 11}
    run.meter.close()
    assert run.spent() == {**known, "other": 2, "shutdown": 11}


def test_wall_time_starts_with_the_process_and_a_second_runs_with_its_meter():
    script = """
import time
time.sleep(1)
from mfu_meter import Meter
for name in ("first", "second"):
    print(time.time())
    with Meter(run_dir=name, peak_flops=1e9) as meter, meter.step(flops=1):
        pass
"""
    launched = time.time()
    first, second = map(float, run_python("-c", script, imported=NOTHING).stdout.split())
    assert launched - 0.05 < read_job("first").first.started_at < first - 1
    assert read_job("first").totals.by_phase["startup"].seconds > 1
    assert read_job("second").first.started_at > second - 0.001


def test_a_run_that_makes_no_progress_is_hung(clock):
    run = Attempt(clock).steps(10)
    with run.meter.step(flops=1):
        clock.sleep(200)
        assert run.meter._core.details().status == "running"
        clock.sleep(200)
        assert run.meter._core.details().status == "hung"


def test_two_live_jobs_keep_apart_on_a_disk_without_locks(monkeypatch, tmp_path):
    script = """
import sys, mfu_meter
with mfu_meter.Meter(run_dir="run", run="first", peak_flops=1e9) as meter, meter.step(flops=1):
    sys.stdin.read()
"""
    monkeypatch.setattr("mfu_meter.run_dir.folder._try_lock", lambda descriptor: None)
    with start_python("-c", script, stdin=-1) as first:
        eventually((tmp_path / "run/ledger.json").exists)
        with Meter(run_dir="run", peak_flops=1e9) as second, second.step(flops=1):
            eventually(lambda: list(tmp_path.glob("run/job-*/ledger.json")))
        first.communicate()
    assert (second.snapshot().restarts, ledger_in(tmp_path / "run")["run"]) == (0, "first")
