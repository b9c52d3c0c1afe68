"""A pipeline's bubble and its findings, from planted times on a fake clock. The schedule is a stand-in."""

import sys
import types

import pytest
import torch
from pytest import approx

from mfu_meter import Meter, attach
from mfu_meter.core import pipelines
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.rest_of_step import parts_of_rest
from mfu_meter.torch_glue.patches import Tap
from tests.support import lin


@pytest.fixture
def schedule_of(monkeypatch):
    """A function of a stage, its seconds for one micro-batch, and the seconds that it waits in a step."""

    class Stage:
        num_stages = group_size = 2

        def __init__(self, stage_index, work):
            self.stage_index, self.work, self.model = stage_index, work, lin.layer()

        def forward_one_chunk(self):
            self.work(1 / 3)
            return self.model(lin.rows()).sum()

        def backward_one_chunk(self, loss):
            self.work(2 / 3)
            loss.backward()

        backward_weight_one_chunk = _prepare_forward_infra = _prepare_backward_infra = lambda self: None

    class Schedule:
        _n_microbatches, _has_backward, _compute_loss = 4, True, lambda self: None

        def __init__(self, stage, wait):
            self._stage, self.wait = stage, wait

        def step(self, *args):
            self.wait()
            for _ in range(self._n_microbatches):
                self._stage.backward_one_chunk(self._stage.forward_one_chunk())

    other = type("Other", (), {"step": lambda self: None})
    modules = {
        "": {"PipelineStage": Stage},
        ".stage": {"PipelineStage": Stage, "_PipelineStageBase": Stage},
        ".schedules": {
            "PipelineScheduleSingle": Schedule,
            "PipelineScheduleMulti": other,
            "_PipelineSchedule": Schedule,
        },
    }
    for suffix, members in modules.items():
        monkeypatch.setitem(
            sys.modules, f"torch.distributed.pipelining{suffix}", types.SimpleNamespace(**members)
        )
    monkeypatch.setattr(pipelines, "_tap", Tap)
    return lambda stage, seconds, waits, spend: Schedule(
        Stage(stage, lambda share: spend(share * seconds)), lambda: spend(waits)
    )


@pytest.fixture
def rank_of(clock, schedule_of, monkeypatch):
    def rank_of(stage, seconds, waits, *, before_update=0, between=0):
        monkeypatch.setenv("RANK", str(stage)), monkeypatch.setenv("WORLD_SIZE", "2")
        schedule = schedule_of(stage, seconds, waits, clock.sleep)
        optimizer = torch.optim.SGD((model := schedule._stage.model).parameters(), 0)
        with attach(model, optimizer, peak_flops=1e9) as meter:
            for _ in range(20):
                schedule.step(lin.rows())
                clock.sleep(before_update)
                optimizer.step()
                clock.sleep(between)
        return meter._core.details()

    return rank_of


def found(job):
    return {finding.kind: finding for finding in findings_of(job)}


@pytest.mark.parametrize("where", ["waits", "before_update", "between"])
def test_the_last_stage_is_held_against_the_jobs_step_wherever_it_waits(rank_of, where):
    """It computes for 12 s of the 15 that a step of the first stage takes."""
    waits = {"waits": 1} | {where: 3 if where == "waits" else 2}
    first, last = rank_of(0, 3, 3), rank_of(1, 3, **waits)
    job = Job([first, last])
    assert (first.reading.pipeline_bubble, last.reading.pipeline_bubble, job.pipeline_bubble) == approx(
        [0.2] * 3
    )
    assert job.totals.goodput == first.totals.goodput == approx(19 / 20)
    assert {part.cause: part.share for part in parts_of_rest(job)}["pipeline_bubble"] == approx(0.2 * 19 / 20)
    assert "slow_stage" not in found(job)
    assert "8 would make a step up to 10.0% shorter" in found(job)["pipeline_bubble"].action


def test_a_slow_stage_is_named_and_more_micro_batches_are_not_advised(rank_of):
    job = Job([rank_of(0, 1, 13), rank_of(1, 4, 1)])
    assert found(job).keys() & {"slow_stage", "pipeline_bubble", "straggler"} == {"slow_stage"}
    finding = found(job)["slow_stage"]
    assert finding.title == "Stage 1, on rank 1, holds the pipeline up"
    assert finding.gain == approx((16 - 10) / 17 * 19 / 20)  # even stages would each take 10 s


def test_one_rank_alone_cannot_tell_a_slow_stage(rank_of):
    findings = found(Job([rank_of(0, 1, 13)]))
    assert "slow_stage" not in findings and "may also be a slower stage" in findings["pipeline_bubble"].action


def test_on_a_device_the_bubble_is_by_the_devices_clock(schedule_of, on_card):
    schedule = schedule_of(0, 3, 3, lambda seconds: on_card.launch(seconds, 0.001))
    with Meter(schedule._stage.model) as meter:
        for _ in range(10):
            with meter.step():
                schedule.step(lin.rows())
            torch.cuda.synchronize()
    assert (meter.snapshot().pipeline_bubble, meter.snapshot().samples) == approx(
        (0.2, 10 * len(lin.rows())), rel=0.01
    )


def test_stages_that_run_past_the_meter_mark_the_count(clock, schedule_of, warnings):
    schedule = schedule_of(0, 0, 0, clock.sleep)
    bound_before = schedule.step
    with attach(schedule._stage.model, peak_flops=1e9) as meter:
        bound_before()
    assert not meter.snapshot().flops_exact and "outside a schedule's `step`" in warnings()[0]
