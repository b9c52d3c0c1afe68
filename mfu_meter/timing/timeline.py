"""Books each second of a process to one phase. It is arithmetic on marks, and reads no clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mfu_meter.base.work import Traffic
from mfu_meter.timing import phases
from mfu_meter.timing.booking import Booking
from mfu_meter.timing.calls import CallBooking
from mfu_meter.timing.history import History
from mfu_meter.timing.marks import (
    AnyNote,
    CallBegan,
    ChunkEnded,
    Correction,
    Generated,
    Hold,
    Mark,
    Note,
    Verdict,
)
from mfu_meter.timing.phases import (
    AFTER_CALL,
    AFTER_EVAL,
    ASIDE,
    CALL,
    CHECKPOINT,
    COMPILE,
    DATA_WAIT,
    EVAL,
    FORWARD_PART,
    OTHER,
    STALL,
    STARTUP,
    STEP,
    WAIT,
)
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.step import DECODE, ROLLOUT_WAIT, TRAIN, Step
from mfu_meter.timing.step_parts import StepParts
from mfu_meter.timing.sums import Sums

# Until the mark after these, it is not known what their time was.
_UNSETTLED = phases.IN_STEP | {OTHER, DATA_WAIT, ASIDE, AFTER_EVAL, CALL, WAIT, AFTER_CALL}


class Glance(NamedTuple):
    """What a progress bar or a logger needs, at a fraction of the cost of a `Reading`."""

    recent: Sums
    step_seconds: float
    wall_seconds: float


class Lead(NamedTuple):
    """The totals of work that ran before steps and belongs to them, such as a teacher's."""

    flops: float = 0
    traffic: Traffic = Traffic()
    timed_seconds: float = 0


class _Lead(NamedTuple):
    record: Step
    times: int
    seconds: float
    is_timed: bool


class Timeline:
    """Any thread may append to `marks`, and one thread at a time may call the methods.

    Every second up to the last folded mark is in `_seconds`, or else in `_inside`. That is the open step's time,
    which is booked once the step ends: only then is it known to be progress, start-up, a stall or evaluation.
    The open call and the open wait of a rollout are kept likewise.
    """

    def __init__(self, started: float) -> None:
        self.marks: deque[Mark] = deque()
        self.leading_work: dict[str, Lead] = {}  # by model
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
        self._leads: list[_Lead] = []
        self._in_gap, self._gaps_hold_work = 0.0, False  # once they do, the time between steps may be work's
        # Since the last call ended.
        self._in_call = self._waited = self._after_call = self._call_compiling = 0.0
        # Of the whole process.
        self._booking = Booking(self._seconds)
        self._totals = self._booking.totals
        self._calls = CallBooking(self._booking)
        self._stage_seconds: dict[int, float] = defaultdict(float)
        self._kinds_seen: set[str] = set()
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
                elif (phase is OTHER or phase is DATA_WAIT) and not (
                    self._in_startup or self._gaps_hold_work
                ):
                    self._between += at - since
                    seconds[phase] += at - since
                elif phase is CALL:
                    self._in_call += at - since
                else:
                    self._book(phase, at - since, following)
                since, phase = at, following
                if note is None:
                    continue
                self._at = at  # a signal handler may read in the middle of a fold
                if type(note) is not Step:
                    self._take_note(note, at)
                elif note.is_step:
                    self._end_step(note, at)
                elif note.calls:
                    self._end_call(note, at, is_last=following != CALL)
                else:
                    self._end_gap(note)
        finally:
            self._at, self._phase = since, phase
        self._totals.flush()

    def glance(self, now: float) -> Glance:
        return Glance(self._history.recent(self._totals.sums), self._seconds[STEP], now - self._started)

    def stage_seconds(self, stages: Iterable[int]) -> tuple[float, ...]:
        """That these stages of a pipeline have computed for, in the timed steps."""
        return tuple(self._stage_seconds.get(stage, 0) for stage in stages)

    def read(self, now: float, ahead: Iterable[tuple[float, str]] = ()) -> Reading:
        """`ahead` is the times and phases of marks that the device has not reached. They count by the host's clock."""
        seconds, held = dict(self._seconds), self._calls.held_seconds
        pending = self._inside + self._in_call + self._waited + self._after_call + self._in_gap
        pending += sum(each.seconds for each in self._leads)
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
        if self._phase == WAIT and not self._calls.holding:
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
        elif phase == CALL:
            self._in_call += elapsed
        elif phase == WAIT:
            self._waited += elapsed
        elif phase == AFTER_CALL:
            self._after_call += elapsed
        elif phase == OTHER and self._gaps_hold_work:
            self._in_gap += elapsed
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
        if self._after_call or self._in_gap:
            self._end_idle_time()
        inside, totals, parts = self._inside, self._totals, self._parts
        untimed = None
        if self._in_startup or self._compiling or step.added_seconds or self._leads:
            untimed = self._why_untimed(step, self._compiling, all(each.is_timed for each in self._leads))
            self._compiling = 0.0
        if self._leads:
            leading_seconds = self._book_leads(is_timed=untimed is None)
            inside += leading_seconds
            if parts is not None:
                parts.seconds[FORWARD_PART] += leading_seconds
        totals.add_duration(inside)
        self._booking.add(step, inside, self._between, untimed)
        if parts is not None and parts.has_backward and untimed is None:
            totals.add_split(step, inside, parts.seconds)
            for stage, seconds in parts.stage_seconds.items():
                self._stage_seconds[stage] += seconds
        self._inside, self._parts, self._in_startup = 0.0, None, False
        self._between, self._overrun = self._overrun, 0.0
        if self._history.step_ended(at, step.updated):
            self._cut_history(at)

    def _why_untimed(self, step: Step, compiling: float, are_leads_timed: bool = True) -> str | None:
        """The phase for its excess time, if that time says nothing of the run's speed."""
        if compiling and step.kind in self._kinds_seen:  # each kind of work may compile once
            self._recompiles += 1
            self._recompile_seconds += compiling
        if not self._calls.holding:
            self._kinds_seen.add(step.kind)
        self._calls.follow(step)
        if self._in_startup and not self._calls.holding:
            return STARTUP
        # Autotuning follows a compile.
        return COMPILE if compiling else STALL if step.added_seconds or not are_leads_timed else None

    def _book_leads(self, *, is_timed: bool) -> float:
        """Their work goes to the steps' totals. Returns their seconds, for the caller to book."""
        leads, self._leads = self._leads, []
        for record, times, seconds, _ in leads:
            self._totals.add(_as_lead(record), 0, 0 if is_timed else None, 0, times)
            before = self.leading_work.get(record.model) or Lead()
            self.leading_work[record.model] = Lead(
                before.flops + times * (record.flops or 0),
                before.traffic.plus(record.traffic or Traffic(), times),
                before.timed_seconds + seconds * is_timed,
            )
        return sum(each.seconds for each in leads)

    def _end_call(self, call: Step, at: float, *, is_last: bool) -> None:
        seconds, compiling, calls = self._in_call, self._call_compiling, self._calls
        self._in_call = self._call_compiling = 0.0
        if call.kind == DECODE:  # the sampling between two passes of a hand-written loop
            seconds, self._waited, self._after_call = seconds + self._waited + self._after_call, 0.0, 0.0
        is_unusual = call.added_seconds or compiling or self._in_startup or call.kind not in self._kinds_seen
        untimed = self._why_untimed(call, compiling) if is_unusual else None
        if self._waited:
            self._end_wait(ends_rollout=False)
        if self._after_call:
            self._end_idle_time()
        calls.add_call(call, seconds, 0 if calls.holding else self._between, untimed, is_last=is_last)
        if not calls.holding:
            self._in_startup, self._between = False, 0.0
            if is_last and self._history.call_ended(at):
                self._cut_history(at)

    def _end_gap(self, gap: Step) -> None:
        """One that held work."""
        if gap.kind == TRAIN:
            self._leads.append(_Lead(gap, 1, self._in_gap, not gap.added_seconds))
            self._in_gap, self._gaps_hold_work = 0.0, True
        else:
            seconds, self._after_call = self._after_call, 0.0
            self._calls.add_gap(gap, seconds)

    def _end_wait(self, *, ends_rollout: bool) -> None:
        waited, self._waited = self._waited, 0.0
        if self._calls.holding:
            self._calls.add_wait(waited, 0, ends_rollout=ends_rollout)
        elif self._in_startup:
            self._seconds[STARTUP] += waited
        else:
            self._calls.add_wait(waited, self._between, ends_rollout=ends_rollout)
            self._between = 0.0

    def _end_idle_time(self) -> None:
        """What followed the last call was not its sampling, and the gap before this step held no work."""
        self._book_between(OTHER, self._after_call + self._in_gap, OTHER)
        self._after_call = self._in_gap = 0.0

    def _settle(self, verdict: Verdict) -> None:
        if (held := self._calls.settle(verdict)) is None:
            return
        waiting, self._leads = (
            self._leads,
            [
                _Lead(call, times, seconds, is_timed)
                for (call, is_timed), (times, seconds) in held.calls.items()
            ],
        )
        self._book_between(OTHER, held.wait_seconds, OTHER)
        if verdict.goes_on:
            self._leads += waiting
        else:  # their step has been booked already
            self._add_late_leads()
            self._leads = waiting

    def _add_late_leads(self) -> None:
        seconds = self._book_leads(is_timed=False)
        self._seconds[STEP] += seconds
        self._totals.by_kind[TRAIN].booked_seconds += seconds

    def _cut_history(self, at: float) -> None:
        self._totals.flush()
        self._history.cut(at, self._totals.sums.copy())

    def _take_note(self, note: AnyNote, at: float) -> None:
        if not isinstance(note, Note):
            self._take_record(note)
        elif note is Note.ROLLOUT_ENDED:
            self._end_wait(ends_rollout=True)
            if not self._calls.holding:
                self._history.rollout_ended()
            self._calls.holding = None
        elif note is Note.WAIT_ABANDONED:
            self._book_between(ASIDE, self._waited, OTHER)
            self._waited = 0.0
        elif note is Note.CALL_ABANDONED:
            self._book_between(OTHER, self._in_call, OTHER)
            self._in_call = 0.0
            self._calls.abandon_call()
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
        else:  # the step will not end, and what led up to it goes with it
            inside = self._inside + sum(each.seconds for each in self._leads)
            self._book_between(EVAL if note is Note.WAS_EVAL else OTHER, inside, OTHER)
            self._inside, self._parts, self._leads = 0.0, None, []

    def _take_record(self, note: AnyNote) -> None:
        if isinstance(note, ChunkEnded):
            if self._parts is not None:
                self._parts.end_chunk(note.stage)
        elif isinstance(note, CallBegan):
            self._calls.begin_call(note)
        elif isinstance(note, Hold):
            self._calls.hold(note.number)
        elif isinstance(note, Verdict):
            self._settle(note)
        elif isinstance(note, Generated):
            self._calls.add_generated(note)
        elif isinstance(note, Correction):
            self._totals.add(note.record, 0, 0 if note.is_timed else None, 0)


@lru_cache(256)
def _as_lead(call: Step) -> Step:
    return replace(call, kind=TRAIN, calls=0, tokens=None, assumed_tokens=0)
