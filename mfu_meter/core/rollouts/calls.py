"""Turns rollouts and the calls in them into marks, as the recorder does with steps."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from mfu_meter.core.counters import OF_CALL
from mfu_meter.core.gaps import GapRecorder
from mfu_meter.core.recorder import FOLD_AFTER_STEP, Recorder
from mfu_meter.flops.call_shapes import ModelCall
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimators import CallEstimator
from mfu_meter.timing.marks import CallBegan, Hold, Note, Purpose, Verdict
from mfu_meter.timing.phases import AFTER_CALL, ASIDE, CALL, IN_STEP, OTHER, WAIT
from mfu_meter.timing.step import TRAIN

_MOST_LAST_WAITS = 4  # that are counted in one rollout, in the hope that it ends with one of them


class _OpenCall(NamedTuple):
    call: ModelCall
    model: str
    estimator: CallEstimator
    counter: StepCounter | None
    first_node: int


@dataclass(slots=True)
class Held:
    """The calls that wait for one verdict."""

    purpose: Purpose | None = None
    flops: float = 0
    estimators: set[CallEstimator] = field(default_factory=set)
    actions: list[Callable[[], object]] = field(default_factory=list)

    def if_work(self, action: Callable[[], object]) -> None:
        """Run it once they are known to be."""
        if self.purpose is None:
            self.actions.append(action)
        elif self.purpose is not Purpose.EVAL:
            action()


_WORK = Held(Purpose.ROLLOUT)


class Calls:
    """For the training thread. At most one rollout and one call are open, either of which may be inside a step.

    After a Ctrl-C in any of its methods, `drop_call` and `end_rollout` put it right.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.held = _WORK  # of the open rollout
        self.in_rollout = self.in_call = False
        self.calls_in_rollout = 0
        self._recorder, self._counters = recorder, recorder.counters
        self._loop, self._log = recorder.loop, recorder.log
        self._open: _OpenCall | None = None
        self._wait = GapRecorder(self._loop, self._log, self._counters)
        self._undecided: dict[int, Held] = {}
        self._rollouts = self._calls_in_last = 0
        self._in_step: dict[str, tuple[int, int]] = {}  # by phase: the step around it, and its fingerprint

    def begin_rollout(self, number: int | None = None) -> None:
        """With a number, its calls wait for `settle`."""
        self.in_rollout, self.calls_in_rollout = True, 0
        self.held = _WORK if number is None else self._undecided.setdefault(number, Held())
        self._rollouts += 1
        self._push(WAIT)
        self._log.mark(WAIT, None if number is None else Hold(number))
        self._recorder.follow_phase()

    def end_rollout(self, *, drops_last_wait: bool = False) -> None:
        self.drop_call()
        if not self.in_rollout:
            return
        self._wait.close_wait(is_last=True)
        if drops_last_wait:
            self._log.mark(self._loop.phase, Note.WAIT_ABANDONED)
        self._pop(WAIT)
        at = self._log.mark(self._loop.phase, Note.ROLLOUT_ENDED)
        self._loop.last_step_at = at if self.held.purpose else self._loop.last_step_at
        self.in_rollout, self.held, self._calls_in_last = False, _WORK, self.calls_in_rollout
        self._recorder.follow_phase()

    def settle(self, verdict: Verdict) -> float:
        """Returns the FLOPs that were held."""
        held = self._undecided.pop(verdict.number, None) or Held()
        held.purpose = verdict.purpose
        if verdict.purpose is not Purpose.EVAL:
            self._recorder.begin_work()
            for estimator in held.estimators:
                estimator.confirm(TRAIN if verdict.purpose is Purpose.STEP else None)
            for action in held.actions:
                action()
        self._log.note(verdict)
        return held.flops

    def begin_call(
        self, call: ModelCall, model: str, series: Hashable, began: CallBegan | None = None
    ) -> None:
        """If one is open, as between the passes of `generate()`, it ends here."""
        recorder, is_next = self._recorder, self.in_call
        if is_next:
            self._book_call(CALL)
        elif self.in_rollout:
            self._wait.close_wait(is_last=False)
        elif recorder.gap.gaps is not None and not self._loop.in_step:
            recorder.gap.close()
        estimator = recorder.estimators.of_call(call, series)
        if self.held.purpose is None:
            self.held.estimators.add(estimator)
        elif not estimator.is_confirmed:
            recorder.begin_work()
            estimator.confirm()
        self.calls_in_rollout += 1
        if depth := estimator.plan_call(call):
            self._log.mark(ASIDE, None)  # setting a count up is the meter's own time
        counter = self._counters.start(depth, OF_CALL)
        self.in_call, self._open = True, _OpenCall(call, model, estimator, counter, recorder.fingerprint)
        if not is_next:
            self._push(CALL)
        if depth or not is_next:
            self._log.mark(CALL, began)
            recorder.follow_phase()

    def end_call(self) -> None:
        loop = self._loop
        if (ended := self._open) is None:
            return
        following = loop.outer_phases[-1] if loop.phase is CALL else loop.phase
        self._book_call(AFTER_CALL if following is OTHER else following)
        self._pop(CALL)
        self.in_call = False
        if loop.phase is OTHER:
            self._recorder.open_gap(ended.estimator.gaps, ended.call)
        elif loop.phase is WAIT:
            # Rewards are computed in a rollout's last wait, which is likely to come after as many calls as before.
            is_near_end = 0 <= self.calls_in_rollout - self._calls_in_last < _MOST_LAST_WAITS
            is_wanted = is_near_end and self._rollouts.bit_count() == 1 < self._rollouts
            self._wait.open(ended.estimator.gaps, ended.call, is_wanted=is_wanted)
        self._recorder.follow_phase()

    def drop_call(self) -> None:
        """It will not end, so its work is left out."""
        if self.in_call:
            self._counters.stop(self._open.counter if self._open else None)
            self._pop(CALL)
            self._log.mark(self._loop.phase, Note.CALL_ABANDONED)
            self.in_call, self._open = False, None
            self._recorder.follow_phase()

    def pause_count(self) -> None:
        """What follows, until the open call ends, is the meter's own."""
        if self._open is not None and self._open.counter is not None:
            self._open.counter.paused = True

    def _book_call(self, following: str) -> None:
        if self._open is None:
            return
        call, model, estimator, counter, first_node = self._open
        fingerprint = self._recorder.fingerprint - first_node
        if counter is not None:
            self._log.mark(ASIDE, None)  # adding the count up is the meter's own time
            counter = self._counters.stop(counter)
        record = estimator.record_call(call, model, fingerprint, counter)
        if counter is not None:
            self._counters.report(counter)
        at, self._open = self._log.mark(following, record), None
        if self.held.purpose is None:
            self.held.flops += record.flops or 0
        else:
            self._loop.last_step_at = at
            if counter is not None:
                self._recorder.follow_device()
        if len(self._log.marks) > FOLD_AFTER_STEP:
            self._log.fold_if_free()

    def _push(self, phase: str) -> None:
        loop, recorder = self._loop, self._recorder
        if loop.phase in IN_STEP:
            self._in_step[phase], recorder.estimator.holds_rollouts = (
                (loop.steps_begun, recorder.fingerprint),
                True,
            )
            recorder.explainer.abandon_step()  # its hooks on every module would slow each call
        loop.open_phase(phase)

    def _pop(self, phase: str) -> None:
        """What ran in it is no part of the fingerprint of a step around it."""
        self._loop.close_phase(phase)
        if (outer := self._in_step.pop(phase, None)) and outer[0] == self._loop.steps_begun:
            self._recorder.fingerprint = outer[1]
