"""Turns rollouts and the calls in them into marks, as the recorder does with steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mfu_meter.base.problems import Problems, describe
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.hooked_model import HookedModel
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.rollouts.counters import PhaseCounter
from mfu_meter.flops.call_shapes import Call
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.call_pricer import StridePlan
from mfu_meter.flops.estimating.estimators import Estimators
from mfu_meter.timing.marks import CallBegan, Generated, Hold, Note, Verdict
from mfu_meter.timing.phases import AFTER_CALL, ASIDE, CALL, IN_STEP, OTHER, WAIT
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, Step, as_prefill
from mfu_meter.timing.strides import Stride
from mfu_meter.torch_glue import mode_stack, private

_PATIENCE_ROLLOUTS = 8  # after which an earlier call that is still not exact is estimated
_LONGEST_STRIDE = 256  # calls that share one mark
FOLD_AFTER_CALL = 1024  # marks; most of a smaller fold's time would go to cache misses


@dataclass(slots=True, eq=False)
class Level:
    """A rollout, or a run of calls that follow each other with no gap. It is one of the loop's open phases."""

    phase: str
    call: Call | None = None  # the open one
    record: Step | None = None  # its price, unless it is being counted
    counter: StepCounter | None = None
    stride: StridePlan | None = None  # if the open call stands for several, of which so many have begun
    calls: int = 1
    booked_with: Stride | None = None  # if it has marks of its own, and the timeline joins it to others
    # What it has interrupted: the number of a step and its fingerprint so far, and any counter.
    step: tuple[int, int] | None = None
    suspended: StepCounter | None = None


@dataclass
class _Earlier:
    """A rollout's first calls, which ran before it was known to be one. Later counts give their prices."""

    calls: list[tuple[Call, bool]]  # each with whether it has turned out to be a prefill
    account: int | None
    rollouts_left: int = _PATIENCE_ROLLOUTS


class CallRecorder:
    """For the training thread. After a Ctrl-C in any of its methods, `drop_to` puts it right.

    A rollout or a call may begin inside a step or inside another call, whose count then waits for it.
    """

    def __init__(
        self,
        recorder: Recorder,
        estimators: Estimators,
        explainer: Explainer,
        attention: str,
        problems: Problems,
    ) -> None:
        self.levels: list[Level] = []
        self.account: int | None = None  # in which the open rollout is held
        # The model whose hooks have opened a call, and the number of levels around that.
        self.open_pass: tuple[HookedModel, int] | None = None
        self.stride: StridePlan | None = None  # that a hand-written loop's next call may join
        self.has_work = False  # some call is known to be
        self.records = estimators.records
        self._recorder = recorder
        self._loop, self._log = recorder.loop, recorder.log
        self._pricer = estimators.calls
        self._explainer = explainer
        self._attention = attention
        self._problems = problems
        self._flops = 0.0
        self._earlier: _Earlier | None = None
        self._held_doubts: dict[int, set[str]] = {}  # by account
        self._pricer.can_count = not private.moved(private.NEEDED_TO_COUNT)

    @property
    def flops(self) -> float:
        """Of all calls so far, roughly."""
        return self._flops + (self.stride.latest()[2] if self.stride else 0)

    def begin_rollout(self, account: int | None = None, earlier: Sequence[Call] = ()) -> None:
        """With an `account`, it is held there until `settle`. The `earlier` calls are in the time of an open step."""
        note = None if account is None else Hold(account)
        self.account = account
        if earlier:
            self.price_earlier(is_last_chance=True)
            decodes_next = [call.kind == DECODE for call in earlier[1:]]
            self._earlier = _Earlier(list(zip(earlier, [*decodes_next, False], strict=True)), account)
            self._recorder.abandon_step(Note.WAS_ROLLOUT)
        self._push(WAIT)
        self._log.mark(WAIT, note)

    def end_rollout(self) -> None:
        loop = self._loop
        if self._earlier is not None:
            self._earlier.rollouts_left -= 1
            self.price_earlier(is_last_chance=self._earlier.rollouts_left <= 0)
        self._pop()
        at = self._log.mark(loop.phase, Note.ROLLOUT_ENDED)
        if self.account is None:
            loop.last_step_at = at
        self.account = None
        self._fold()

    def drop_last_wait(self) -> None:
        """The time since the open rollout's last call was no part of it."""
        self._log.mark(self._loop.phase, Note.WAIT_ABANDONED)

    def settle(self, account: int, *, is_work: bool) -> None:
        self._close_stride()
        if account == self.account:
            self.account = None
        if self._earlier is not None and self._earlier.account == account:
            self._earlier = replace(self._earlier, account=None) if is_work else None
        doubts = self._held_doubts.pop(account, ())
        if is_work:
            self._note_work()
            for sentence in sorted(doubts):
                self.records.doubt(sentence)
        self._log.mark(self._loop.phase, Verdict(account, is_work))

    def doubt_if_work(self, sentence: str) -> None:
        """If the open rollout is held, the doubt waits for its verdict."""
        if self.account is None:
            self.records.doubt(sentence)
        else:
            self._held_doubts.setdefault(self.account, set()).add(sentence)

    def begin_call(self, call: Call, began: CallBegan | None = None) -> None:
        if not self.has_work and self.account is None:
            self._note_work()
        level = self._push(CALL)
        self._log.mark(CALL, began)
        self._begin(level, call)

    def next_call(self, call: Call, growth: tuple[int, ...] | None = None) -> int:
        """End the open call, and begin this one. Returns how many more may join it, each larger by `growth`.

        Pricing, marking and booking each token by itself would cost several times as much.
        """
        level = self.levels[-1]
        self._end(level, CALL)
        if growth is not None and (stride := self._pricer.plan_stride(call, growth, _LONGEST_STRIDE)):
            level.call, level.stride, level.calls = call, stride, 1
            return stride.stride.most_calls - 1
        self._begin(level, call)
        return 0

    def open_stride(self, call: Call, growth: tuple[int, ...], longest: float) -> StridePlan | None:
        """Between two calls, from the one that is expected next. It is closed as any level opens or closes."""
        self.stride = self._pricer.open_plan = self._pricer.plan_stride(call, growth, longest)
        return self.stride

    def price_again(self, level: Level) -> bool:
        """Whether one more like its call can go without a count. If so, the level has the price."""
        if level.call is None or (record := self._pricer.price_again(level.call)) is None:
            return False
        level.record = record
        self._flops += record.flops or 0
        return True

    def end_call(self) -> None:
        level, loop = self.levels[-1], self._loop
        following = loop.outer_phases[-1] if loop.phase is CALL else loop.phase
        self._end(level, AFTER_CALL if following is OTHER else following)
        self._pop()
        if self._earlier is not None and level.record is None:
            self.price_earlier(is_last_chance=False)

    def price_earlier(self, *, is_last_chance: bool) -> None:
        earlier = self._earlier
        if earlier is None or earlier.account != self.account:
            return
        for each in tuple(earlier.calls):
            call, is_prompt = each
            record = self._pricer.price_earlier(call) or (
                self._pricer.estimate(call) if is_last_chance else None
            )
            if record is not None:
                earlier.calls.remove(each)
                record = as_prefill(record) if is_prompt and call.kind == FORWARD_ONLY else record
                # Its time is not known apart from the waits around it, so it is not timed.
                self._log.mark(self._loop.phase, replace(record, counting_seconds=1e-9))
        self._earlier = earlier if earlier.calls else None

    def drop_to(self, depth: int) -> None:
        """Close all but the first `depth` levels, whatever their state. An open call is left out."""
        while len(self.levels) > depth:
            level = self.levels[-1]
            if level.counter is not None:
                level.counter.stop()
            self._pop()
            if level.phase is WAIT:
                self.account = None
            self._log.mark(
                self._loop.phase, Note.CALL_ABANDONED if level.phase is CALL else Note.ROLLOUT_ENDED
            )

    def stop(self) -> None:
        """For any thread."""
        for level in tuple(self.levels):
            if (counter := level.counter) is not None:
                counter.stop()

    def add_generated(self, generated: Generated) -> None:
        tokens, idle_slots = (
            self.records.share.tokens(each) or 0 for each in (generated.tokens, generated.idle_slots)
        )
        self._log.mark(self._loop.phase, generated._replace(tokens=tokens, idle_slots=idle_slots))

    def _note_work(self) -> None:
        self.has_work = True
        self._pricer.confirm()
        self._recorder.begin_work()

    def _begin(self, level: Level, call: Call) -> None:
        level.call, level.record = call, self._pricer.price(call)
        if level.record is not None:
            return
        try:
            if mode_stack.can_change():
                level.counter = PhaseCounter(self._loop, self._attention, counts_bytes=True)
                level.counter.start()
        except Exception as error:
            if level.counter is not None:
                level.counter.stop()
            level.counter, self._pricer.can_count = None, False
            message = (
                f"watching a model's call failed ({describe(error)}), so rollouts' FLOPs are not counted."
            )
            self._problems.count(message, key="counting calls")

    def _end(self, level: Level, following: str) -> None:
        plan, level.stride = level.stride, None
        if plan is None:
            record = level.record or self._finish_count(level)
        else:
            plan.calls, record = level.calls, plan.stride.record(0, level.calls)
            self._pricer.end_stride(plan)
        at = self._log.mark(following, level.booked_with or record)
        if self.account is None:
            self._loop.last_step_at = at
        self._flops += record.flops or 0
        if record.counting_seconds and self.account is None:
            self._recorder.follow_device(following)
        self._fold()

    def _finish_count(self, level: Level) -> Step:
        call, counter = level.call, level.counter
        assert call is not None
        if counter is None:
            return self._pricer.estimate(call)
        counter.stop()
        level.counter = None
        if counter.was_interrupted:
            return self._pricer.estimate(call)
        self._log.mark(ASIDE, None)  # adding the count up is the meter's own time
        record = self._pricer.add_count(call, counter)
        for doing, error in counter.failures:
            self._problems.failed(doing, error)
        return record

    def _close_stride(self) -> None:
        if (plan := self.stride) is not None:
            self._flops, self.stride = self.flops, None
            self._pricer.end_stride(plan)
            self._pricer.open_plan = None

    def _push(self, phase: str) -> Level:
        self._close_stride()
        loop, level = self._loop, Level(phase)
        if loop.phase is CALL and self.levels:
            level.suspended = self.levels[-1].counter
        elif loop.phase in IN_STEP:
            estimator = self._recorder.estimator
            level.step, level.suspended = (loop.steps_begun, estimator.fingerprint), estimator.counter
            estimator.learner.note_rollout()
            self._explainer.abandon_step()  # its hooks on every module would slow each call
        self.levels.append(level)
        loop.open_phase(phase)
        if level.suspended is not None:
            level.suspended.paused = True
            if mode_stack.can_change():
                level.suspended.suspend()
        return level

    def _pop(self) -> None:
        self._close_stride()
        loop, level = self._loop, self.levels[-1]
        loop.close_phase(level.phase)
        self.levels.pop()
        estimator = self._recorder.estimator
        if level.step is not None and loop.in_step and level.step[0] == loop.steps_begun:
            estimator.fingerprint = level.step[1]
        counter = level.suspended
        if counter is not None and counter in (estimator.counter, self.levels and self.levels[-1].counter):
            counter.resume()
            counter.paused = False

    def _fold(self) -> None:
        if len(self._log.marks) > FOLD_AFTER_CALL:
            self._log.fold_if_free()
