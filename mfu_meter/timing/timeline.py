"""Books each second of a process to one phase, and each step to the sums. It is arithmetic on marks."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from mfu_meter.timing import phases
from mfu_meter.timing.history import SHORTEST_BLOCK_SECONDS, Block, History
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
    STALL,
    STARTUP,
    STEP,
)
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS, Baseline
from mfu_meter.timing.sums import Step, Sums

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180, 600)


class Note(Enum):
    ABANDONED = auto()  # the open step will not end
    WAS_EVAL = auto()  # ... and has turned out to be evaluation
    ENDED_EARLIER = auto()  # the open step ended with its last backward pass or update
    UPDATED = auto()  # an update between steps
    SAVED = auto()  # a checkpoint is complete


# When, the phase that begins then, and what has just happened.
Mark = tuple[float, str, Step | Note | None]


@dataclass(frozen=True)
class Reading:
    """One process's time and work so far."""

    seconds: dict[str, float] = field(default_factory=dict)  # these add up to the process's wall time
    unsettled_seconds: float = 0  # the part of `other` that may yet turn out to be something else
    sums: Sums = field(default_factory=Sums)
    recent: Sums = field(default_factory=Sums)
    flops_by_precision: dict[str, float] = field(default_factory=dict)
    steps_by_bucket: list[int] = field(default_factory=list)
    bucketed_seconds: float = 0
    checkpoints: int = 0
    recompiles: int = 0  # steps after the first that compiled
    recompile_seconds: float = 0
    settled_compile_seconds: float = 0  # without a compile that is under way
    blocks: list[Block] = field(default_factory=list)


class Timeline:
    def __init__(self, started: float) -> None:
        self.marks: deque[Mark] = deque()
        self._started = self._at = self._next_cut = started
        self._phase = OTHER
        self._seconds: dict[str, float] = defaultdict(float, dict.fromkeys(phases.OF_A_PROCESS, 0.0))
        self._in_startup = True
        # Since the last step ended.
        self._between = self._inside = self._compiling = self._carried = 0.0
        self._forward = self._backward = self._optimizer = self._tail = 0.0
        self._has_parts = self._is_split = False
        # Equal steps are tallied, and multiplied out only when the sums are read.
        self._tallies: dict[Step, list[float]] = {}
        self._sums = Sums()
        self._by_precision: dict[str, float] = defaultdict(int)
        self._buckets = [0] * (len(BUCKET_SECONDS) + 1)
        self._bucketed_seconds = self._recompile_seconds = 0.0
        self._checkpoints = self._recompiles = 0
        self._baselines = (Baseline(), Baseline())  # without an update, and with one
        self._history = History()
        self._has_updates = self._at_update = False

    def fold(self) -> None:
        """Book the marks that have arrived. Another thread may be appending more."""
        marks, seconds, since, phase = self.marks, self._seconds, self._at, self._phase
        try:
            for _ in range(len(marks)):
                at, following, note = marks.popleft()
                # The commonest marks are told by identity. `_book` is right for any.
                if phase is STEP:
                    self._inside += at - since
                elif (phase is OTHER or phase is DATA_WAIT) and not self._in_startup:
                    self._between += at - since
                    seconds[phase] += at - since
                else:
                    self._book(phase, at - since, following)
                since, phase = at, following
                if note is not None:
                    self._at = at
                    if type(note) is Step:
                        self._end_step(note)
                    elif isinstance(note, Note):
                        self._take_note(note)
        finally:
            self._at, self._phase = since, phase
        self._settle()

    def glance(self, now: float) -> tuple[Sums, float, float]:
        """The recent sums, step seconds and wall seconds, at a fraction of the cost of `read`."""
        return self._history.recent(self._sums, self._at_update), self._seconds[STEP], now - self._started

    def read(self, now: float, ahead: Iterable[tuple[float, str]] = ()) -> Reading:
        """`ahead` is the host's marks that the device has not been seen to reach. They count by its clock."""
        seconds, unsettled = dict(self._seconds), self._inside
        since, phase = self._at, self._phase
        for at, following in (*ahead, (now, OTHER)):
            elapsed = max(min(at, now) - since, 0)
            if phase in phases.IN_STEP or phase in (OTHER, DATA_WAIT, ASIDE, AFTER_EVAL):
                unsettled += elapsed
            else:
                seconds[phase] = seconds.get(phase, 0) + elapsed
            since, phase = since + elapsed, following
        seconds[STARTUP if self._in_startup else OTHER] += unsettled
        sums = self._sums.copy()
        return Reading(
            seconds,
            0 if self._in_startup else unsettled,
            sums,
            self._history.recent(sums, self._at_update),
            dict(self._by_precision),
            list(self._buckets),
            self._bucketed_seconds,
            self._checkpoints,
            self._recompiles,
            self._recompile_seconds,
            self._seconds[COMPILE],
            list(self._history.blocks),
        )

    def _book(self, phase: str, elapsed: float, following: str) -> None:
        if phase in phases.IN_STEP:
            self._inside += elapsed
            self._has_parts = True
            if phase == FORWARD:
                self._forward += elapsed
            elif phase == BACKWARD:
                self._backward += elapsed
                self._is_split = True
            elif phase != STEP:
                self._tail += elapsed
            if following == AFTER_UPDATE:
                self._optimizer, self._tail = self._optimizer + self._tail, 0.0
            elif following in (FORWARD, BACKWARD) and phase in (AFTER_BACKWARD, AFTER_UPDATE):
                self._forward, self._tail = self._forward + self._tail, 0.0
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

    def _end_step(self, step: Step) -> None:
        inside = self._inside
        tally = self._tallies.get(step) or self._tallies.setdefault(step, [0, 0, 0.0, 0.0])
        tally[0] += 1
        self._buckets[bisect_left(BUCKET_SECONDS, inside)] += 1
        self._bucketed_seconds += inside
        if self._in_startup or self._compiling or step.counting_seconds:
            self._book_untimed(step)
        else:
            self._seconds[STEP] += inside
            if inside > SHORTEST_STALL_SECONDS:
                self._move_excess(step, STALL)
            tally[1] += 1
            tally[2] += inside + self._between
            tally[3] += inside
            self._baselines[step.updated].latest.append((step.flops, inside))
            if self._is_split:
                self._add_split()
        self._inside = 0.0
        if self._has_parts:
            self._forget_open_step()
        self._between, self._carried = self._carried, 0.0
        if step.updated and self._has_updates and self._at < self._next_cut:
            self._at_update = True
        else:
            self._end_update(step.updated)

    def _book_untimed(self, step: Step) -> None:
        self._seconds[STARTUP if self._in_startup else STEP] += self._inside
        if not self._in_startup:
            self._move_excess(step, COMPILE if self._compiling else STALL)  # autotuning follows a compile
            self._recompiles += bool(self._compiling)
            self._recompile_seconds += self._compiling
        self._in_startup, self._compiling = False, 0.0

    def _move_excess(self, step: Step, phase: str) -> None:
        excess = self._baselines[step.updated].excess(step.flops, self._inside - step.counting_seconds)
        self._seconds[STEP] -= excess
        self._seconds[phase] += excess

    def _add_split(self) -> None:
        sums = self._sums
        sums.split_steps += 1
        sums.split_seconds += self._inside
        sums.forward_seconds += self._forward
        sums.backward_seconds += self._backward
        sums.optimizer_seconds += self._optimizer

    def _end_update(self, updated: bool) -> None:
        if updated and not self._has_updates:
            self._has_updates, self._next_cut = True, self._at
            self._history.forget_window()
        # A loop with no optimizer in sight is cut after any step.
        self._at_update = updated or not self._has_updates
        if self._at_update and self._at >= self._next_cut:
            self._next_cut = self._at + SHORTEST_BLOCK_SECONDS
            self._settle()
            self._history.cut(self._at - self._started, self._sums.copy())

    def _take_note(self, note: Note) -> None:
        if note is Note.UPDATED:
            self._sums.optimizer_steps += 1
            self._end_update(True)
        elif note is Note.SAVED:
            self._checkpoints += 1
        elif note is Note.ENDED_EARLIER:
            self._inside -= self._tail
            self._seconds[OTHER] += self._tail
            self._carried, self._tail = self._tail, 0.0
        else:
            home = EVAL if note is Note.WAS_EVAL else STARTUP if self._in_startup else OTHER
            self._seconds[home] += self._inside
            self._between += self._inside if home == OTHER else 0
            self._forget_open_step()

    def _forget_open_step(self) -> None:
        self._inside = self._forward = self._backward = self._optimizer = self._tail = 0.0
        self._has_parts = self._is_split = False

    def _settle(self) -> None:
        while self._tallies:
            step, (times, timed, train_seconds, step_seconds) = self._tallies.popitem()
            self._sums.add(step, int(times), int(timed), train_seconds, step_seconds)
            for precision, flops in (step.flops_by_precision or {}).items():
                self._by_precision[precision] += times * flops
