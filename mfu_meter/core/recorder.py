"""The training thread's side of a meter: it turns steps and phases into marks. Nothing in it may raise or wait.

Calls from other threads are ignored, because a prefetch or a checkpoint there does not hold training up. The
exception is the thread on which autograd runs a device's backward pass, for which the training thread waits.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from mfu_meter.base.problems import Problems
from mfu_meter.core.explainer import Explainer
from mfu_meter.core.loop_state import LoopState
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.estimating.estimators import Estimators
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
    STEP,
    WAIT,
)
from mfu_meter.timing.step import TRAIN, Step
from mfu_meter.torch_glue.private import never_compiled, next_node_number

# Marks are folded in batches, since most of a small fold's time goes to cache misses. One of this size takes about
# a millisecond. It is done as a step ends, and after a phase only in a loop that takes no steps.
_FOLD_AFTER_STEP = 1024
_FOLD_AFTER_PHASE = 2048
# Splitting a step into parts takes three more marks, so quick steps are split only now and then. The stride is
# prime, so that it does not keep landing on the same step of an accumulation cycle.
_SPLIT_STRIDE = 31
_ALWAYS_SPLIT_SECONDS = 0.05  # beside a step this long, three marks cost nothing that could be measured


class Recorder:
    """It writes `loop`, and keeps it true after a Ctrl-C at any line. See `Core` for what the methods promise."""

    def __init__(
        self,
        loop: LoopState,
        log: MarkLog,
        estimators: Estimators,
        explainer: Explainer,
        flops_per_step: float | Callable[[Any], float] | None,
        problems: Problems,
    ) -> None:
        self.loop = loop
        self.log = log
        self.estimator = estimators.of_kind(TRAIN)  # of the open step, or of the last one
        self.checkpoints = CheckpointTimes()
        self.before_first_step: Callable[[], None] | None = None
        self.put_off_step: Callable[[Any, Overrides], object] = lambda batch, overrides: None  # in a capture
        self._splits_every_step = False
        self._last_backward = -1  # the number of the latest step that had a backward pass on a device
        # For marking by the host's clock without a call: after a step's own work, every call misses the cache.
        self._marks, self._now, self._is_on_host = log.marks, log.now, True
        self._estimators = estimators
        self._explainer = explainer
        # Copies of the explainer's, which a steady step reads here.
        self._next_explained, self._is_explaining = explainer.next_step, False
        self._flops_per_step = flops_per_step
        self._problems = problems
        self._next_split = 0  # the number of the next step that is split into parts
        self._paused_at_node = 0  # the node number at which a phase paused the counter
        # The open step's further batches, each as its samples and tokens.
        self._extra_batches: list[tuple[int | None, int | None]] = []

    def move_here(self) -> None:
        self.loop.thread, self.estimator.offset = get_ident(), thread_offset()

    @never_compiled
    def begin_step(self, batch: Any, overrides: Overrides = NO_OVERRIDES, kind: str = TRAIN) -> bool:
        loop = self.loop
        if loop.in_step and loop.is_free():
            self.abandon_step()  # it was interrupted, or it wraps smaller steps
        if loop.in_step or loop.thread is None or loop.phase == EVAL or loop.in_capture:
            if loop.in_capture:
                with self._problems.guard("reading a batch"):
                    self.put_off_step(batch, overrides)
            return False
        try:
            if get_ident() != loop.thread or kind is not self.estimator.kind:
                self._take_up(kind)
            loop.in_step, loop.has_updated = True, False
            if self.before_first_step is not None:
                self.begin_work()
            loop.steps_begun += 1
            loop.outer_phases.append(loop.phase)
            loop.phase = STEP if loop.steps_begun < self._next_split else self._begin_split()
            if self._is_on_host:
                now = self._now
                self._marks.append((now(), loop.phase, None))
            else:
                if self._last_backward != loop.steps_begun - 1:
                    self.log.follow_stream()
                self.log.mark(loop.phase, None)
            if self._flops_per_step is not None and overrides.flops is None:
                overrides = with_flops_per_step(overrides, self._flops_per_step, batch, self._problems)
            self.estimator.begin(batch, overrides)
            if loop.steps_begun >= self._next_explained or self._is_explaining:
                self._begin_explaining(kind)
        except Exception as error:
            self._problems.failed("reading a batch", error)
        except BaseException:  # Ctrl-C, after which no `with` block would end the step
            self.abandon_step()
            raise
        return True

    def add_call(self, batch: Any, *, is_new_batch: bool) -> None:
        try:
            self.estimator.extend(batch)
            if is_new_batch:
                self._extra_batches.append(self.estimator.amounts_in_further(batch))
        except Exception as error:
            self._problems.failed("reading a batch", error)

    def add_gathered(self, gathered: Any) -> None:
        """The rest of an open training step may depend on the shape of what a rollout in it has brought back."""
        estimator = self.estimator
        is_in_step = self.loop.in_step and (self.loop.phase in IN_STEP or self.loop.phase is WAIT)
        if is_in_step and estimator.kind == TRAIN and not estimator.learner.only_holds_rollouts:
            self.add_call(gathered, is_new_batch=False)

    @never_compiled
    def end_step(self) -> None:
        loop, estimator = self.loop, self.estimator
        if not loop.in_step or loop.thread is None:
            return
        is_counted = estimator.counter is not None
        try:
            is_plain = not (is_counted or self._extra_batches or self._is_explaining)
            step = estimator.end(loop.has_updated) if is_plain else self._end_unusual_step()
        except BaseException as error:
            if self._problems.strict or not isinstance(error, Exception):
                self.abandon_step()
                raise
            step = Step(kind=estimator.kind, updated=loop.has_updated)
            self._problems.failed("counting a step", error)
            self._abandon_count()
        if loop.phase in IN_STEP and loop.outer_phases:
            loop.phase = loop.outer_phases.pop()
        else:
            loop.close_step_phase()
        if self._is_on_host:
            now = self._now
            loop.last_step_at = now()
            self._marks.append((loop.last_step_at, loop.phase, step))
        else:
            loop.last_step_at = self.log.mark(loop.phase, step)
        loop.in_step = False
        if is_counted or loop.steps_begun == 1:
            self.follow_device(loop.phase)
        if len(self._marks) > _FOLD_AFTER_STEP:
            self.log.fold_if_free()

    @never_compiled
    def abandon_step(self, note: Note = Note.ABANDONED) -> None:
        loop = self.loop
        if not loop.in_step or loop.thread is None:
            return
        self._abandon_count()
        loop.close_step_phase()
        self.log.mark(loop.phase, note)
        loop.in_step, self._extra_batches = False, []
        self.log.fold_if_free()

    @never_compiled
    def enter(self, phase: str) -> bool:
        loop = self.loop
        if get_ident() != loop.thread and not (phase == COMPILE and loop.is_training_thread()):
            if loop.in_step or not loop.has_lost_its_thread():
                return False
            self.move_here()
        if phase == DATA_WAIT and loop.phase in (EVAL, CHECKPOINT):
            return False
        loop.outer_phases, loop.phase = [*loop.outer_phases, loop.phase], phase  # `open_phase`, inlined
        self.log.mark(phase, None)
        if self.estimator.counter is not None:
            self.estimator.counter.paused = True
            self._paused_at_node = next_node_number()
        if self._is_explaining:
            self._explainer.phase_changed()
        return True

    @never_compiled
    def leave(self, phase: str, has_raised: bool = False) -> None:
        loop, log = self.loop, self.log
        if loop.thread is None:
            return
        if loop.phase == phase and loop.outer_phases:  # as after every fetch, so it is inlined
            loop.phase = loop.outer_phases.pop()
        else:
            loop.close_phase(phase)
        ends_checkpoint = phase == CHECKPOINT and loop.phase != CHECKPOINT
        is_saved = ends_checkpoint and not has_raised
        log.mark(loop.phase, Note.SAVED if is_saved else None)
        if self.estimator.counter is not None:
            self.estimator.counter.paused = loop.phase not in IN_STEP
            if next_node_number() != self._paused_at_node:
                self.note_work_in(phase)
        if self._is_explaining:
            self._explainer.phase_changed()
        if is_saved:
            self.checkpoints.saved(log.now())
        elif ends_checkpoint:
            self.checkpoints.failed(loop.steps_begun)
        if len(log.marks) > _FOLD_AFTER_PHASE:
            log.fold_if_free()

    def switch(self, phase: str, note: AnyNote | None = None) -> None:
        self.loop.phase = phase
        self.log.mark(phase, note)
        if self._is_explaining and (phase == EVAL or self.loop.in_schedule):
            self._explainer.phase_changed()
        if len(self.log.marks) > _FOLD_AFTER_PHASE:
            self.log.fold_if_free()

    def split_every_step(self) -> None:
        self._splits_every_step, self._next_split = True, 0

    def begin_work(self) -> None:
        """Before a step, or a call that is known to be work."""
        if self.before_first_step is not None:
            self.before_first_step()
            self.before_first_step = None

    def follow_device(self, phase: str) -> None:
        """After a count, which shows the device. `phase` is that of the last mark."""
        peaks = self._estimators.records.peaks
        with self._problems.guard("starting the device's clock"):
            if peaks.device_info is not None:
                self._is_on_host = False  # first, since `log.mark` is right for either clock
                self._is_on_host = not self.log.follow_device(
                    peaks.device_info.device, phase, is_only_one=not peaks.several_devices
                )

    def follow_backward(self) -> None:
        """A backward pass joins all of a step's streams to the one that it is called on, so that one is timed.

        Where a step begins says less: that may be under a prefetcher's stream, or a teacher's.
        """
        self._last_backward = self.loop.steps_begun
        self.log.follow_stream()

    def note_work_in(self, phase: str) -> None:
        """Part of the open step's forward or backward ran in this phase."""
        if phase not in OF_A_PROCESS:
            self._estimators.records.doubt(
                f"phase({phase!r}) holds part of a step's forward or backward, which leaves that work and its "
                "time out of MFU. Keep phases outside the step."
            )

    def _take_up(self, kind: str) -> None:
        """Get ready for a step of this kind, on the calling thread."""
        if kind != self.estimator.kind:
            self.estimator.abandon()
            self.estimator = self._estimators.of_kind(kind)
        self.move_here()

    def _begin_split(self) -> str:
        number, step_seconds = self.loop.steps_begun, self.estimator.learner.checkups.step_seconds
        is_quick = step_seconds < _ALWAYS_SPLIT_SECONDS and number > _SPLIT_STRIDE
        self._next_split = number + (_SPLIT_STRIDE if is_quick and not self._splits_every_step else 1)
        return FORWARD

    def _begin_explaining(self, kind: str) -> None:
        explainer, self._is_explaining = self._explainer, True
        explainer.begin_step(kind, is_counted=self.estimator.counter is not None)
        self._next_explained, self._is_explaining = explainer.next_step, explainer.is_active

    def _end_unusual_step(self) -> Step:
        explainer = self._explainer
        step = explainer.end_step(self._record_unusual_step, updated=self.loop.has_updated)
        self._next_explained, self._is_explaining = explainer.next_step, explainer.is_active
        return step

    def _record_unusual_step(self) -> Step:
        """One that was counted, or that had several batches."""
        if self.estimator.counter is not None:
            self.log.mark(ASIDE, None)  # adding the count up is the meter's own time
        step = self.estimator.end(self.loop.has_updated)
        while self._extra_batches:
            step = self._estimators.records.with_batch(step, *self._extra_batches.pop())
        return step

    def _abandon_count(self) -> None:
        with self._problems.guard("ending a count"):
            self.estimator.abandon()
        with self._problems.guard("ending a sample"):
            self._explainer.abandon_step()
