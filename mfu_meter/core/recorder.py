"""The training thread's side of a meter: it marks phases and steps, and nothing in it may raise or wait.

Calls from other threads are ignored, because a prefetch or a checkpoint there does not hold training up. The
exception is the thread on which autograd runs a device's backward pass, for which the training thread waits.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch

from mfu_meter.base.cleanup import Cleanup, locked
from mfu_meter.base.problems import Problems
from mfu_meter.flops.batches import samples_and_tokens
from mfu_meter.flops.counting import graphs
from mfu_meter.flops.counting.fingerprint import thread_offset
from mfu_meter.flops.estimating.estimator import NOTHING_GIVEN, Estimator, Given
from mfu_meter.flops.estimating.models import Models
from mfu_meter.flops.formulas import custom
from mfu_meter.options import Options
from mfu_meter.timing import device_events
from mfu_meter.timing.checkpoints import CheckpointTimes
from mfu_meter.timing.clocks import DeviceClock, HostClock, Time
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import (
    AFTER_BACKWARD,
    AFTER_UPDATE,
    ASIDE,
    BACKWARD,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    FORWARD,
    IN_STEP,
    OF_A_PROCESS,
    OTHER,
    STEP,
)
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import Step
from mfu_meter.timing.sums import Sums
from mfu_meter.timing.timeline import Timeline
from mfu_meter.torch_glue import events, mode_stack
from mfu_meter.torch_glue.patches import Call
from mfu_meter.torch_glue.private import in_backward, never_compiled, next_node_number

_FOLD_AT_MARKS = 256
# Quick steps are split only now and then. The stride is prime, so that accumulation does not alias with it.
_SPLIT_STRIDE = 31
_ALWAYS_SPLIT_SECONDS = 0.05
# How long the device may show no progress before it is taken to hang, when the job is ending. Schedulers
# commonly leave 30 s between their SIGTERM and their SIGKILL.
ENDING_PATIENCE_SECONDS = 4
_UNKNOWN = (Step(), Step(updated=True))


class Recorder:
    # Python reads the attributes of an object with 30 or more slowly, which adds a tenth to a steady step.

    def __init__(
        self, models: Models, options: Options, problems: Problems, time: Time, started: float
    ) -> None:
        now, self._time = time.monotonic, time
        self.estimator = Estimator(models, options, problems, now)
        self.phase = OTHER
        self.in_step = False
        self.always_split = False
        self.last_step_at: float | None = None
        self.checkpoints = CheckpointTimes()
        self.before_first_step: Callable[[], None] | None = None
        self.thread: int | None = get_ident()  # None once stopped
        self._problems = problems
        self.now = now
        self._flops_per_step = options.flops_per_step
        self._timeline = Timeline(started)
        self._marks = self._timeline.marks
        self._clock = HostClock(now, self._marks)
        self._mark = self._clock.mark
        self._is_on_host = True
        self._clock_device: torch.device | None = None
        self._lock = threading.RLock()
        self._is_folding = False
        self._stopped_at: float | None = None
        self._outer: list[str] = []
        self.steps_begun = self._next_split = self._paused_at_node = 0
        self._updated = self._awaits_backward = False
        self._more: list[tuple[int | None, int | None]] = []
        self._cleanup = Cleanup()

    def start(self) -> None:
        until = self._cleanup
        watches: tuple[tuple[str, Callable[[], None]], ...] = (
            ("watching updates", lambda: events.updates.use(until, self._after_update)),
            (
                "watching backward",
                lambda: events.backward.listen(until, self._in_backward, self._out_of_backward),
            ),
            ("watching compiles", lambda: events.compiles.use(until, self._compiling)),
            ("capturing compiled graphs", lambda: graphs.captured.use(until, self)),
            ("watching registered classes", lambda: custom.classes_watched.use(until, self)),
        )
        for doing, install in watches:
            with self._problems.guard(doing):
                install()

    def stop(self) -> None:
        """For any thread, and as often as need be."""
        self._cleanup.add(mode_stack.sweep)
        self._cleanup.add(self._let_go)
        try:
            if self.thread is not None and (get_ident() == self.thread or self.is_free()):
                self.abandon_step()
                self.thread = None
                self._clock.catch_up(ENDING_PATIENCE_SECONDS)
        finally:
            self._cleanup.run()

    def disown(self) -> None:
        """In a forked child, which must touch neither the device nor a lock that a lost thread holds."""
        self.thread, self._lock, self._is_folding = None, threading.RLock(), False
        if self.estimator.counter:
            self.estimator.counter.paused = True

    def is_free(self) -> bool:
        """Whether another thread may take over: no step is open, or its thread has ended."""
        return not self.in_step or self.has_lost_its_thread

    @property
    def has_lost_its_thread(self) -> bool:
        return self.thread not in (None, get_ident()) and self.thread not in sys._current_frames()

    def move_here(self) -> None:
        """The calling thread is the training thread from now on."""
        self.thread, self.estimator.detours = get_ident(), thread_offset()

    def is_training_thread(self) -> bool:
        """Or the device's thread, while the training thread waits for it."""
        return get_ident() == self.thread or bool(self._awaits_backward and self.thread and in_backward())

    @never_compiled
    def begin_step(self, batch: Any, given: Given = NOTHING_GIVEN) -> bool:
        """Whether a step was opened. If so, `end_step` or `abandon_step` must follow."""
        if self.in_step and (get_ident() == self.thread or self.is_free()):
            self.abandon_step()  # it was interrupted, or it wraps smaller steps
        if self.in_step or self.thread is None or self.phase == EVAL:
            return False
        try:
            if get_ident() != self.thread:
                self.move_here()
            self.in_step, self._updated = True, False
            if self.before_first_step is not None:
                self.before_first_step()
                self.before_first_step = None
            self.steps_begun += 1
            self._outer.append(self.phase)
            self.phase = STEP if self.steps_begun < self._next_split else self._split()
            # The host's clock is inlined here and below: after a step's own work, every call misses the cache.
            if self._is_on_host:
                self._marks.append((self.now(), self.phase, None))
            else:
                self._mark(self.phase, None)
            if self._flops_per_step is not None and given[2] is None:
                given = (given[0], given[1], self._given_flops(batch))
            self.estimator.begin(batch, given)
        except Exception as error:
            self._problems.failed("reading a batch", error)
        except BaseException:  # Ctrl-C, after which no `with` block would end the step
            self.abandon_step()
            raise
        return True

    def add_batch(self, batch: Any) -> None:
        """The open step has fetched one more batch for itself."""
        with self._problems.guard("reading a batch"):
            self.estimator.extend(batch)
            self._more.append(samples_and_tokens(batch))

    @never_compiled
    def end_step(self) -> None:
        if not self.in_step or self.thread is None:
            return
        is_counted = self.estimator.counter is not None
        try:
            step = self._price(is_counted) if is_counted or self._more else self.estimator.end(self._updated)
        except BaseException as error:
            if self._problems.strict or not isinstance(error, Exception):
                self.abandon_step()
                raise
            step = _UNKNOWN[self._updated]
            self._problems.failed("counting a step", error)
            self._end_count()
        if self.phase in IN_STEP and self._outer:
            self.phase = self._outer.pop()
        else:
            self._drop_step_phase()
        if self._is_on_host:
            self.last_step_at = now = self.now()
            self._marks.append((now, self.phase, step))
        else:
            self.last_step_at = self._mark(self.phase, step)
        self.in_step = False
        if is_counted or self.steps_begun == 1:
            with self._problems.guard("starting the device's clock"):
                self._follow_the_device()
        if len(self._marks) > _FOLD_AT_MARKS:
            self._fold_if_free()

    @never_compiled
    def abandon_step(self, note: Note = Note.ABANDONED) -> None:
        if not self.in_step or self.thread is None:
            return
        self._end_count()
        self._drop_step_phase()
        self._mark(self.phase, note)
        self.in_step, self._more = False, []
        self._fold_if_free()

    @never_compiled
    def enter(self, phase: str) -> bool:
        """Whether the phase was opened. If so, `leave` must follow."""
        if get_ident() != self.thread and not (phase == COMPILE and self.is_training_thread()):
            if self.in_step or not self.has_lost_its_thread:
                return False
            self.move_here()
        if phase == DATA_WAIT and self.phase in (EVAL, CHECKPOINT):
            return False
        self._outer.append(self.phase)
        self.phase = phase
        self._mark(phase, None)
        if self.estimator.counter is not None:
            self.estimator.counter.paused = True
            self._paused_at_node = next_node_number()
        return True

    @never_compiled
    def leave(self, phase: str, has_raised: bool = False) -> None:
        if self.thread is None:
            return
        if self.phase == phase and self._outer:
            self.phase = self._outer.pop()
        elif phase in self._outer[1:]:  # closed out of order
            del self._outer[max(index for index, name in enumerate(self._outer) if name == phase)]
        ends_checkpoint = phase == CHECKPOINT and self.phase != CHECKPOINT
        saved = ends_checkpoint and not has_raised
        self._mark(self.phase, Note.SAVED if saved else None)
        if self.estimator.counter is not None:
            self.estimator.counter.paused = self.phase not in IN_STEP
            if next_node_number() != self._paused_at_node:
                self._doubt_if_users(phase)
        if saved:
            self.checkpoints.saved(self.now())
        elif ends_checkpoint:
            self.checkpoints.failed(self.steps_begun)
        if len(self._marks) > 2 * _FOLD_AT_MARKS:
            self._fold_if_free()

    def switch(self, phase: str, note: Note | None = None) -> None:
        """Replace the open phase."""
        self.phase = phase
        self._mark(phase, note)
        if len(self._marks) > 2 * _FOLD_AT_MARKS:
            self._fold_if_free()

    def catch_up(self, patience_seconds: float = 0) -> bool:
        """False if the device has not got to the host's last mark."""
        return get_ident() != self.thread or self._clock.catch_up(patience_seconds)

    def read(self) -> Reading:
        """For any thread."""

        def read() -> Reading:
            ahead = (
                self._clock.ahead()
            )  # first, since a mark that is passed on meanwhile must be in one of them
            self._fold()
            return self._timeline.read(self._stopped_at or self.now(), ahead)

        return locked(self._lock, read)

    def glance(self) -> tuple[Sums, float, float]:
        def glance() -> tuple[Sums, float, float]:
            self._fold()
            return self._timeline.glance(self._stopped_at or self.now())

        return locked(self._lock, glance)

    def _price(self, is_counted: bool) -> Step:
        if is_counted:
            self._mark(ASIDE, None)
        step = self.estimator.end(self._updated)
        while self._more:
            step = _with_more(step, *self._more.pop(), self.estimator.appraiser.batch_replicas)
        return step

    def _end_count(self) -> None:
        with self._problems.guard("ending a count"):
            self.estimator.abandon()

    def _let_go(self) -> None:
        self.thread, self._stopped_at = None, self._stopped_at or self.now()
        self.estimator.abandon()
        self.estimator.padding.release()
        if steps := self._clock.release():
            self._problems.count(
                f"the device was not seen to finish the last {steps:,} of the steps, so they are left out.",
                key="unfinished steps",
            )

    def _fold(self) -> None:
        if self._is_folding:  # a signal handler may take a snapshot in the middle of one
            return
        try:
            self._is_folding = True
            self._timeline.fold()
            self._is_folding = False
        except BaseException:
            self._is_folding = False
            raise

    def _fold_if_free(self) -> None:
        if not self._is_folding:  # otherwise a scrape is at it
            with self._problems.guard("booking time"):
                locked(self._lock, self._fold)

    def _doubt_if_users(self, phase: str) -> None:
        if phase not in OF_A_PROCESS:
            self.estimator.appraiser.doubt(
                f"phase({phase!r}) holds part of a step's forward or backward, which leaves that work and its "
                "time out of MFU. Keep phases outside the step."
            )

    def _split(self) -> str:
        is_quick = self.estimator.step_seconds < _ALWAYS_SPLIT_SECONDS and self.steps_begun > _SPLIT_STRIDE
        self._next_split = self.steps_begun + (_SPLIT_STRIDE if is_quick and not self.always_split else 1)
        return FORWARD

    def _drop_step_phase(self) -> None:
        """Wherever it is: under a phase that is still open, or half pushed when an interrupt came."""
        *self._outer, self.phase = [each for each in (*self._outer, self.phase) if each not in IN_STEP] or [
            OTHER
        ]

    def _given_flops(self, batch: Any) -> float | None:
        if not callable(self._flops_per_step):
            return self._flops_per_step
        try:
            flops = float(self._flops_per_step(batch))
            if not 0 <= flops < math.inf:
                raise ValueError(f"it returned {flops}")
        except Exception as error:
            self._problems.failed("calling flops_per_step, so such steps are counted instead", error)
            return None
        return flops

    def _follow_the_device(self) -> None:
        peaks = self.estimator.appraiser.peaks
        if self._clock_device is None and peaks.device_info and peaks.device_info.device.type != "cpu":
            self._clock_device = peaks.device_info.device
            if source := None if peaks.several_devices else device_events.events_of(self._clock_device):
                self._clock = DeviceClock(self._time, self._marks, source, self._clock_failed)
                self._mark, self._is_on_host = self._clock.mark, False
                self._mark(ASIDE, None)  # the first event, from which the rest are measured
                self._mark(self.phase, None)

    def _clock_failed(self, error: Exception) -> None:
        self._problems.failed("reading the device's clock, so the host's is used from now on", error)

    @never_compiled
    def _in_backward(self, call: Call) -> None:
        if get_ident() != self.thread or in_backward():  # a reentrant checkpoint runs one inside another
            return
        self._awaits_backward = True
        if self.phase != STEP and self.phase in IN_STEP:
            self.switch(BACKWARD)
        elif self.in_step and self.phase not in IN_STEP:
            self._doubt_if_users(self.phase)

    @never_compiled
    def _out_of_backward(self, call: Call, has_raised: bool) -> None:
        if get_ident() == self.thread and not in_backward():
            self._awaits_backward = False
            if self.phase == BACKWARD:
                self.switch(AFTER_BACKWARD)

    def _after_update(self, optimizer: object) -> None:
        if not self.is_training_thread():
            return
        if self.phase in (AFTER_BACKWARD, AFTER_UPDATE):
            self.switch(AFTER_UPDATE)
        elif not self.in_step and not self._updated and self.last_step_at is not None:
            self._mark(self.phase, Note.UPDATED)
        self._updated = True

    def _compiling(self, has_begun: bool) -> None:
        if has_begun:
            self.enter(COMPILE)
        elif self.is_training_thread():
            self.leave(COMPILE)


def _with_more(step: Step, samples: int | None, tokens: int | None, replicas: int) -> Step:
    return replace(
        step,
        samples=step.samples if samples is None else (step.samples or 0) + samples / replicas,
        tokens=step.tokens if tokens is None else (step.tokens or 0) + tokens / replicas,
    )
