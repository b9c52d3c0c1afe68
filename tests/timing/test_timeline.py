"""The timeline alone: marks go in, and seconds and sums come out. It needs no clock and no torch."""

import random

import pytest
from pytest import approx

from mfu_meter.base.work import Work
from mfu_meter.timing import phases
from mfu_meter.timing.history import History
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import (
    AFTER_BACKWARD,
    AFTER_EVAL,
    AFTER_UPDATE,
    ASIDE,
    BACKWARD,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    FORWARD,
    OTHER,
    STEP,
)
from mfu_meter.timing.step import Step
from mfu_meter.timing.timeline import Timeline

# A step that would take 0.4 s at peak.
UPDATE = Step(flops=40, work=Work({"bf16": 40}), peak_flops=100, samples=8, updated=True)
MICRO = Step(flops=40, work=Work({"bf16": 40}), peak_flops=100, samples=8)


class Script:
    """Writes marks. Unless told otherwise, start-up is over: its first step has ended, and took no time."""

    def __init__(self, in_startup=False):
        self.now, self.timeline = 100.0, Timeline(100.0)
        if not in_startup:
            self.step(0)

    def spend(self, *phases_and_seconds, then=None):
        for phase, seconds in phases_and_seconds:
            self.timeline.marks.append((self.now, phase, None))
            self.now += seconds
        self.timeline.marks.append((self.now, OTHER, then))
        return self

    def step(self, seconds, record=UPDATE, times=1):
        for _ in range(times):
            self.spend((STEP, seconds), then=record)
        return self

    def read(self):
        self.timeline.fold()
        return self.timeline.read(self.now)

    def spent(self):
        return {phase: round(seconds, 9) for phase, seconds in self.read().seconds.items() if seconds > 1e-9}


def test_all_that_comes_before_the_first_steps_end_is_startup_unless_it_has_a_name():
    script = Script(in_startup=True).spend((OTHER, 3), (DATA_WAIT, 2), (EVAL, 7)).step(5)
    sums = script.read().sums
    assert script.spent() == {"startup": 10, "eval": 7}
    assert (sums.steps, sums.model_flops, sums.timed_steps, sums.mfu) == (1, 40, 0, None)


def test_train_time_holds_the_wait_before_a_step_and_no_named_phase():
    script = Script().spend((DATA_WAIT, 0.25), (OTHER, 0.25), (EVAL, 9), ("mine", 9), (ASIDE, 9)).step(0.5)
    sums = script.read().sums
    assert script.spent() == {"step": 0.5, "data_wait": 0.25, "other": 9.25, "eval": 9, "mine": 9}
    assert (sums.mfu, sums.compute_mfu) == approx((0.4 / 1, 0.4 / 0.5))


def test_an_open_steps_time_is_pending_until_it_ends():
    script = Script().spend((STEP, 2))
    assert (script.spent(), script.read().pending_seconds) == ({"other": 2}, 2)
    script.step(1)
    assert (script.spent(), script.read().pending_seconds) == ({"step": 3}, 0)


def test_marks_that_the_device_has_not_reached_count_by_the_hosts_clock():
    script = Script()
    script.timeline.fold()
    reading = script.timeline.read(110, ahead=[(101, STEP), (103, CHECKPOINT)])
    assert (reading.seconds["other"], reading.pending_seconds, reading.seconds["checkpoint"]) == (3, 3, 7)


def test_a_counted_step_is_progress_and_is_not_timed():
    script = Script().step(1).step(3, Step(flops=40, peak_flops=100, added_seconds=2))
    sums = script.read().sums
    assert (script.spent(), sums.steps, sums.timed_steps, sums.mfu) == ({"step": 4}, 3, 1, approx(0.4))


@pytest.mark.parametrize(
    ("usual", "seconds", "flops", "stall"),
    [
        (1, 30, 40, 29),
        (1, 9, 40, 0),  # under ten times as long
        (0.01, 0.9, 40, 0),  # under a second longer
        (1, 30, 30 * 40, 0),  # as many times the work
    ],
)
def test_a_stall_is_the_time_that_a_steps_flops_do_not_explain(usual, seconds, flops, stall):
    script = Script().step(usual, times=3).step(seconds, Step(flops=flops, updated=True))
    booked = script.read().seconds
    assert (booked["stall"], booked["step"]) == approx((stall, 3 * usual + seconds - stall))


def test_a_slow_update_among_quick_micro_batches_is_no_stall():
    assert Script().step(0.1, MICRO, times=7).step(5).spent() == {"step": 5.7}


def test_a_recompile_takes_the_autotuning_that_follows_it():
    script = Script().step(1, times=3).spend((STEP, 0.5), (COMPILE, 20), (STEP, 14.5), then=UPDATE)
    reading = script.read()
    assert script.spent() == {"step": 4, "compile": 20 + 14}
    assert (reading.recompiles, reading.recompile_seconds, reading.sums.timed_steps) == (1, 20, 3)


def test_a_compile_for_evaluation_leaves_the_next_step_timed():
    reading = Script().spend((COMPILE, 20), (EVAL, 1)).step(1).read()
    assert (reading.recompiles, reading.sums.timed_steps) == (0, 1)


def test_time_after_a_backward_pass_goes_by_what_ends_it():
    passes = (FORWARD, 1), (BACKWARD, 2), (AFTER_BACKWARD, 4), (BACKWARD, 8), (AFTER_BACKWARD, 16)
    sums = Script().spend(*passes, (AFTER_UPDATE, 32), then=UPDATE).read().sums
    assert sums.part_seconds == {"forward": 1 + 4, "backward": 2 + 8, "optimizer": 16}
    assert (sums.split_steps, sums.split_seconds) == (1, 63)


def test_a_step_with_no_backward_pass_is_not_split():
    assert Script().spend((FORWARD, 1), then=UPDATE).read().sums.split_steps == 0


def test_a_step_that_ended_earlier_gives_its_overrun_to_the_next():
    script = Script().spend((FORWARD, 1), (BACKWARD, 2), (AFTER_BACKWARD, 4), then=Note.ENDED_EARLIER).step(0)
    assert (script.spent(), script.read().sums.timed_seconds) == ({"step": 3, "other": 4}, 3)
    assert script.step(1).read().sums.timed_seconds == 3 + 4 + 1


@pytest.mark.parametrize(
    ("note", "phase", "train_seconds"), [(Note.ABANDONED, "other", 6), (Note.WAS_EVAL, "eval", 1)]
)
def test_a_step_that_will_not_end(note, phase, train_seconds):
    script = Script().spend((FORWARD, 2), (BACKWARD, 3), then=note).step(1)
    sums = script.read().sums
    assert (script.spent(), sums.timed_seconds, sums.split_steps) == ({phase: 5, "step": 1}, train_seconds, 0)


def test_time_after_an_evaluation_pass_is_evaluation_only_if_another_follows():
    script = Script().spend((EVAL, 1), (AFTER_EVAL, 2), (EVAL, 4), (AFTER_EVAL, 8)).step(1)
    assert (script.spent(), script.read().sums.timed_seconds) == ({"eval": 7, "other": 8, "step": 1}, 1)


def test_updates_between_steps_and_saves_are_counted():
    reading = Script().step(1, MICRO).spend(then=Note.UPDATED).spend((CHECKPOINT, 1), then=Note.SAVED).read()
    assert (reading.sums.optimizer_steps, reading.checkpoints) == (2, 1)


def test_the_recent_window_is_ten_seconds_of_whole_updates():
    script = Script().step(2, times=30)
    for _ in range(30):
        script.step(0.25, MICRO).step(0.75)
    script.step(0.25, MICRO)
    recent = script.read().recent
    assert (recent.timed_seconds, recent.timed_steps, recent.mfu) == (10, 20, approx(0.8))


def test_the_history_stays_short_and_loses_no_work():
    blocks = Script().step(1, times=5000).read().blocks
    assert len(blocks) <= 120 and blocks[-1].end > 4900
    assert sum(block.flops for block in blocks) == 40 * blocks[-1].end


def test_step_times_go_into_the_bucket_that_they_do_not_exceed():
    reading = Script(in_startup=True).step(0.5).step(0.75).step(1).step(700, Step()).read()
    # The bounds at these positions are 0.5 s, 1 s and infinity.
    assert {index: n for index, n in enumerate(reading.steps_by_bucket) if n} == {8: 1, 9: 2, 17: 1}
    assert reading.bucketed_seconds == 702.25


def test_kinds_are_summed_apart_and_add_up():
    decode = Step(flops=10, work=Work({"fp8": 10}), kind="decode", peak_flops=100, tokens=4)
    reading = Script().step(1, times=2).step(2, decode, times=3).read()
    assert {kind: (sums.steps, sums.model_flops, sums.mfu) for kind, sums in reading.by_kind.items()} == {
        "train": (3, 120, approx(0.4)),
        "decode": (3, 30, approx(0.05)),
    }
    assert (reading.sums.model_flops, reading.sums.tokens, reading.sums.mfu) == (150, 12, approx(1.1 / 8))
    assert reading.flops_by_precision == {"bf16": 120, "fp8": 30}


def test_a_slower_kind_of_step_is_no_stall():
    assert Script().step(0.1, MICRO, times=5).step(30, Step(flops=40, kind="decode")).spent() == {
        "step": 30.5
    }


def test_a_reading_does_not_change_afterwards():
    split = (FORWARD, 1), (BACKWARD, 2)
    script = Script().spend(*split, then=UPDATE)
    reading = script.read()
    script.spend(*split, then=UPDATE).read()
    for sums in (reading.sums, reading.by_kind["train"]):
        assert (sums.steps, sums.part_seconds["backward"]) == (2, 2)


@pytest.mark.parametrize("seed", range(20))
def test_any_marks_add_up_to_wall_time_whenever_they_are_folded(seed):
    draw = random.Random(seed)
    names = [*sorted(phases.IN_STEP), OTHER, DATA_WAIT, EVAL, AFTER_EVAL, COMPILE, CHECKPOINT, ASIDE, "mine"]
    notes = [None] * 5 + [UPDATE, MICRO, Step(), Note.ABANDONED, Note.WAS_EVAL, Note.UPDATED, Note.SAVED]
    often, once, now, steps = Timeline(0), Timeline(0), 0, 0
    for _ in range(300):
        now += draw.choice([0, 0.01, 1, 40]) * draw.random()
        mark = now, draw.choice(names), draw.choice(notes)
        steps += isinstance(mark[2], Step)
        often.marks.append(mark), once.marks.append(mark)
        often.fold()
        assert sum(often.read(now + 1).seconds.values()) == approx(now + 1)
    once.fold()
    assert once.read(now).seconds == approx(often.read(now).seconds)
    assert once.read(now).sums.steps == steps and min(once.read(now).seconds.values()) > -1e-9


def test_a_signal_handler_that_reads_in_the_middle_of_a_fold_counts_no_second_twice(monkeypatch):
    script, walls = Script().step(1, times=5), []

    def handler(history, at, totals, updated):
        walls.append(sum(script.timeline.read(script.now).seconds.values()))

    monkeypatch.setattr(History, "step_ended", handler)
    script.timeline.fold()
    assert walls == [5] * 6
