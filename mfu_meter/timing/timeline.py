"""Books each second of a process to one phase. It is arithmetic on marks, and reads no clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from mfu_meter.timing import phases
from mfu_meter.timing.booking import Books
from mfu_meter.timing.history import History
from mfu_meter.timing.marks import AnyNote, CallBegan, ChunkEnded, Generated, Hold, Mark, Note, Verdict
from mfu_meter.timing.phases import (
    AFTER_CALL,
    AFTER_EVAL,
    ASIDE,
    CALL,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    OTHER,
    STALL,
    STARTUP,
    STEP,
    WAIT,
)
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.rollouts import RolloutBooks
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS
from mfu_meter.timing.step import DECODE, ROLLOUT_WAIT, Step
from mfu_meter.timing.step_parts import StepParts
from mfu_meter.timing.strides import EndedCalls, Stride
from mfu_meter.timing.sums import Sums

# Until the mark after these, it is not known what their time was.
_UNSETTLED = phases.IN_STEP | {OTHER, DATA_WAIT, ASIDE, AFTER_EVAL, CALL, WAIT, AFTER_CALL}


class Glance(NamedTuple):
    """What a progress bar or a logger needs, at a fraction of the cost of a `Reading`."""

    recent: Sums
    step_seconds: float
    wall_seconds: float


class Timeline:
    """Any thread may append to `marks`, and one thread at a time may call the methods.

    Every second up to the last folded mark is in `_seconds`, or else in `_inside`. That is the open step's time,
    which is booked once the step ends: only then is it known to be progress, start-up, a stall or evaluation.
    The open call and the open wait of a rollout are kept likewise.
    """

    def __init__(self, started: float) -> None:
        self.marks: deque[Mark] = deque()
        self._started = started
        self._at, self._phase = started, OTHER  # of the last folded mark, once `fold` has returned
        self._seconds: dict[str, float] = defaultdict(float, dict.fromkeys(phases.OF_A_PROCESS, 0.0))
        self._in_startup = True  # until the first step or call has ended
        # Since the last step ended.
        self._between = 0.0  # outside any step, and part of the next one's train time
        self._inside = 0.0
        self._compiling = 0.0
        self._overrun = 0.0  # by which the open step was closed late, which is the next one's `_between`
        self._parts: StepParts | None = None  # None for a step that is not split
        # Since the last call ended.
        self._in_call = self._waited = self._after_call = self._call_compiling = 0.0
        self._ended = EndedCalls()
        # Of the whole process.
        self._books = Books(self._seconds)
        self._totals = self._books.totals
        self._rollouts = RolloutBooks(self._books)
        self._stage_seconds: dict[int, float] = defaultdict(float)
        self._kinds_seen: set[str] = set()
        self._history = History(started)
        self._checkpoints = self._recompiles = 0
        self._recompile_seconds = 0.0

    def fold(self) -> None:
        """Book the marks that have arrived. Another thread may be appending more."""
        marks, seconds, since, phase = self.marks, self._seconds, self._at, self._phase
        ended = self._ended
        try:
            for _ in range(len(marks)):
                at, following, note = marks.popleft()
                # Short cuts for the commonest marks. `_book` is right for any.
                if phase is STEP:
                    self._inside += at - since
                elif (phase is OTHER or phase is DATA_WAIT) and not self._in_startup:
                    self._between += at - since
                    seconds[phase] += at - since
                elif phase is CALL:
                    self._in_call += at - since
                elif phase is AFTER_CALL:
                    self._after_call += at - since
                else:
                    self._book(phase, at - since, following)
                since, phase = at, following
                if note is None:
                    continue
                self._at = at  # a signal handler may read in the middle of a fold
                if type(note) is Stride:
                    self._end_call_of(note, at)
                    continue
                if ended.calls:
                    self._book_stride()
                if type(note) is not Step:
                    self._take_note(note, at)
                elif note.is_step:
                    self._end_step(note, at)
                else:
                    self._end_call(note, at, is_last=following != CALL)
        finally:
            self._at, self._phase = since, phase
        if ended.calls:
            self._book_stride()
        self._rollouts.flush()

    def glance(self, now: float) -> Glance:
        return Glance(self._history.recent(self._totals.sums), self._seconds[STEP], now - self._started)

    def stage_seconds(self, stages: Iterable[int]) -> tuple[float, ...]:
        """That these stages of a pipeline have computed for, in the timed steps."""
        return tuple(self._stage_seconds.get(stage, 0) for stage in stages)

    def read(self, now: float, ahead: Iterable[tuple[float, str]] = ()) -> Reading:
        """`ahead` is the times and phases of marks that the device has not reached. They count by the host's clock."""
        seconds, held = dict(self._seconds), self._rollouts.held_seconds
        pending = self._inside + self._in_call + self._waited + self._after_call + self._ended.seconds
        seconds[EVAL] += held
        since, phase = self._at, self._phase
        for at, following in (*ahead, (now, OTHER)):
            elapsed = max(min(at, now) - since, 0)
            if phase in _UNSETTLED:
                pending += elapsed
            else:
                seconds[phase] = seconds.get(phase, 0) + elapsed
            since, phase = since + elapsed, following
        seconds[STARTUP if self._in_startup else OTHER] += pending
        totals = self._totals
        by_kind = {kind: sums.copy() for kind, sums in totals.by_kind.items()}
        if self._phase == WAIT and not self._rollouts.is_holding:
            by_kind.setdefault(ROLLOUT_WAIT, Sums())  # so that alerts know of a first wait while it lasts
        return Reading(
            seconds=seconds,
            pending_seconds=0 if self._in_startup else pending,
            held_seconds=held,
            sums=totals.sums.copy(),
            by_kind=by_kind,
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
        if phase == CALL:
            self._in_call += elapsed
        elif phase == WAIT:
            self._waited += elapsed
        elif phase == AFTER_CALL:
            self._after_call += elapsed
        else:
            self._book_between(phase, elapsed, following)

    def _book_between(self, phase: str, elapsed: float, following: str) -> None:
        if phase in (OTHER, DATA_WAIT) and not self._in_startup:
            self._between += elapsed
        elif phase == AFTER_EVAL and following == EVAL:
            phase = EVAL
        elif phase in (OTHER, DATA_WAIT, ASIDE, AFTER_EVAL):
            phase = STARTUP if self._in_startup else OTHER
        elif phase == COMPILE and following == CALL:
            self._call_compiling += elapsed
        elif phase == COMPILE and following not in (EVAL, AFTER_EVAL, CHECKPOINT, WAIT):
            self._compiling += elapsed
        self._seconds[phase] += elapsed

    def _end_step(self, step: Step, at: float) -> None:
        if self._after_call:
            self._end_gap()
        inside, totals = self._inside, self._totals
        totals.add_duration(inside)
        if self._in_startup or self._compiling or step.counting_seconds:
            self._end_untimed_step(step)
        else:
            self._books.add_timed(step, inside, self._between)
            if self._parts is not None and self._parts.has_backward:
                totals.add_split(step, inside, self._parts.seconds)
                for stage, seconds in self._parts.stage_seconds.items():
                    self._stage_seconds[stage] += seconds
        self._inside, self._parts = 0.0, None
        self._between, self._overrun = self._overrun, 0.0
        if self._history.step_ended(at, step.updated):
            self._cut_history(at)

    def _end_untimed_step(self, step: Step) -> None:
        """The first step, or one that was compiled or counted. Its time says nothing of the run's speed."""
        if self._in_startup:
            self._books.add_first(step, self._inside, STARTUP)
        else:
            # Autotuning follows a compile.
            self._books.add_untimed(step, self._inside, self._between, COMPILE if self._compiling else STALL)
        self._note_compile(step, self._compiling)
        self._rollouts.follow(step)
        self._in_startup, self._compiling = False, 0.0

    def _end_call(self, call: Step, at: float, *, is_last: bool) -> None:
        seconds, compiling = self._in_call, self._call_compiling
        self._in_call = self._call_compiling = 0.0
        if call.kind == DECODE:  # the sampling between two passes of a hand-written loop
            seconds, self._waited, self._after_call = seconds + self._waited + self._after_call, 0.0, 0.0
        if call.counting_seconds or compiling or self._in_startup:
            self._rollouts.follow(call)
        if self._waited:
            self._end_wait(ends_rollout=False)
        if self._after_call:
            self._end_gap()
        self._book_call(call, seconds, compiling, at, is_last=is_last)

    def _end_call_of(self, stride: Stride, at: float) -> None:
        """Its calls are booked together, but for one that may have been a stall or that was compiled."""
        ended, seconds = self._ended, self._in_call + self._waited + self._after_call
        compiling, is_new = self._call_compiling, stride is not ended.stride
        if ended.calls and (is_new or compiling or ended.seconds + seconds > SHORTEST_STALL_SECONDS):
            self._book_stride()
        if is_new:
            ended.stride, ended.booked = stride, 0
        self._in_call = self._waited = self._after_call = self._call_compiling = 0.0
        ended.calls, ended.seconds, ended.at = ended.calls + 1, ended.seconds + seconds, at
        if stride.are_steps:
            self._totals.add_duration(seconds)
        if compiling:
            self._book_stride(compiling)

    def _book_stride(self, compiling: float = 0) -> None:
        ended = self._ended
        stride, calls, seconds = ended.stride, ended.calls, ended.seconds
        assert stride is not None
        first, record = stride.first, stride.record(ended.booked, calls)
        ended.booked, ended.calls, ended.seconds = ended.booked + calls, 0, 0.0
        if stride.are_steps:
            timed = 0 if compiling or self._in_startup else calls
            self._totals.outermost_calls.add_steps(calls, timed, first.samples, first.tokens)
        self._book_call(record, seconds, compiling, ended.at, is_last=True)

    def _book_call(self, call: Step, seconds: float, compiling: float, at: float, *, is_last: bool) -> None:
        rollouts = self._rollouts
        untimed = COMPILE if compiling else STALL if call.counting_seconds else None
        if rollouts.is_holding:
            rollouts.add_call(call, seconds, 0, untimed, is_last=is_last)
            return
        if self._in_startup:
            rollouts.add_first_call(call, seconds, STARTUP, is_last=is_last)
        else:
            rollouts.add_call(call, seconds, self._between, untimed, is_last=is_last)
        if untimed:
            self._note_compile(call, compiling)
        self._in_startup, self._between = False, 0.0
        if is_last and self._history.call_ended(at):
            self._cut_history(at)

    def _end_wait(self, *, ends_rollout: bool) -> None:
        waited, self._waited = self._waited, 0.0
        if self._rollouts.is_holding:
            self._rollouts.add_wait(waited, 0, ends_rollout=ends_rollout)
        elif self._in_startup:
            self._seconds[STARTUP] += waited
        else:
            self._rollouts.add_wait(waited, self._between, ends_rollout=ends_rollout)
            self._between = 0.0

    def _end_gap(self) -> None:
        """What followed the last call was not its sampling."""
        self._book_between(OTHER, self._after_call, OTHER)
        self._after_call = 0.0

    def _note_compile(self, step: Step, seconds: float) -> None:
        """Each kind of work may compile once."""
        if seconds and step.kind in self._kinds_seen:
            self._recompiles += 1
            self._recompile_seconds += seconds
        self._kinds_seen.add(step.kind)

    def _cut_history(self, at: float) -> None:
        self._totals.flush()
        self._history.cut(at, self._totals.sums.copy())

    def _take_note(self, note: AnyNote, at: float) -> None:
        if not isinstance(note, Note):
            self._take_record(note)
        elif note is Note.ROLLOUT_ENDED:
            self._end_wait(ends_rollout=True)
            if not self._rollouts.is_holding:
                self._history.rollout_ended()
            self._rollouts.end_rollout()
        elif note is Note.WAS_ROLLOUT:
            self._waited += self._inside
            self._inside, self._parts = 0.0, None
        elif note is Note.WAIT_ABANDONED:
            self._book_between(ASIDE, self._waited, OTHER)
            self._waited = 0.0
        elif note is Note.CALL_ABANDONED:
            self._book_between(OTHER, self._in_call, OTHER)
            self._in_call = 0.0
            self._rollouts.abandon_call()
        elif note is Note.UPDATED:
            self._totals.add_update()
            if self._history.step_ended(at, updated=True):
                self._cut_history(at)
        elif note is Note.UPDATE_DROPPED:
            self._totals.drop_update()
        elif note is Note.SAVED:
            self._checkpoints += 1
        elif note is Note.CAPTURED:
            self._kinds_seen.clear()  # so it is no recompile
        elif note is Note.ENDED_EARLIER:
            self._overrun = self._parts.pop_pending() if self._parts else 0.0
            self._inside -= self._overrun
            self._seconds[OTHER] += self._overrun
        else:
            phase = EVAL if note is Note.WAS_EVAL else STARTUP if self._in_startup else OTHER
            self._seconds[phase] += self._inside
            self._between += self._inside if phase == OTHER else 0
            self._inside, self._parts = 0.0, None

    def _take_record(self, note: AnyNote) -> None:
        if isinstance(note, ChunkEnded):
            if self._parts is not None:
                self._parts.end_chunk(note.stage)
        elif isinstance(note, CallBegan):
            self._rollouts.begin_call(note)
        elif isinstance(note, Hold):
            self._rollouts.hold(note.account)
        elif isinstance(note, Verdict):
            self._rollouts.settle(note)
        elif isinstance(note, Generated):
            self._rollouts.add_generated(note)
