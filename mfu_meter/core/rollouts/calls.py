"""Turns rollouts and the calls in them into marks, as the recorder does with steps."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from mfu_meter.core.counters import OF_CALL, OpenGap
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.recorder import FOLD_AFTER_STEP, Recorder
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimators import CallEstimator, Estimators
from mfu_meter.flops.estimating.keys import key_of_call
from mfu_meter.timing.marks import CallBegan, Generated, Hold, Note, Purpose, Verdict
from mfu_meter.timing.phases import AFTER_CALL, ASIDE, CALL, IN_STEP, OTHER, WAIT
from mfu_meter.timing.step import DECODE, PREFILL, ROLLOUT_WAIT, TRAIN, Step

_MOST_LAST_WAITS = 4  # that are counted in one rollout, in the hope that it ends with one of them


@dataclass(slots=True)
class _OpenCall:
    call: Call
    model: str
    estimator: CallEstimator
    counter: StepCounter | None
    first_node: int


@dataclass(slots=True)
class _Held:
    """What waits for a verdict."""

    estimators: set[CallEstimator] = field(default_factory=set)
    doubts: set[str] = field(default_factory=set)
    flops: float = 0


class Calls:
    """For the training thread. At most one rollout and one call are open, either of which may be inside a step.

    After a Ctrl-C in any of its methods, `drop_call` and `end_rollout` put it right.
    """

    def __init__(self, recorder: Recorder, estimators: Estimators, explainer: Explainer) -> None:
        self.records = estimators.records
        self.held: int | None = None  # the number of the open rollout's `Hold`
        self.in_rollout = self.in_call = False
        self.calls_in_rollout = 0
        self._recorder, self._counters = recorder, recorder.counters
        self._loop, self._log = recorder.loop, recorder.log
        self._estimators, self._explainer = estimators, explainer
        self._open: _OpenCall | None = None
        self._wait: OpenGap | None = None
        self._held: dict[int, _Held] = {}
        self._rollouts = self._calls_in_last = 0
        self._in_step: dict[
            str, tuple[int, int]
        ] = {}  # by phase: the step that it is in, and its fingerprint

    def begin_rollout(self, held: int | None = None) -> None:
        """With a number in `held`, its calls wait for `settle`."""
        self.in_rollout, self.held, self.calls_in_rollout = True, held, 0
        self._rollouts += 1
        if held is not None:
            self._held.setdefault(held, _Held())
        self._push(WAIT)
        self._log.mark(WAIT, None if held is None else Hold(held))
        self._recorder.follow_phase()

    def end_rollout(self, *, drops_last_wait: bool = False) -> None:
        self.drop_call()
        if not self.in_rollout:
            return
        self._end_wait(is_last=True)
        if drops_last_wait:
            self._log.mark(self._loop.phase, Note.WAIT_ABANDONED)
        self._pop(WAIT)
        at = self._log.mark(self._loop.phase, Note.ROLLOUT_ENDED)
        self._loop.last_step_at = at if self.held is None else self._loop.last_step_at
        self.in_rollout, self.held, self._calls_in_last = False, None, self.calls_in_rollout
        self._recorder.follow_phase()

    def settle(self, verdict: Verdict) -> float:
        """Returns the FLOPs that were held."""
        held = self._held.pop(verdict.number, _Held())
        if verdict.number == self.held:
            self.held = None
        if verdict.purpose is not Purpose.EVAL:
            self._recorder.begin_work()
            for estimator in held.estimators:
                estimator.confirm(TRAIN if verdict.purpose is Purpose.STEP else None)
            for sentence in sorted(held.doubts):
                self.records.doubt(sentence)
        self._log.mark(self._log.phase, verdict)
        return held.flops

    def doubt_if_work(self, sentence: str) -> None:
        if self.held is None:
            self.records.doubt(sentence)
        else:
            self._held[self.held].doubts.add(sentence)

    def begin_call(self, call: Call, model: str, series: Hashable, began: CallBegan | None = None) -> None:
        """If one is open, as between the passes of `generate()`, it ends here."""
        recorder, is_next = self._recorder, self.in_call
        if is_next:
            self._book_call(CALL)
        elif self._wait is not None:
            self._end_wait(is_last=False)
        elif not (self.in_rollout or self._loop.in_step):
            recorder.between.close()
        # A pass over a draft's tokens grows with their square, as a prefill does.
        kind = PREFILL if call.kind == DECODE and call.tokens != call.samples else call.kind
        estimator = self._estimators.of_calls(kind, (call.kind, series))
        if self.held is not None:
            self._held[self.held].estimators.add(estimator)
        elif not estimator.is_confirmed:
            recorder.begin_work()
            estimator.confirm()
        estimator.number += 1
        self.calls_in_rollout += 1
        if depth := estimator.plan_call(call):
            self._log.mark(ASIDE, None)  # setting a count up is the meter's own time
        counter = self._counters.start(depth, OF_CALL)
        self.in_call, self._open = True, _OpenCall(call, model, estimator, counter, 0)
        if not is_next:
            self._push(CALL)
        if depth or not is_next:
            self._log.mark(CALL, began)
            recorder.follow_phase()
        self._open.first_node = recorder.fingerprint

    def end_call(self) -> None:
        loop, recorder = self._loop, self._recorder
        if (ended := self._open) is None:
            return
        following = loop.outer_phases[-1] if loop.phase is CALL else loop.phase
        self._book_call(AFTER_CALL if following is OTHER else following)
        self._pop(CALL)
        self.in_call, estimator = False, ended.estimator
        if loop.phase is WAIT or loop.phase is OTHER:
            estimator.gaps_begun += 1
            # Rewards are computed in a rollout's last wait, which is likely to come after as many calls as before.
            is_wanted = self._rollouts.bit_count() == 1 < self._rollouts and loop.phase is WAIT
            is_wanted &= 0 <= self.calls_in_rollout - self._calls_in_last < _MOST_LAST_WAITS
            gap = self._counters.open_gap(
                estimator.gaps, estimator.gaps_begun, estimator, ended.call, is_wanted
            )
            if loop.phase is WAIT:
                self._wait = gap
            else:
                recorder.follow_gap(gap)
        recorder.follow_phase()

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

    def add_generated(self, generated: Generated) -> None:
        tokens, idle = (
            self.records.share.tokens(each) or 0 for each in (generated.tokens, generated.idle_slots)
        )
        self._log.mark(self._log.phase, generated._replace(tokens=tokens, idle_slots=idle))

    def _book_call(self, following: str) -> None:
        if (ended := self._open) is None:
            return
        call, estimator, counter = ended.call, ended.estimator, ended.counter
        fingerprint = self._recorder.fingerprint - ended.first_node
        record: Step | None = None
        if counter is not None:
            self._log.mark(ASIDE, None)  # adding the count up is the meter's own time
            counter = self._counters.stop(counter)
        elif (known := estimator.cache.get(call)) is not None and known[0] == fingerprint:
            record = known[1]
        if record is None:
            blank = self.records.blank(call.kind, call.samples, call.tokens, is_step=False)
            blank = replace(
                blank, model=ended.model, assumed_tokens=self.records.share.tokens(call.assumed_tokens) or 0
            )
            record, holds = estimator.record(blank, key_of_call(call, fingerprint), counter)
            if holds:
                estimator.remember(call, (fingerprint, record))
            self._counters.report(counter)
        at, self._open = self._log.mark(following, record), None
        if self.held is not None:
            self._held[self.held].flops += record.flops or 0
        else:
            self._loop.last_step_at = at
            if counter is not None:
                self._recorder.follow_device()
        if len(self._log.marks) > FOLD_AFTER_STEP:
            self._log.fold_if_free()

    def _end_wait(self, *, is_last: bool) -> None:
        wait, self._wait = self._wait, None
        if wait is not None and wait.call is not None:
            self._counters.close_gap(wait, ROLLOUT_WAIT, key_of_call(wait.call, int(is_last)))

    def _push(self, phase: str) -> None:
        loop, recorder = self._loop, self._recorder
        if loop.phase in IN_STEP:
            self._in_step[phase], recorder.estimator.holds_rollouts = (
                (loop.steps_begun, recorder.fingerprint),
                True,
            )
            self._explainer.abandon_step()  # its hooks on every module would slow each call
        loop.open_phase(phase)

    def _pop(self, phase: str) -> None:
        """What ran in it is no part of the fingerprint of a step around it."""
        self._loop.close_phase(phase)
        if (outer := self._in_step.pop(phase, None)) and outer[0] == self._loop.steps_begun:
            self._recorder.fingerprint = outer[1]
