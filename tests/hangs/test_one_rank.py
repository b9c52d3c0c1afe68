"""When one rank is hung, and how that time is booked. The clock is fake, and the tests look in the watcher's place."""

import ctypes
import gc
import os
import signal
import threading
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from pytest import approx

from mfu_meter import Meter, attach
from mfu_meter.report.job import Job
from mfu_meter.report.sentences import overview
from mfu_meter.report.summary import status_line
from tests.support.lin import layer, rows
from tests.support.time import eventually
from tests.support.watched import Watched


@pytest.mark.parametrize("way", [attach, Meter])
@pytest.mark.parametrize(
    ("step_seconds", "options", "limit"),
    [(1, {}, 30), (1, {"first_seconds": 200}, 30), (12, {}, 120), (12, {"hang_seconds": 20}, 20)],
)
def test_a_step_hangs_after_ten_times_the_longest_and_at_least_30_s(clock, way, step_seconds, options, limit):
    run = Watched(clock, way, step_seconds, **options)
    assert run.hung_after is None
    run.step(200)
    run.step(step_seconds)
    hang = Job([run.meter._core.details()], is_from_rank=True).hang
    assert (run.hung_after, hang.ongoing, hang.ranks, hang.seconds) == (limit, False, (0,), 200)
    assert (run.seconds["stall"], run.meter._core.details().status) == (approx(200 - step_seconds), "running")


def test_before_it_is_called_a_hang_the_report_and_the_status_line_give_the_wait(clock):
    run, jobs = Watched(clock), []
    run.step(20, inside=lambda: jobs.append(Job([run.meter._core.details()], is_from_rank=True)))
    assert (jobs[0].status, jobs[0].hang) == ("running", None)
    assert all("no step or fetch for 20" in text for text in (overview(jobs[0]), status_line(jobs[0], None)))


def test_a_slow_but_steady_job_never_hangs(clock):
    assert Watched(clock, step_seconds=100).hung_after is None


def test_a_first_save_has_ten_times_as_long_and_a_later_one_what_the_first_took(clock):
    run = Watched(clock)
    run.save(20)
    run.step()
    run.save(250)
    assert run.hung_after == 200
    other = Watched(clock)
    other.save(400)
    assert (other.hung_after, other.seconds["stall"], other.seconds["checkpoint"]) == (300, 400, 0)


def test_a_save_that_only_the_weights_read_shows_is_a_first_save_too(clock):
    run = Watched(clock)
    run.model.state_dict()
    run.wait(100)
    assert (run.hung_after, run.series("phase_age_seconds", phase="checkpoint")) == (None, approx(100, abs=1))


def test_a_long_compile_is_no_hang(clock):
    run = Watched(clock)
    torch.compiler.reset()
    compiled = torch.compile(torch.sin, backend=lambda graph, inputs: run.wait(200) or graph.forward)
    run.step(inside=lambda: compiled(torch.ones(1)))
    assert (run.hung_after, run.seconds["compile"]) == (None, 200)


@pytest.mark.parametrize(("way", "is_named"), [(attach, False), (attach, True), (Meter, True)])
def test_a_long_evaluation_is_no_hang(clock, way, is_named):
    run = Watched(clock, way)
    with run.meter.phase("eval") if is_named else nullcontext(), torch.no_grad():
        for batch in run.meter.batches([rows()] * 40) if way is Meter else [rows()] * 40:
            run.model.eval()(batch)
            run.wait(10)
    assert run.hung_after is None


def test_a_server_between_requests_is_not_hung(clock):
    with Meter(model := layer(), no_grad="work", peak_flops=1e9) as meter, torch.no_grad():
        model(rows())
        for _ in range(100):
            clock.sleep(60)
            meter._core.measurement.hangs.look()
        assert meter._core.details().status == "running"


def test_during_a_hang_in_a_fetch_the_series_say_where_and_no_counter_moves(clock):
    run, seen = Watched(clock), []

    def note():
        names = ("mfu_ratio", "phase_age_seconds", "waits_for_ranks")
        whole = [run.series("run_seconds", phase=phase) for phase in ("data_wait", "stall")]
        counters = [
            run.series("phase_seconds_total", phase=phase) for phase in ("data_wait", "stall", "other")
        ]
        seen.append((*map(run.series, names), *whole, sum(counters)))

    run.fetch(0, lambda: [run.wait(seconds) or note() for seconds in (2, 6, 32)])
    # The next step is overdue after three steps' time, and the window has ten seconds.
    assert seen == [
        (approx(0.1), 2, None, 2, 0, 0),
        (approx(0.1 * 5 / 10), 8, None, 8, 0, 0),
        (0, 40, 0, 0, 40, 0),
    ]
    run.step()
    assert (run.seconds["stall"], run.seconds["data_wait"]) == (40, 0)
    assert run.meter.snapshot().mfu == approx(0.1 * 11 / (11 + 40))


@pytest.mark.parametrize("way", [attach, Meter])
@pytest.mark.parametrize("seconds", [15, 100])
def test_a_step_that_waits_until_a_timeout_raises_is_a_stall(clock, way, seconds):
    def time_out():
        raise RuntimeError

    run = Watched(clock, way)
    with suppress(RuntimeError), run.meter:
        run.step(seconds, time_out)
    assert (run.seconds["stall"], run.seconds["other"]) == approx((seconds, 0), abs=1)


def test_the_real_watcher_logs_the_line_once_and_its_thread_ends_with_the_meter(warnings):
    threads, model = threading.active_count(), layer()
    with Meter(model, hang_seconds=0.5, peak_flops=1e9, memory_bandwidth=1e9) as meter:
        for step in range(3):
            with meter.step():
                model(rows()).sum().backward()
                if step == 2:
                    threading.Event().wait(2.5)
    (warning,) = warnings()
    assert "rank 0 seems to hang. It has been in a step" in warning and f"{__file__}:" in warning
    eventually(lambda: threading.active_count() <= threads)


def test_a_ctrl_c_that_comes_in_a_collection_is_not_swallowed():
    class Interrupts:
        """By libc's `kill`, since Python's runs the handler at once."""

        __del__ = staticmethod(partial(ctypes.CDLL(None).kill, os.getpid(), signal.SIGINT))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Meter(), pytest.raises(KeyboardInterrupt):  # noqa: PT012
        (cycle := [Interrupts()]).append(cycle)
        del cycle
        gc.collect()
        threading.Event().wait(5)
    signal.signal(signal.SIGINT, before)


@pytest.mark.gpu
def test_a_stuck_stream_is_a_hang_and_a_long_queue_is_none(card_clock):
    def after_queueing(*step_seconds):
        with Meter(model := layer().cuda(), peak_flops=1e12) as meter:
            for seconds in (0.1, 0.1, *step_seconds):
                with meter.step():
                    model(rows().cuda()).sum().backward()
                    card_clock.launch(seconds)
            for _ in range(100):  # as while the host waits in `item()`
                card_clock.sleep(1)
                meter._core.measurement.hangs.look()
            hang = Job([meter._core.details()], is_from_rank=True).hang
            torch.cuda.synchronize()
        return hang

    assert after_queueing(*[15] * 8) is None
    hang = after_queueing(1000)
    assert (hang.ongoing, hang.ranks, "waiting for the device" in hang.reason) == (True, (), True)


@pytest.mark.parametrize(("total_steps", "hung_after"), [(None, 30), (11, None)])
def test_a_wait_after_the_last_step_of_a_run_that_finishes_was_its_shutdown(clock, total_steps, hung_after):
    run = Watched(clock, total_steps=total_steps)
    run.wait(100)
    run.meter.close()
    assert (run.hung_after, run.seconds["shutdown"], run.seconds["stall"]) == (hung_after, 100, 0)
    assert Job([run.meter._core.details()]).hang is None
