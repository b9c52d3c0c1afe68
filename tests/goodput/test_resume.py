"""Runs across restarts, on a fake clock. A step takes 1 s. test_kill.py does it with real signals."""

import io
import random

import pytest
import torch
from pytest import approx
from torch.distributed import checkpoint as distributed_checkpoint

from mfu_meter import Meter
from tests.support.jobs import Attempt
from tests.support.lin import LIN
from tests.support.programs import scrape, value


def crashed_after_a_checkpoint(clock, **options):
    """20 steps, a 2 s checkpoint, 8 more steps, and 30 s of nothing."""
    first = Attempt(clock, **options).steps(20)
    state = first.save(2)
    first.steps(8).crash(30)
    return first, state


def test_a_resume_books_lost_work_and_downtime(clock, warnings):
    first, state = crashed_after_a_checkpoint(clock, price_per_hour=3600)
    second = Attempt(clock, state, price_per_hour=3600, port=0).steps(40)
    snapshot = second.meter.snapshot()
    assert second.spent() == {"step": 60, "checkpoint": 2, "lost": 8, "downtime": 30}
    assert (snapshot.goodput, snapshot.restarts, snapshot.cost) == approx((0.6, 1, 70))
    assert snapshot.effective_mfu == approx((21 + 41) * LIN / (100 * 10 * LIN))
    assert (snapshot.run, warnings()) == (first.meter.snapshot().run, [])
    samples = scrape(second.meter.port)
    assert value(samples, "phase_seconds_total", phase="step") == 40  # counters start again
    assert (value(samples, "steps_total"), value(samples, "run_seconds", phase="step")) == (41, 60)


def test_the_state_survives_weights_only_loading(clock):
    state, file = Attempt(clock).steps(2).save(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == state


@pytest.mark.filterwarnings("ignore")
def test_the_meter_is_stateful_for_distributed_checkpoints(clock, warnings):
    first = Attempt(clock).steps(20)
    first.loop.spend(first.meter, "rollout", 3)
    distributed_checkpoint.save({"meter": first.meter}, checkpoint_id="saved")
    first.steps(8).crash(30)
    with Meter(run_dir="run") as meter:
        distributed_checkpoint.load({"meter": meter}, checkpoint_id="saved")
    seconds = meter.snapshot().seconds
    assert [seconds[phase] for phase in ("step", "rollout", "lost", "downtime")] == approx([20, 3, 8, 30])
    assert (meter.snapshot().restarts, warnings()) == (1, [])


def test_a_rank_does_not_mistake_the_last_launchs_ledger_for_this_ones(clock, monkeypatch):
    """Without a process group, the two launches have the same variables."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    _, state = crashed_after_a_checkpoint(clock)
    monkeypatch.setenv("RANK", "1")
    assert Attempt(clock, state).spent() == {"step": 20, "checkpoint": 2, "lost": 8, "downtime": 30}


def test_resuming_from_an_older_checkpoint_loses_all_since(clock):
    first = Attempt(clock).steps(10)
    older = first.save()
    first.steps(10).save()
    first.steps(5).crash()
    assert Attempt(clock, older).spent() == {"step": 10, "lost": 15}


def test_two_crashes_from_one_checkpoint_lose_both_stretches(clock):
    _, state = crashed_after_a_checkpoint(clock)
    Attempt(clock, state).steps(5).crash(10)
    third = Attempt(clock, state)
    assert third.spent() == {"step": 20, "checkpoint": 2, "lost": 13, "downtime": 40}
    assert third.meter.snapshot().restarts == 2


def test_a_crash_during_start_up_is_a_restart_that_loses_nothing_more(clock):
    _, state = crashed_after_a_checkpoint(clock)
    meter = Meter(run_dir="run")
    clock.sleep(4)
    meter._core.close(failed=True)
    assert Attempt(clock, state).spent() == {
        "startup": 4,
        "step": 20,
        "checkpoint": 2,
        "lost": 8,
        "downtime": 30,
    }


def test_a_crash_before_the_first_checkpoint_loses_everything_and_says_so(clock, warnings):
    Attempt(clock).steps(7).crash(3)
    second = Attempt(clock).steps(10)
    assert (second.spent(), second.meter.snapshot().restarts) == ({"step": 10, "lost": 7, "downtime": 3}, 1)
    assert ["from scratch" in warning for warning in warnings()] == [True]


def test_checkpoints_that_carry_no_state_are_taken_to_be_resumed_from(clock, warnings):
    first = Attempt(clock).steps(10)
    first.loop.spend(first.meter, "checkpoint", 1)
    first.steps(4).crash()
    assert Attempt(clock).spent() == {"step": 10, "checkpoint": 1, "lost": 4}
    assert ["its last checkpoint" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("run_dir", [None, "elsewhere"])
def test_without_a_ledger_the_time_since_the_checkpoint_is_downtime(clock, warnings, run_dir):
    _, state = crashed_after_a_checkpoint(clock)
    assert Attempt(clock, state, run_dir=run_dir).spent() == {"step": 20, "checkpoint": 2, "downtime": 38}
    assert ["no ledger" in warning for warning in warnings()] == [True]


def test_a_checkpoint_that_is_newer_than_the_ledger_wins(clock, tmp_path):
    Attempt(clock).steps(5).crash()
    stale = (tmp_path / "run/ledger.json").read_bytes()
    second = Attempt(clock).steps(10)
    state = second.save()
    second.crash(3)
    (tmp_path / "run/ledger.json").write_bytes(stale)
    assert Attempt(clock, state).spent() == {"step": 10, "lost": 5, "downtime": 3}


def test_a_clock_that_is_behind_adds_no_negative_downtime(clock, warnings):
    _, state = crashed_after_a_checkpoint(clock)
    clock.epoch -= 530
    assert Attempt(clock, state).spent() == {"step": 20, "checkpoint": 2, "lost": 8}
    assert ["500 s behind" in warning for warning in warnings()] == [True]


def test_each_attempt_is_billed_at_its_own_size_and_price_and_held_to_its_own_peak(clock, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    _, state = crashed_after_a_checkpoint(clock, price_per_hour=2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    snapshot = Attempt(clock, state, price_per_hour=5, peak_flops=20 * LIN).steps(40).meter.snapshot()
    assert snapshot.cost == approx((30 * 8 * 2 + 40 * 4 * 5) / 3600)
    assert snapshot.effective_mfu == approx((21 / 10 + 41 / 20) / 100)


def test_a_price_that_is_first_given_on_resume_covers_the_whole_run(clock, warnings):
    _, state = crashed_after_a_checkpoint(clock)
    assert Attempt(clock, state, price_per_hour=3600).steps(10).meter.snapshot().cost == approx(40)
    assert ["price_per_hour" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("loads_state", [False, True])
def test_a_finished_runs_weights_start_a_new_run_and_the_old_one_is_kept(
    clock, warnings, tmp_path, loads_state
):
    first = Attempt(clock, run="pretrain").steps(10)
    state = first.save()
    first.meter.close()
    ledger = (tmp_path / "run/ledger.json").read_bytes()
    clock.sleep(1e6)
    second = Attempt(clock, *([state] if loads_state else []), run="tune" if loads_state else None).steps(3)
    second.meter.close()
    assert (second.spent(), second.meter.snapshot().restarts) == ({"step": 3}, 0)
    assert ["a new run" in warning for warning in warnings()] == [True]
    assert [path.read_bytes() for path in tmp_path.glob("run/earlier/*/ledger.json")] == [ledger]
    assert len(list(tmp_path.glob("run/earlier/*/ranks/*.json"))) == 1


def test_a_finished_run_goes_on_with_no_downtime_if_its_state_is_loaded(clock, warnings):
    first = Attempt(clock).steps(10)
    state = first.save()
    first.meter.close()
    clock.sleep(5)
    assert Attempt(clock, state).spent() == {"step": 10}
    assert ["had finished" in warning for warning in warnings()] == [True]


def test_a_rollback_inside_one_process_is_lost_work_and_no_restart(clock):
    run = Attempt(clock).steps(10)
    state = run.save()
    run.steps(6).meter.load_state_dict(state)
    assert (run.steps(3).spent(), run.meter.snapshot().restarts) == ({"step": 13, "lost": 6}, 0)


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"step": 3},
        "text",
        {"mfu_meter": '{"format": "mfu_meter.state", "version": 1}'},
        {"mfu_meter": '{"format": "mfu_meter.state", "version": 2}'},
    ],
)
def test_a_state_that_cannot_be_used_costs_one_warning(clock, warnings, state):
    assert (Attempt(clock, state).steps(2).spent(), len(warnings())) == ({"step": 2}, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_runs_add_up_and_no_counter_falls(clock, seed):
    """Beside the meter runs a plain tally: the step seconds that the weights hold."""
    draw, started = random.Random(seed), clock.now
    saved, kept, restarts, counters = [], 0.0, 0, {}
    run = Attempt(clock, port=0)
    for _ in range(60):
        action, seconds = draw.choice("sssssppccxrh"), draw.uniform(0.2, 1.0)
        if action == "s":
            run.loop.steps(run.meter, 1, seconds, update=draw.random() < 0.7)
            kept += seconds
        elif action == "p":
            with run.meter.phase(draw.choice(["eval", "data_wait", "compile", *"abcdefg"])):
                run.loop.spend(run.meter, draw.choice(["eval", "other", "z"]), seconds)
                clock.sleep(seconds)
        elif action == "c":
            saved.append((run.save(seconds), kept))
        elif action == "h":
            with pytest.raises(KeyError), run.meter.step():  # noqa: PT012
                clock.sleep(seconds)
                raise KeyError
        elif action == "r" and saved:
            state, kept = draw.choice(saved)
            run.meter.load_state_dict(state)
        elif action == "x":
            run.crash(draw.uniform(0, 50))
            state, kept = draw.choice(saved) if saved else (None, 0.0)
            run, restarts, counters = Attempt(clock, state, port=0), restarts + 1, {}
        snapshot = run.meter.snapshot()
        assert sum(snapshot.seconds.values()) == approx(clock.now - started, abs=1e-4)
        assert snapshot.wall_seconds == approx(clock.now - started, abs=1e-4)
        assert (snapshot.seconds["step"], snapshot.restarts) == approx((kept, restarts))
        assert min(snapshot.seconds.values()) >= 0
        for name, labels, number, *_ in scrape(run.meter.port):
            if name.endswith(("_total", "_bucket", "_sum", "_count")):
                key = name, *sorted(labels.items())
                assert number >= counters.get(key, 0), key
                counters[key] = number


def test_a_relaunch_with_nothing_left_to_do_leaves_the_finished_figures(clock, tmp_path):
    first = Attempt(clock).steps(10)
    state = first.save()
    first.meter.close()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    with Meter(run_dir="run") as meter:
        meter.load_state_dict(state)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
