"""The time and money that a run still needs. At $3,600 an hour, a second costs a dollar."""

import json
import math
import shutil
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from pytest import approx

from mfu_meter import Meter
from mfu_meter.cli.arguments import read_job
from mfu_meter.report.as_json import report_data
from tests.support.jobs import Attempt, ledger_in
from tests.support.lin import LIN, Loop
from tests.support.programs import value

RELEASED = Path(__file__).parents[1] / "stored/v1"


def left(meter):
    data = report_data(meter._core.job())
    return data["done_steps"], data["remaining_seconds"]


def said(meter):
    return " ".join(meter.report().split())


def test_the_pace_has_waits_and_pauses_and_not_what_came_before_the_first_step(clock, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    loop, registry = Loop(clock), CollectorRegistry()
    meter = Meter(total_steps=100, price_per_hour=3600, peak_flops=10 * LIN, registry=registry)
    loop.spend(meter, "eval", 500)
    loop.steps(meter, 1, 300)
    for _ in range(19):
        loop.spend(meter, "data_wait", 0.5)
        loop.steps(meter, 1)
    for phase, seconds in (("eval", 4), ("checkpoint", 4), ("mine", 2)):
        loop.spend(meter, phase, seconds)
    seconds = 80 * (1 + 0.5 + 10 / 20)
    data = report_data(meter._core.job())
    assert (data["total_steps"], data["remaining_seconds"], data["remaining_cost"]) == approx(
        (100, seconds, 4 * seconds)
    )
    assert "Left about 2.7 min and $640.00 at the pace so far; 20 of 100 optimizer steps are done" in said(
        meter
    )
    samples = [each for family in registry.collect() for each in family.samples]
    assert [value(samples, f"run_remaining_{name}") for name in ("seconds", "cost")] == approx(
        [seconds, seconds]
    )


def test_steps_that_wait_for_their_update_do_not_slow_the_pace(clock):
    loop, meter = Loop(clock), Meter(total_steps=10, peak_flops=10 * LIN)
    for step in range(1, 12):
        loop.steps(meter, 1, update=step % 4 == 0)
    assert left(meter) == (2, approx(8 * 4))
    assert f"{32 / 3600:.4f} device-hours at the pace" in said(meter)


@pytest.mark.parametrize("has_state", [True, False])
def test_a_resume_goes_on_from_the_checkpoints_steps(clock, has_state):
    first = Attempt(clock, total_steps=100).steps(29)
    with first.meter.phase("checkpoint"):
        state = first.meter.state_dict() if has_state else None
    first.steps(15).crash(downtime=1000)
    assert (read_job("run").forecast.done_steps, read_job("run").left.seconds) == (45, approx(55))
    assert left(Attempt(clock, state, total_steps=100).steps(9).meter) == (40, approx(60))


def test_adding_up_the_ranks_work_leaves_the_steps_as_they_are(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    first = Attempt(clock, total_steps=100).steps(29)
    state = first.save()
    first.steps(15).crash()
    (path,) = tmp_path.glob("run/ranks/*.json")
    path.with_name(path.name.replace("-0.", "-1.")).write_text(
        json.dumps({**json.loads(path.read_text()), "rank": 1})
    )
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    second = Attempt(clock, state, total_steps=100).steps(9)
    second.meter.close()
    assert left(second.meter) == (40, approx(60))


def test_going_back_to_a_checkpoint_brings_its_steps_back(clock):
    run = Attempt(clock, total_steps=100).steps(9)
    state = run.save()
    run.steps(20).meter.load_state_dict(state)
    assert left(run.steps(5).meter) == (15, approx(85))


def test_a_released_checkpoint_leaves_it_unknown_until_a_trainer_says_how_far_it_is(clock, tmp_path):
    shutil.copytree(RELEASED / "run", tmp_path / "run")
    clock.now = ledger_in(tmp_path / "run")["saved_at"] - clock.epoch + 30
    run = Attempt(clock, json.loads((RELEASED / "state.json").read_text()), total_steps=100).steps(9)
    assert left(run.meter) == (None, None) and "Left unknown, since the run was resumed" in said(run.meter)
    run.meter._core.measurement.expect_steps(500, done=30)
    assert left(run.meter) == (30, approx(70))  # the user's own total stands


@pytest.mark.parametrize(
    ("total", "expected"), [(50, (3 + 9, 38)), (-1, (None, None)), (math.inf, (None, None))]
)
def test_a_trainers_total(clock, total, expected):
    run = Attempt(clock)
    run.meter._core.measurement.expect_steps(total, done=3)
    assert left(run.steps(9).meter) == approx(expected)


def test_before_a_timed_step_at_the_end_and_past_it(clock):
    run = Attempt(clock, total_steps=5)
    assert left(run.meter) == (1, None)
    assert left(run.steps(4).meter) == (5, 0) and "Left" not in run.meter.report()
    assert left(run.steps(1).meter) == (6, None) and "unknown: 6 of 5 optimizer steps" in said(run.meter)
