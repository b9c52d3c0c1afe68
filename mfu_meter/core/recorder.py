"""The training thread's side of a meter: it turns steps and phases into marks. Nothing in it may raise or wait.

Calls from other threads are ignored, because a prefetch or a checkpoint there does not hold training up. The
exception is the thread on which autograd runs a device's backward pass, for which the training thread waits.
"""

from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

from mfu_meter.base.problems import Problems
from mfu_meter.core.batch_values import BatchValues
from mfu_meter.core.counters import OF_STEP, Counters
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.gaps import GapRecorder
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.batches import Signature, signature_of
from mfu_meter.flops.call_shapes import ModelCall
from mfu_meter.flops.counting import kernels
from mfu_meter.flops.counting.captures import shapes_of
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.estimating.estimators import Estimators
from mfu_meter.flops.estimating.gaps import Gaps
from mfu_meter.flops.estimating.planner import MOST_IDLE_STEPS
from mfu_meter.flops.estimating.records import Records
from mfu_meter.flops.estimating.steps import Shape
from mfu_meter.flops.models import Models
from mfu_meter.flops.overrides import NO_OVERRIDES, Overrides, with_flops_per_step
from mfu_meter.options import Options
from mfu_meter.timing import phases
from mfu_meter.timing.late_reads import LateReads
from mfu_meter.timing.mark_log import MarkLog
from mfu_meter.timing.marks import AnyNote, Note
from mfu_meter.timing.phases import ASIDE, CHECKPOINT, DATA_WAIT, EVAL, FORWARD, IN_STEP, OTHER, STEP, WAIT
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


class Recorder:
    """It writes `loop`, and keeps it true after a Ctrl-C at any line.

    A steady step is known by its batch's signature, read as it begins, and by its fingerprint, read as it ends. Its
    record is then two lookups. Any other step, and each from `_next_look` on, goes through the estimator.
    """

    def __init__(self, log: MarkLog, models: Models, options: Options, problems: Problems) -> None:
        self.loop, self.log, self.reads = LoopState(thread=get_ident()), log, LateReads()
        self.records = Records(models, options, problems, log.now)
        self.estimators = Estimators(self.records)
        self.estimator = self.estimators.of_steps(TRAIN)  # of the open step, or of the last one
        self.explainer = Explainer(options.explain, self.estimator, log, self.loop, problems)
        self.values = BatchValues(self.reads, self.records)
        self.counters = Counters(self.loop, log, self.records, problems)
        self.gap = GapRecorder(self.loop, log, self.counters)  # outside rollouts
        self.offset = thread_offset()  # the training thread's. Add to it what autograd's nodes do not show.
        self.before_first_step: Callable[[], None] | None = None
        self.on_checkup: Callable[[], None] = lambda: None
        self.after_checkpoint: Callable[[bool], None] = lambda has_raised: None
        self._flops_per_step, self._problems = options.flops_per_step, problems
        self._next_look: float = 0
        self._steady_phase = STEP  # or FORWARD, if every step is split into parts
        self._splits_every_step = False
        self._paused_at_node = 0  # the node number at which a phase began inside a counted step
        # Of the open step.
        self._is_steady = False
        self._shape, self._overrides = Shape(), NO_OVERRIDES
        self._first_node = 0
        self._counter: StepCounter | None = None
        self._further_batches: list[tuple[int | None, int | None]] = []  # their samples and tokens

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
        return bool(self._shape.signature)

    # Steps

    @never_compiled
    def begin_step(self, batch: Any, overrides: Overrides = NO_OVERRIDES, kind: str = TRAIN) -> bool:
        """Whether a step was opened. If so, `end_step` or `abandon_step` must follow."""
        loop = self.loop
        is_usual = loop.phase is OTHER and get_ident() == loop.thread and kind is self.estimator.kind
        if (loop.in_step or not is_usual) and not self._get_ready(batch, overrides, kind):
            return False
        try:
            loop.in_step, loop.has_updated = True, False
            loop.steps_begun += 1
            self.estimator.number += 1
            if self._flops_per_step is not None and overrides.flops is None:
                overrides = with_flops_per_step(overrides, self._flops_per_step, batch, self._problems)
            self._overrides = overrides
            shape = self.estimator.cache.get(signature := signature_of(batch))
            if shape is not None and loop.steps_begun < self._next_look:
                self._shape, self._is_steady = shape, True
                self._open_step()
            else:
                self._look_closer(batch, signature)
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
        fingerprint = next_node_number() + self.offset.value - self._first_node
        step = self._shape.records.get((fingerprint, loop.has_updated, self._overrides))
        if step and self._is_steady and loop.phase in IN_STEP:
            loop.phase = loop.outer_phases.pop()
            loop.last_step_at = self.log.mark(loop.phase, step)
            loop.in_step = False
        else:
            self._end_closely()
        if len(self.log.marks) > FOLD_AFTER_STEP:
            self.log.fold_if_free()

    def date_end_back(self, *, is_followed_at_once: bool) -> None:
        """Just before `end_step`: the open step really ended with its last backward pass."""
        self.split_every_step()
        if is_followed_at_once:
            self.estimator.gaps.skip()
        self.switch(STEP, Note.ENDED_EARLIER)
        if timer := self.explainer.sampler.timer:
            timer.drop_gap()

    @never_compiled
    def abandon_step(self, *, was_eval: bool = False) -> None:
        """The open step will not end. Its time is `other`, or `eval` if it has turned out to be that."""
        loop = self.loop
        if not loop.in_step or loop.thread is None:
            return
        self._problems.attempt("ending a count", self.counters.stop_all)
        self._problems.attempt("ending a sample", self.explainer.abandon_step)
        loop.close_step_phase()
        self.log.mark(loop.phase, Note.WAS_EVAL if was_eval else Note.ABANDONED)
        self._counter, self.gap.gaps, self._further_batches, self._next_look = None, None, [], 0
        loop.in_step = False
        self.log.fold_if_free()

    def add_call(self, batch: Any, *, is_new_batch: bool = False, is_own: bool = False) -> None:
        """The open step's work depends on these shapes too.

        A new batch adds its samples and tokens to the step's. With `is_own`, they replace them.
        """
        with self._problems.guard("reading a batch"):
            self._shape = self.estimator.with_call(self._shape, batch, is_own=is_own)
            if is_new_batch:
                self._further_batches.append(amounts := self.records.models.amounts_in(batch))
                self._is_steady = False
                self.values.add(self.loop.steps_begun, batch, amounts, NO_OVERRIDES)

    def add_gathered(self, gathered: Any) -> None:
        """The rest of an open training step may depend on the shape of what a rollout in it has brought back."""
        is_in_step = self.loop.in_step and (self.loop.phase in IN_STEP or self.loop.phase is WAIT)
        if is_in_step and self.estimator.kind == TRAIN and not self.estimator.only_holds_rollouts:
            self.add_call(gathered)

    def split_every_step(self) -> None:
        """Mark each backward pass and update from the next step on. Only then can a step's end be dated back."""
        self._splits_every_step, self._steady_phase = True, FORWARD

    def watch_closely(self) -> None:
        """Something that the estimator cannot see has changed, so the next step is counted."""
        self.estimator.planner.watch(self.estimator.number)
        self._next_look = 0

    def begin_work(self) -> None:
        """Before a step, or a call that is known to be work."""
        if self.before_first_step is not None:
            self.before_first_step()
            self.before_first_step = None

    def open_gap_before_step(self) -> None:
        """FLOPs that the user gives cover the gap too."""
        if self.estimator.kind == TRAIN and self._flops_per_step is None and not self.has_given_flops:
            self._problems.attempt(
                "counting between steps", self.open_gap, self.estimator.gaps, self._shape.first
            )

    def open_gap(self, gaps: Gaps, follows: Signature | ModelCall) -> None:
        self.gap.open(gaps, follows)
        if self.gap.gaps is not None:
            self._next_look = 0  # since the next step must close it
            self.follow_phase()

    def finish(self) -> None:
        """As the meter closes."""
        self.abandon_step()
        self._problems.attempt("counting what followed the last step", self.gap.finish)

    # Phases

    @never_compiled
    def enter(self, phase: str) -> bool:
        """Whether the phase was opened. If so, `leave` must follow."""
        loop = self.loop
        if get_ident() != loop.thread and not (phase == phases.COMPILE and loop.is_training_thread()):
            if loop.in_step or not loop.has_lost_its_thread():
                return False
            self.move_here()
        if phase is DATA_WAIT and loop.phase in (EVAL, CHECKPOINT):
            loop.unmarked_fetches += 1
            return False
        loop.outer_phases, loop.phase = [*loop.outer_phases, loop.phase], phase  # in one go, for Ctrl-C
        self.log.mark(phase, None)
        if self.counters.open or loop.in_step:
            self._paused_at_node = next_node_number()
            self.follow_phase()
        return True

    @never_compiled
    def leave(self, phase: str, has_raised: bool = False) -> None:
        """A `checkpoint` that has raised is not counted as saved."""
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
        if ends_checkpoint:
            self.after_checkpoint(has_raised)
        if len(log.marks) > _FOLD_AFTER_PHASE:
            log.fold_if_free()

    def switch(self, phase: str, note: AnyNote | None = None) -> None:
        """Replace the open phase."""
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
        self.gap.was_broken |= self.loop.phase is WAIT or self.loop.phase == EVAL
        if self.counters.open:
            self._problems.attempt("pausing a count", self.counters.follow_phase)
        if self.explainer.is_active:
            self.explainer.phase_changed()

    def note_work_in(self, phase: str) -> None:
        """Part of the open step's forward or backward ran in this phase."""
        if phase not in phases.OF_A_PROCESS and not self.has_given_flops:
            self.records.doubt(
                f"phase({phase!r}) holds part of a step's forward or backward, which leaves that work and its "
                "time out of MFU. Keep phases outside the step."
            )

    # Threads and devices

    def move_here(self) -> None:
        """The calling thread is the training thread from now on."""
        self.loop.thread, self.offset = get_ident(), thread_offset()

    def follow_device(self) -> None:
        """After a count, which shows the device."""
        if (peaks := self.records.peaks).device_info is not None:
            with self._problems.guard("starting the device's clock"):
                self.log.follow_device(peaks.device_info.device, is_only_one=not peaks.several_devices)

    def follow_backward(self) -> None:
        """A backward pass joins all of a step's streams to the one that it is called on, so that one is timed.

        Where a step begins says less: that may be under a prefetcher's stream, or a teacher's.
        """
        self.loop.last_backward_step = self.loop.steps_begun
        self.log.clock.follow_stream()

    def _get_ready(self, batch: Any, overrides: Overrides, kind: str) -> bool:
        """Whether a step of this kind can begin on the calling thread."""
        loop = self.loop
        if loop.in_step and loop.is_free():
            self.abandon_step()  # it was interrupted, or it wraps smaller steps
        if loop.in_capture:
            with self._problems.guard("reading a batch"):
                loop.captured_steps.append((shapes_of(batch), overrides))
        if loop.in_step or loop.thread is None or loop.phase == EVAL or loop.in_capture:
            return False
        if kind != self.estimator.kind:
            self.estimator, self._next_look = self.estimators.of_steps(kind), 0
        self.move_here()
        return True

    def _open_step(self) -> None:
        loop = self.loop
        phase = self._steady_phase if loop.steps_begun % _SPLIT_STRIDE else FORWARD
        loop.outer_phases, loop.phase = [*loop.outer_phases, loop.phase], phase
        if self.log.clock.events and loop.last_backward_step != loop.steps_begun - 1:
            self.log.clock.follow_stream()
        self.log.mark(phase, None)
        self._first_node = next_node_number() + self.offset.value

    def _look_closer(self, batch: Any, signature: Signature) -> None:
        number, estimator, planner = self.loop.steps_begun, self.estimator, self.estimator.planner
        self._is_steady = False
        self.begin_work()
        if self.counters.open:  # left by an interrupt, unless it is a gap's
            self.counters.stop(self._counter)
            self._step_aside(Depth.LIGHT)
        if self.gap.gaps is not None:
            self.gap.close(None if self.has_given_flops else signature)
        if estimator.number >= planner.next_checkup:
            self.on_checkup()
        depth, self._shape = estimator.plan_step(signature, batch, is_given=self.has_given_flops)
        if number >= self.values.next_step:
            with self._problems.guard("reading a batch's masks"):
                self.values.sample(number, batch, self._shape.amounts, self._overrides, planner.step_seconds)
        if depth:
            self._step_aside(depth)
        self._counter = self.counters.start(depth, OF_STEP)
        is_quick = planner.step_seconds < _ALWAYS_SPLIT_SECONDS and number > _SPLIT_STRIDE
        self._steady_phase = STEP if is_quick and not self._splits_every_step else FORWARD
        self._open_step()
        if number >= self.explainer.next_step or self.explainer.is_active:
            is_slowed = bool(depth) and not (depth == planner.depth and planner.is_free)
            self.explainer.begin_step(estimator.kind, is_counted=is_slowed)
        if self.counters.open:
            self.counters.follow_phase()

    def _step_aside(self, depth: Depth) -> None:
        """Setting a count up and adding it up are the meter's own time. Unless that is too short to matter."""
        planner, clock = self.estimator.planner, self.log.clock
        is_brief = depth is Depth.LIGHT and planner.is_free and (clock.events or planner.is_negligible)
        if clock.phase != ASIDE and not is_brief:
            self.log.mark(ASIDE, None)

    def _end_closely(self) -> None:
        loop, estimator, is_counted = self.loop, self.estimator, self._counter is not None
        try:
            step = self.explainer.end_step(self._record_step)
        except BaseException as error:
            if self._problems.strict or not isinstance(error, Exception):
                self.abandon_step()
                raise
            step = Step(kind=estimator.kind, updated=loop.has_updated)
            self._problems.failed("counting a step", error)
            self.counters.stop_all()
        self._next_look = 0
        loop.close_step_phase()
        self.open_gap_before_step()
        loop.last_step_at = self.log.mark(loop.phase, step)
        loop.in_step = False
        if is_counted or loop.steps_begun == 1:
            self.follow_device()
        if self.gap.gaps is None:
            idle_steps = estimator.next_look(is_given=self.has_given_flops) - estimator.number
            if is_counted and estimator.planner.was_isolated and idle_steps > MOST_IDLE_STEPS:
                kernels.remove_if_unused()
            self._next_look = min(
                loop.steps_begun + idle_steps, self.values.next_step, self.explainer.next_step
            )

    def _record_step(self) -> Step:
        estimator, updated = self.estimator, self.loop.has_updated
        fingerprint, counter, self._counter = self.fingerprint, self._counter, None
        if counter is not None:
            self._step_aside(counter.depth)
            if not self.counters.stop(counter):
                return Step(kind=estimator.kind, updated=updated)
        step = estimator.record_step(self._shape, fingerprint, self._overrides, counter, updated=updated)
        self.counters.report(counter)
        while self._further_batches:
            more = self.records.blank(step.kind, *self._further_batches.pop())
            step = replace(
                step, samples=_plus(step.samples, more.samples), tokens=_plus(step.tokens, more.tokens)
            )
        return step


def _plus(amount: float | None, more: float | None) -> float | None:
    return amount if more is None else (amount or 0) + more
