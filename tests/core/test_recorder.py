"""The recorder alone, with nothing patched: which marks each call leaves, and where that puts the loop."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mfu_meter.base.problems import Problems
from mfu_meter.core.recorder import Recorder
from mfu_meter.flops.models import Models
from mfu_meter.options import Options
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT, EVAL, FORWARD, OTHER


@pytest.fixture
def recorder(clock):
    """Past its first step, which is counted, and with its marks so far folded away."""
    time, problems = clock.as_time(), Problems(strict=True)
    options = Options(peak_flops=1e9, flops_per_step=1e6, explain="off")
    recorder = Recorder(MarkLog(time, clock.now, problems), Models([]), options, problems)
    recorder.begin_step(None), recorder.end_step(), recorder.log.read()
    return recorder


def marks_of(recorder):
    """A finished step shows as its FLOPs."""
    return [(phase, getattr(note, "flops", note)) for _, phase, note in recorder.log.marks]


def test_a_step_is_two_marks(recorder):
    assert recorder.begin_step(None) and recorder.loop.in_step
    recorder.end_step()
    assert (marks_of(recorder), recorder.loop.in_step) == ([(FORWARD, None), (OTHER, 1e6)], False)


def test_a_step_that_begins_inside_another_replaces_it(recorder, clock):
    recorder.begin_step(None), clock.sleep(1)
    recorder.begin_step(None), clock.sleep(2)
    recorder.end_step(), recorder.end_step()
    reading = recorder.log.read()
    assert (reading.sums.steps, reading.seconds["other"], reading.seconds["step"]) == (2, 1, 2)


def test_evaluation_holds_no_step_and_its_fetches_are_its_own(recorder):
    assert recorder.enter(EVAL)
    assert (recorder.begin_step(None), recorder.enter(DATA_WAIT)) == (False, False)
    assert marks_of(recorder) == [(EVAL, None)]


def test_phases_may_close_out_of_order(recorder):
    recorder.enter("first"), recorder.enter("second"), recorder.leave("first")
    assert recorder.loop.phase == "second"
    recorder.leave("second")
    assert (recorder.loop.phase, recorder.loop.outer_phases) == (OTHER, [])


def test_a_step_may_end_under_a_phase_that_stays_open(recorder):
    recorder.begin_step(None), recorder.enter("mine"), recorder.end_step(), recorder.leave("mine")
    assert marks_of(recorder) == [(FORWARD, None), ("mine", None), ("mine", 1e6), (OTHER, None)]


@pytest.mark.parametrize(("has_raised", "note"), [(False, Note.SAVED), (True, None)])
def test_a_checkpoint_is_saved_once_its_outermost_phase_ends_well(recorder, has_raised, note):
    recorder.enter(CHECKPOINT), recorder.enter(CHECKPOINT)
    recorder.leave(CHECKPOINT), recorder.leave(CHECKPOINT, has_raised)
    assert marks_of(recorder)[2:] == [(CHECKPOINT, None), (OTHER, note)]


def test_another_thread_opens_no_phase_and_takes_no_step_that_is_under_way(recorder):
    with ThreadPoolExecutor(1) as other:
        assert not other.submit(recorder.enter, DATA_WAIT).result()
        recorder.begin_step(None)
        assert not other.submit(recorder.begin_step, None).result()
    assert marks_of(recorder) == [(FORWARD, None)]


def test_quick_steps_are_split_into_parts_once_in_31(recorder, clock):
    split = []
    for number in range(2, 130):
        recorder.begin_step(None)
        split += [number] * (recorder.loop.phase == FORWARD)
        clock.sleep(0.001)
        recorder.end_step()
    assert split[:30] == [*range(2, 32)] and [split[-1] - each for each in split[-3:]] == [62, 31, 0]


def test_marks_do_not_pile_up_in_a_loop_that_takes_no_steps(recorder):
    for _ in range(5000):
        recorder.enter(DATA_WAIT), recorder.leave(DATA_WAIT)
    assert len(recorder.log.marks) <= 2048
