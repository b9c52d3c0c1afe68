"""The training thread's side of a meter: it turns steps and phases into marks. Nothing in it may raise or wait.

Calls from other threads are ignored, because a prefetch or a checkpoint there does not hold training up. The
exception is the thread on which autograd runs a device's backward pass, for which the training thread waits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

from mfu_meter.base.problems import Problems
from mfu_meter.core.batch_values import BatchValues
from mfu_meter.core.between_steps import BetweenSteps
from mfu_meter.core.counters import OF_STEP, Counters, OpenGap
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.batch_amounts import Amounts
from mfu_meter.flops.batches import Signature, signature_of
from mfu_meter.flops.counting import kernels
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimators import Estimators
from mfu_meter.flops.estimating.planner import MOST_IDLE_STEPS
from mfu_meter.flops.estimating.steps import Shape
from mfu_meter.flops.models import Models
from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides, with_flops_per_step
from mfu_meter.timing.checkpoints import CheckpointTimes
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.marks import AnyNote, Note
from mfu_meter.timing.phases import (
    ASIDE,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    FORWARD,
    IN_STEP,
    OF_A_PROCESS,
    OTHER,
    STEP,
    WAIT,
)
from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.torch_glue.private import never_compiled, next_node_number

# Marks are folded in batches, since most of a small fold's time goes to cache misses. One of this size takes about
# a millisecond. It is done as a step or a call ends, and after a phase only in a loop that has neither.
FOLD_AFTER_STEP = 1024
_FOLD_AFTER_PHASE = 2048
# Splitting a step into parts takes three more marks, so quick steps are split only now and then. The stride is
# prime, so that it does not keep landing on the same step of an accumulation cycle.
_SPLIT_STRIDE = 31
_ALWAYS_SPLIT_SECONDS = 0.05  # beside a step this long, three marks cost nothing that could be measured
_MOST_RECORDS = 64  # for one signature


class Recorder:
    """It writes `loop`, and keeps it true after a Ctrl-C at any line. See `Core` for what the methods promise.

    A steady step is known by its batch's signature, read as it begins, and by its fingerprint, read as it ends. Its
    record is then two lookups. Any other step, and each from `_next_look` on, goes through the estimator.
    """

    def __init__(
        self,
        loop: LoopState,
        log: MarkLog,
        models: Models,
        estimators: Estimators,
        explainer: Explainer,
        values: BatchValues,
        flops_per_step: float | Callable[[Any], float] | None,
        problems: Problems,
    ) -> None:
        self.loop, self.log = loop, log
        self.estimator = estimators.of_steps(TRAIN)  # of the open step, or of the last one
        self.counters = Counters(loop, log, models, estimators.records, problems)
        self.between = BetweenSteps(self.counters)
        self.checkpoints = CheckpointTimes()
        self.offset = thread_offset()  # the training thread's
        self.before_first_step: Callable[[], None] | None = None
        self.on_checkup: Callable[[], None] = lambda: None
        self.put_off_step: Callable[[Any, Overrides], object] = lambda batch, overrides: None  # in a capture
        self._estimators, self._explainer, self._values = estimators, explainer, values
        self._flops_per_step, self._problems = flops_per_step, problems
        self._next_look = 0
        self._other_steps = 0  # that have begun, and were not the estimator's
        self._steady_phase = STEP  # or FORWARD, if every step is split into parts
        self._splits_every_step = False
        self._paused_at_node = 0  # the node number at which a phase began inside a counted step
        # Of the open step.
        self._is_steady = False
        self._signature: Signature = ()
        self._first_signature: Signature = ()  # without its further calls
        self._shape = Shape()
        self._overrides = NO_OVERRIDES
        self._first_node = 0
        self._counter: StepCounter | None = None
        self._further_batches: list[Amounts] = []

    @property
    def fingerprint(self) -> int:
        """The open step's, so far. Setting it leaves out what has run since, or carries it to another thread."""
        return next_node_number() + self.offset.value - self._first_node

    @fingerprint.setter
    def fingerprint(self, fingerprint: int) -> None:
        self._first_node = next_node_number() + self.offset.value - fingerprint

    @property
    def has_given_flops(self) -> bool:
        """For the open step, as is the next."""
        return self._overrides.flops is not None

    @property
    def has_batch(self) -> bool:
        return bool(self._signature)

    def move_here(self) -> None:
        self.loop.thread, self.offset = get_ident(), thread_offset()

    @never_compiled
    def begin_step(self, batch: Any, overrides: Overrides = NO_OVERRIDES, kind: str = TRAIN) -> bool:
        loop = self.loop
        is_usual = loop.phase is OTHER and get_ident() == loop.thread and kind is self.estimator.kind
        if (loop.in_step or not is_usual) and not self._get_ready(batch, overrides, kind):
            return False
        try:
            loop.in_step, loop.has_updated = True, False
            loop.steps_begun += 1
            if self._flops_per_step is not None and overrides.flops is None:
                overrides = with_flops_per_step(overrides, self._flops_per_step, batch, self._problems)
            self._overrides = overrides
            self._signature = self._first_signature = signature = signature_of(batch)
            shape = self.estimator.cache.get(signature)
            if shape is not None and loop.steps_begun < self._next_look:
                self._shape, self._is_steady = shape, True
                self._open_step()
            else:
                self._look_closer(batch, shape)
        except Exception as error:
            self._problems.failed("reading a batch", error)
            self._shape, self._is_steady = Shape(), False
            if loop.phase not in IN_STEP:
                self._open_step()
        except BaseException:  # Ctrl-C, after which no `with` block would end the step
            self.abandon_step()
            raise
        return True

    @never_compiled
    def end_step(self) -> None:
        loop = self.loop
        if not loop.in_step or loop.thread is None:
            return
        key: object = next_node_number() + self.offset.value - self._first_node
        records = self._shape.records.get(key if self._overrides is NO_OVERRIDES else (key, self._overrides))
        if self._is_steady and records and (step := records[loop.has_updated]) and loop.phase in IN_STEP:
            loop.phase = loop.outer_phases.pop()
            loop.last_step_at = self.log.mark(loop.phase, step)
            loop.in_step = False
        else:
            self._end_closely()
        if len(self.log.marks) > FOLD_AFTER_STEP:
            self.log.fold_if_free()

    @never_compiled
    def abandon_step(self, note: Note = Note.ABANDONED) -> None:
        loop = self.loop
        if not loop.in_step or loop.thread is None:
            return
        with self._problems.guard("ending a count"):
            self.counters.stop_all()
        with self._problems.guard("ending a sample"):
            self._explainer.abandon_step()
        loop.close_step_phase()
        self.log.mark(loop.phase, note)
        self._counter, self.between.gap, self._further_batches, self._next_look = None, None, [], 0
        loop.in_step = False
        self.log.fold_if_free()

    def add_call(self, batch: Any, *, is_new_batch: bool, is_own: bool = False) -> None:
        """The open step's work depends on these shapes too. `is_own`: its samples and tokens are this batch's."""
        with self._problems.guard("reading a batch"):
            estimator, before = self.estimator, self._shape
            self._signature += signature_of(batch)
            if (shape := estimator.cache.get(self._signature)) is None:
                shape = Shape(
                    *(self.estimator.models.amounts_in(batch) if is_own else (before.samples, before.tokens))
                )
                estimator.remember(self._signature, shape)
            self._shape, estimator.has_further_calls = shape, True
            if is_new_batch:
                self._further_batches.append(amounts := self.estimator.models.amounts_in(batch))
                self._is_steady = False
                self._values.add(self.loop.steps_begun, batch, amounts)

    def add_gathered(self, gathered: Any) -> None:
        """The rest of an open training step may depend on the shape of what a rollout in it has brought back."""
        is_in_step = self.loop.in_step and (self.loop.phase in IN_STEP or self.loop.phase is WAIT)
        if is_in_step and self.estimator.kind == TRAIN and not self.estimator.only_holds_rollouts:
            self.add_call(gathered, is_new_batch=False)

    @never_compiled
    def enter(self, phase: str) -> bool:
        loop = self.loop
        if get_ident() != loop.thread and not (phase == COMPILE and loop.is_training_thread()):
            if loop.in_step or not loop.has_lost_its_thread():
                return False
            self.move_here()
        if phase is DATA_WAIT and loop.phase in (EVAL, CHECKPOINT):
            return False
        loop.outer_phases, loop.phase = [*loop.outer_phases, loop.phase], phase  # in one go, for Ctrl-C
        self.log.mark(phase, None)
        if self.counters.open or loop.in_step:
            self._paused_at_node = next_node_number()
            self.follow_phase()
        return True

    @never_compiled
    def leave(self, phase: str, has_raised: bool = False) -> None:
        loop, log = self.loop, self.log
        if loop.thread is None:
            return
        loop.close_phase(phase)
        ends_checkpoint = phase == CHECKPOINT and loop.phase != CHECKPOINT
        log.mark(loop.phase, Note.SAVED if ends_checkpoint and not has_raised else None)
        if self.counters.open or loop.in_step:
            self.follow_phase()
            if loop.in_step and next_node_number() != self._paused_at_node:
                self.note_work_in(phase)
        if ends_checkpoint and has_raised:
            self.checkpoints.failed(loop.steps_begun)
        elif ends_checkpoint:
            self.checkpoints.saved(log.now())
        if len(log.marks) > _FOLD_AFTER_PHASE:
            log.fold_if_free()

    def switch(self, phase: str, note: AnyNote | None = None) -> None:
        if phase in IN_STEP and not self.loop.in_step:  # a signal handler's save has just ended the step
            return
        is_within_step = self.loop.phase in IN_STEP and phase in IN_STEP and not self.loop.in_schedule
        self.loop.phase = phase
        self.log.mark(phase, note)
        if not is_within_step:
            self.follow_phase()
            if len(self.log.marks) > _FOLD_AFTER_PHASE:
                self.log.fold_if_free()

    def follow_phase(self) -> None:
        """After a change of phase, for the counters and the explainer."""
        self.between.was_broken |= self.loop.phase is WAIT or self.loop.phase == EVAL
        try:
            if self.counters.open:
                self.counters.follow_phase()
        except Exception as error:
            self._problems.failed("pausing a count", error)
        if self._explainer.is_active:
            self._explainer.phase_changed()

    def split_every_step(self) -> None:
        self._splits_every_step, self._steady_phase = True, FORWARD

    def watch_closely(self) -> None:
        """Something that the estimator cannot see has changed, so the next step is counted."""
        self.estimator.planner.watch(self.loop.steps_begun - self._other_steps)
        self._next_look = 0

    def begin_work(self) -> None:
        """Before a step, or a call that is known to be work."""
        if self.before_first_step is not None:
            self.before_first_step()
            self.before_first_step = None

    def open_gap(self) -> None:
        """Before the next step. FLOPs that the user gives cover that too."""
        is_counted = (
            self.estimator.kind == TRAIN and self._flops_per_step is None and not self.has_given_flops
        )
        if is_counted and self.between.gapless_step != self.loop.steps_begun:
            self.between.open(self.estimator, self._first_signature)
            self.follow_gap(self.between.gap)

    def follow_gap(self, gap: OpenGap | None) -> None:
        """The next step must close it."""
        if gap is not None:
            self.between.gap, self._next_look = gap, 0
            self.follow_phase()

    def finish(self) -> None:
        """As the meter closes."""
        self.abandon_step()
        with self._problems.guard("counting what followed the last step"):
            self.between.finish()

    def follow_device(self) -> None:
        """After a count, which shows the device."""
        peaks = self._estimators.records.peaks
        with self._problems.guard("starting the device's clock"):
            if peaks.device_info is not None:
                self.log.follow_device(peaks.device_info.device, is_only_one=not peaks.several_devices)

    def follow_backward(self) -> None:
        """A backward pass joins all of a step's streams to the one that it is called on, so that one is timed.

        Where a step begins says less: that may be under a prefetcher's stream, or a teacher's.
        """
        self.loop.last_backward_step = self.loop.steps_begun
        self.log.follow_stream()

    def note_work_in(self, phase: str) -> None:
        """Part of the open step's forward or backward ran in this phase."""
        if phase not in OF_A_PROCESS and not self.has_given_flops:
            self._estimators.records.doubt(
                f"phase({phase!r}) holds part of a step's forward or backward, which leaves that work and its "
                "time out of MFU. Keep phases outside the step."
            )

    def _get_ready(self, batch: Any, overrides: Overrides, kind: str) -> bool:
        """Whether a step of this kind can begin on the calling thread."""
        loop = self.loop
        if loop.in_step and loop.is_free():
            self.abandon_step()  # it was interrupted, or it wraps smaller steps
        if loop.in_capture:
            with self._problems.guard("reading a batch"):
                self.put_off_step(batch, overrides)
        if loop.in_step or loop.thread is None or loop.phase == EVAL or loop.in_capture:
            return False
        if kind != self.estimator.kind:
            self.estimator.number = loop.steps_begun - self._other_steps
            self.estimator, self._next_look = self._estimators.of_steps(kind), 0
            self._other_steps = loop.steps_begun - self.estimator.number
        self.move_here()
        return True

    def _open_step(self) -> None:
        loop = self.loop
        phase = self._steady_phase if loop.steps_begun % _SPLIT_STRIDE else FORWARD
        loop.outer_phases, loop.phase = [*loop.outer_phases, loop.phase], phase
        if self.log.is_on_device and self.loop.last_backward_step != loop.steps_begun - 1:
            self.log.follow_stream()
        self.log.mark(phase, None)
        self._first_node = next_node_number() + self.offset.value

    def _look_closer(self, batch: Any, shape: Shape | None) -> None:
        loop, estimator, is_given = self.loop, self.estimator, self.has_given_flops
        self._is_steady, estimator.number = False, loop.steps_begun - self._other_steps
        self.begin_work()
        if self.counters.open:  # left by an interrupt, unless it is a gap's
            self.counters.stop(self._counter)
            self._step_aside()
        self.between.close(None if is_given else self._signature)
        if estimator.number >= estimator.planner.next_checkup:
            self.on_checkup()
        depth = estimator.plan_step(
            self._signature, batch, is_known=bool(shape and shape.records), is_given=is_given
        )
        self._shape = estimator.cache.get(self._signature) or Shape(*self.estimator.models.amounts_in(batch))
        estimator.remember(self._signature, self._shape)
        estimator.has_further_calls = False
        amounts = Amounts(self._shape.samples, self._shape.tokens)
        with self._problems.guard("reading a batch's masks"):
            self._values.sample(
                loop.steps_begun, batch, amounts, self._overrides, estimator.planner.step_seconds
            )
        if depth:
            self._step_aside(depth)
        self._counter = self.counters.start(depth, OF_STEP)
        self._choose_steady_phase()
        self._open_step()
        if loop.steps_begun >= self._explainer.next_step or self._explainer.is_active:
            is_slowed = bool(depth) and not (depth == estimator.planner.depth and estimator.planner.is_free)
            self._explainer.begin_step(estimator.kind, is_counted=is_slowed)
        if self.counters.open:
            self.counters.follow_phase()

    def _step_aside(self, depth: Depth = Depth.LIGHT) -> None:
        """Setting a count up and adding it up are the meter's own time. Unless that is too short to matter."""
        planner = self.estimator.planner
        is_brief = (
            depth is Depth.LIGHT and planner.is_free and (self.log.is_on_device or planner.is_negligible)
        )
        if self.log.phase != ASIDE and not is_brief:
            self.log.mark(ASIDE, None)

    def _choose_steady_phase(self) -> None:
        is_quick = self.estimator.planner.step_seconds < _ALWAYS_SPLIT_SECONDS
        is_quick &= self.loop.steps_begun > _SPLIT_STRIDE and not self._splits_every_step
        self._steady_phase = STEP if is_quick else FORWARD

    def _end_closely(self) -> None:
        loop, estimator = self.loop, self.estimator
        estimator.number, is_counted = loop.steps_begun - self._other_steps, self._counter is not None
        try:
            step = self._explainer.end_step(self._record_step, updated=loop.has_updated)
        except BaseException as error:
            if self._problems.strict or not isinstance(error, Exception):
                self.abandon_step()
                raise
            step = Step(kind=estimator.kind, updated=loop.has_updated)
            self._problems.failed("counting a step", error)
            self.counters.stop_all()
        self._next_look = 0
        loop.close_step_phase()
        with self._problems.guard("counting between steps"):
            self.open_gap()
        loop.last_step_at = self.log.mark(loop.phase, step)
        loop.in_step = False
        if is_counted or loop.steps_begun == 1:
            self.follow_device()
        if self.between.gap is None:
            looks = estimator.next_look(is_given=self.has_given_flops) + self._other_steps
            if is_counted and estimator.planner.was_isolated and looks > loop.steps_begun + MOST_IDLE_STEPS:
                kernels.remove_if_unused()
            self._next_look = int(min(looks, self._values.next_step, self._explainer.next_step))

    def _record_step(self) -> Step:
        estimator, shape, given, updated = self.estimator, self._shape, self._overrides, self.loop.has_updated
        fingerprint, counter, self._counter = self.fingerprint, self._counter, None
        key = fingerprint if given is NO_OVERRIDES else (fingerprint, given)
        if counter is not None:
            self._step_aside(counter.depth)
            if not self.counters.stop(counter):
                return Step(kind=estimator.kind, updated=updated)
        if len(shape.records) >= _MOST_RECORDS:
            shape.records.clear()
        is_cached = counter is None and estimator.cache.get(self._signature) is shape and key in shape.records
        if not (is_cached and (step := shape.records[key][updated])):
            step, holds = estimator.record_step(
                self._first_signature, self._signature, fingerprint, shape, given, counter, updated=updated
            )
            if holds:
                shape.records.setdefault(key, [None, None])[updated] = step
            self.counters.report(counter)
        share = self._estimators.records.share
        while self._further_batches:
            samples, tokens = self._further_batches.pop()
            step = replace(
                step,
                samples=_plus(step.samples, share.samples(samples)),
                tokens=_plus(step.tokens, share.tokens(tokens)),
            )
        return step


def _plus(amount: float | None, more: float | None) -> float | None:
    return amount if more is None else (amount or 0) + more
