"""Books each second of a process to one phase. It is arithmetic on marks, and reads no clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from mfu_meter.timing import phases
from mfu_meter.timing.history import History
from mfu_meter.timing.marks import Mark, Note
from mfu_meter.timing.phases import (
    AFTER_EVAL,
    ASIDE,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    OTHER,
    STALL,
    STARTUP,
    STEP,
)
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS, Baselines
from mfu_meter.timing.step import Step
from mfu_meter.timing.step_parts import StepParts
from mfu_meter.timing.step_totals import StepTotals
from mfu_meter.timing.sums import Sums


class Glance(NamedTuple):
    """What a progress bar or a logger needs, at a fraction of the cost of a `Reading`."""

    recent: Sums
    step_seconds: float
    wall_seconds: float


class Timeline:
    """Any thread may append to `marks`, and one thread at a time may call the methods.

    Every second up to the last folded mark is in `_seconds`, or else in `_inside`. That is the open step's time,
    which is booked once the step ends: only then is it known to be progress, start-up, a stall or evaluation.
    """

    def __init__(self, started: float) -> None:
        self.marks: deque[Mark] = deque()
        self._started = started
        self._at, self._phase = started, OTHER  # of the last folded mark, once `fold` has returned
        self._seconds: dict[str, float] = defaultdict(float, dict.fromkeys(phases.OF_A_PROCESS, 0.0))
        self._in_startup = True  # until the first step has ended
        # Since the last step ended.
        self._between = 0.0  # outside any step, and part of the next one's train time
        self._inside = 0.0
        self._compiling = 0.0
        self._overrun = 0.0  # by which the open step was closed late, which is the next one's `_between`
        self._parts: StepParts | None = None  # None for a step that is not split
        # Of the whole process.
        self._totals = StepTotals()
        self._baselines = Baselines()
        self._history = History(started)
        self._checkpoints = self._recompiles = 0
        self._recompile_seconds = 0.0

    def fold(self) -> None:
        """Book the marks that have arrived. Another thread may be appending more."""
        marks, seconds, since, phase = self.marks, self._seconds, self._at, self._phase
        try:
            for _ in range(len(marks)):
                at, following, note = marks.popleft()
                # Short cuts for the commonest marks. `_book` is right for any.
                if phase is STEP:
                    self._inside += at - since
                elif (phase is OTHER or phase is DATA_WAIT) and not self._in_startup:
                    self._between += at - since
                    seconds[phase] += at - since
                else:
                    self._book(phase, at - since, following)
                since, phase = at, following
                if note is None:
                    continue
                self._at = at  # a signal handler may read in the middle of a fold
                if type(note) is Step:
                    self._end_step(note, at)
                elif isinstance(note, Note):
                    self._take_note(note, at)
        finally:
            self._at, self._phase = since, phase
        self._totals.flush()

    def glance(self, now: float) -> Glance:
        return Glance(self._history.recent(self._totals.sums), self._seconds[STEP], now - self._started)

    def read(self, now: float, ahead: Iterable[tuple[float, str]] = ()) -> Reading:
        """`ahead` is the times and phases of marks that the device has not reached. They count by the host's clock."""
        seconds, pending = dict(self._seconds), self._inside
        since, phase = self._at, self._phase
        for at, following in (*ahead, (now, OTHER)):
            elapsed = max(min(at, now) - since, 0)
            if phase in phases.IN_STEP or phase in (OTHER, DATA_WAIT, ASIDE, AFTER_EVAL):
                pending += elapsed
            else:
                seconds[phase] = seconds.get(phase, 0) + elapsed
            since, phase = since + elapsed, following
        seconds[STARTUP if self._in_startup else OTHER] += pending
        totals = self._totals
        return Reading(
            seconds=seconds,
            pending_seconds=0 if self._in_startup else pending,
            sums=totals.sums.copy(),
            by_kind={kind: sums.copy() for kind, sums in totals.by_kind.items()},
            recent=self._history.recent(totals.sums),
            flops_by_precision=dict(totals.flops_by_precision),
            steps_by_bucket=list(totals.steps_by_bucket),
            bucketed_seconds=totals.bucketed_seconds,
            checkpoints=self._checkpoints,
            recompiles=self._recompiles,
            recompile_seconds=self._recompile_seconds,
            finished_compile_seconds=self._seconds[COMPILE],
            blocks=list(self._history.blocks),
        )

    def _book(self, phase: str, elapsed: float, following: str) -> None:
        if phase in phases.IN_STEP:
            self._inside += elapsed
            self._parts = self._parts or StepParts()
            self._parts.add(phase, elapsed, following)
            return
        if phase in (OTHER, DATA_WAIT) and not self._in_startup:
            self._between += elapsed
        elif phase == AFTER_EVAL and following == EVAL:
            phase = EVAL
        elif phase in (OTHER, DATA_WAIT, ASIDE, AFTER_EVAL):
            phase = STARTUP if self._in_startup else OTHER
        elif phase == COMPILE and following not in (EVAL, AFTER_EVAL, CHECKPOINT):
            self._compiling += elapsed
        self._seconds[phase] += elapsed

    def _end_step(self, step: Step, at: float) -> None:
        inside = self._inside
        if self._in_startup or self._compiling or step.counting_seconds:
            self._end_untimed_step(step)
        else:
            self._totals.add(step, inside, inside + self._between)
            self._seconds[STEP] += inside
            if inside > SHORTEST_STALL_SECONDS:
                self._move_excess(step, STALL)
            self._baselines.add(step, inside)
            if self._parts is not None and self._parts.has_backward:
                self._totals.add_split(step, inside, self._parts.seconds)
        self._inside, self._parts = 0.0, None
        self._between, self._overrun = self._overrun, 0.0
        if self._history.step_ended(at, step.updated):
            self._cut_history(at)

    def _end_untimed_step(self, step: Step) -> None:
        """The first step, or one that was compiled or counted. Its time says nothing of the run's speed."""
        self._totals.add(step, self._inside, None)
        self._seconds[STARTUP if self._in_startup else STEP] += self._inside
        if not self._in_startup:
            self._move_excess(step, COMPILE if self._compiling else STALL)  # autotuning follows a compile
            self._recompiles += bool(self._compiling)
            self._recompile_seconds += self._compiling
        self._in_startup, self._compiling = False, 0.0

    def _move_excess(self, step: Step, phase: str) -> None:
        excess = self._baselines.excess(step, self._inside - step.counting_seconds)
        self._seconds[STEP] -= excess
        self._seconds[phase] += excess

    def _cut_history(self, at: float) -> None:
        self._totals.flush()
        self._history.cut(at, self._totals.sums.copy())

    def _take_note(self, note: Note, at: float) -> None:
        if note is Note.UPDATED:
            self._totals.add_update()
            if self._history.step_ended(at, updated=True):
                self._cut_history(at)
        elif note is Note.SAVED:
            self._checkpoints += 1
        elif note is Note.ENDED_EARLIER:
            self._overrun = self._parts.pop_pending() if self._parts else 0.0
            self._inside -= self._overrun
            self._seconds[OTHER] += self._overrun
        else:
            phase = EVAL if note is Note.WAS_EVAL else STARTUP if self._in_startup else OTHER
            self._seconds[phase] += self._inside
            self._between += self._inside if phase == OTHER else 0
            self._inside, self._parts = 0.0, None
