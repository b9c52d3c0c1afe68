"""Books each second of a process to one phase. It is arithmetic on marks, and reads no clock."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mfu_meter.base.work import Traffic
from mfu_meter.timing import marks, phases
from mfu_meter.timing.booking import WAITING, Booking, Span
from mfu_meter.timing.cycles import Cycles
from mfu_meter.timing.history import History
from mfu_meter.timing.hung_time import HungTime, hung_seconds, take_hung_seconds
from mfu_meter.timing.marks import Note, Purpose
from mfu_meter.timing.phases import AFTER_CALL, ASIDE, CALL, COMPILE, EVAL, OTHER, STALL, STARTUP, STEP, WAIT
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS, excess_over
from mfu_meter.timing.step import DECODE, FORWARD_ONLY, PREFILL, ROLLOUT_WAIT, TRAIN, Step
from mfu_meter.timing.step_parts import StepParts
from mfu_meter.timing.sums import Sums, ratio

_OF_SPANS = frozenset({STEP, CALL, WAIT, AFTER_CALL})
# Until the mark after these, it is not known what their time was.
_UNSETTLED = _OF_SPANS | phases.IN_STEP | {OTHER, phases.DATA_WAIT, ASIDE, phases.AFTER_EVAL}
_OVERDUE_STEPS = 3


class Lead(NamedTuple):
    """The totals of work that ran before steps and belongs to them, such as a teacher's."""

    flops: float = 0
    traffic: Traffic = Traffic()
    timed_seconds: float = 0


class Closing(NamedTuple):
    """How the run ended, which tells what the time after its last step was."""

    has_failed: bool = False  # so a step that overran and was abandoned had stalled
    is_done: bool = False  # so what looked like a hang was its shutdown


class Timeline:
    """Any thread may append to `marks`, and one thread at a time may call the methods.

    Every second up to the last folded mark is booked, or else is part of a span that is open, held or leads up to a
    step. Only as a span ends is it known to be progress, start-up, a stall or evaluation.
    """

    def __init__(self, started: float) -> None:
        self.marks: deque[marks.Mark] = deque()
        self.hangs: deque[HungTime] = deque()  # which any thread may append to
        self.cycles = Cycles()
        self.leading_work: dict[str, Lead] = {}  # by model; it is replaced, so any thread may read it
        self.stage_seconds: dict[int, float] = defaultdict(float)  # of a pipeline, in the timed steps
        self._started = started
        self._at, self._phase = started, OTHER  # of the last folded mark, once `fold` has returned
        self._booking = Booking()
        self._history = History(started, self._booking.seconds)
        self._seconds, self._totals = self._booking.seconds, self._booking.totals
        self._in_startup = True  # until the first step or call has ended
        self._gaps_hold_work = False  # once they do, the time between steps may be a step's
        self._kinds_seen: set[str] = set()
        self._checkpoints = self._recompiles = 0
        self._recompile_seconds = 0.0
        self._has_saved = False  # since the last step; one checkpoint may be several files
        self._other_before = 0.0  # the seconds of `other` as the last step or call ended
        # Of the spans that are open. Under OTHER is a gap that may hold work.
        self._open: dict[str, float] = defaultdict(float)
        self._compiling: dict[str, float] = defaultdict(float)  # for the next STEP, and for the next CALL
        self._between = 0.0  # outside any span, and part of the next one's train time
        self._fetched = 0.0  # the seconds of `data_wait` as the last step ended
        self._hung = 0.0  # in the open step or call
        self._hung_after = 0.0  # in `other`, since the last step
        self._cut_short = 0.0  # what the last step, if it was abandoned, took beyond all reason
        self._overrun = 0.0  # by which the open step was closed late, which is the next one's `_between`
        self._parts: StepParts | None = None  # None for a step that is not split
        self._slow_update: marks.SlowUpdate | None = None
        self._leads: list[Span] = []
        self._outermost: tuple[marks.CallBegan, float] | None = None  # with its seconds so far
        self._last_pass: tuple[Span, float] | None = (
            None  # with its progress, if it may prove to be a prefill
        )
        # By number: the spans that wait for a verdict.
        self._held: dict[int, list[Span]] = defaultdict(list)
        self._holding: list[Span] | None = None  # those of the open rollout

    def fold(self) -> None:
        """Book the marks that have arrived. Another thread may be appending more."""
        since, phase = self._at, self._phase
        try:
            for _ in range(len(self.marks)):
                at, following, note = self.marks.popleft()
                if self.hangs:
                    since += self._book_hang(phase, take_hung_seconds(self.hangs, since, at))
                if type(note) is marks.Saved:
                    saved = min(note.seconds, max(at - since, 0))
                    self._seconds[phases.CHECKPOINT] += saved
                    since += saved
                if phase in _OF_SPANS or (self._gaps_hold_work and phase == OTHER):
                    self._open[phase] += at - since
                else:
                    self._book(phase, at - since, following)
                since, phase = at, following
                if note is not None:
                    self._at, self._phase = at, phase  # a signal handler may read in the middle of a fold
                    self._take_note(note)
        finally:
            self._at, self._phase = since, phase
        self._totals.flush()

    def glance(self, now: float) -> tuple[Sums, float, float]:
        """The recent sums, the seconds of progress and the wall time, at a fraction of the cost of `read`."""
        return self._history.recent(self._totals.sums), self._seconds[STEP], now - self._started

    def read(
        self, now: float, ahead: Iterable[tuple[float, str]] = (), ending: Closing | None = None
    ) -> Reading:
        """`ahead` is the times and phases of marks that the device has not reached. They count by the host's clock."""
        seconds, totals = dict(self._seconds), self._totals
        pending = sum(self._open.values()) + _seconds_of(self._leads)
        seconds[EVAL] += (held := sum(map(_seconds_of, self._held.values())))
        since, phase, unsettled = self._at, self._phase, {STALL: self._hung, phases.DATA_WAIT: 0.0}
        pending -= self._hung
        for at, following in (*ahead, (now, OTHER)):
            until = max(min(at, now), since)
            unsettled[STALL] += (hung := hung_seconds(self.hangs, since, until))
            elapsed, last_phase = until - since - hung, phase
            if phase == phases.DATA_WAIT and elapsed > SHORTEST_STALL_SECONDS and not self._in_startup:
                unsettled[phase] += elapsed
            elif phase in _UNSETTLED:
                pending += elapsed
            else:
                seconds[phase] = seconds.get(phase, 0) + elapsed
            since, phase = until, following
        seconds[STARTUP if self._in_startup else OTHER] += pending
        for phase, taken in unsettled.items():
            seconds[phase] += taken
        usual = self._usual_seconds()
        waited = unsettled[STALL] if last_phase == WAIT else sum(unsettled.values()) + pending
        overdue = 0 if ending or self._in_startup else max(waited - _OVERDUE_STEPS * (usual or waited), 0)
        if ending and not self._in_startup:
            self._book_ending(seconds, ending, unsettled[STALL] * (last_phase == OTHER))
            pending, unsettled = 0, {}
        by_kind = {kind: sums.copy() for kind, sums in totals.by_kind.items()}
        if self._phase == WAIT and self._holding is None:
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
            seconds_since_blocks=self._history.since_last_block(seconds),
            open_seconds={phase: taken for phase, taken in unsettled.items() if taken},
            overdue_seconds=overdue,
        )

    def _book_ending(self, seconds: dict[str, float], ending: Closing, still_hung: float) -> None:
        overrun, idle = self._cut_short * ending.has_failed, (self._hung_after + still_hung) * ending.is_done
        seconds[phases.SHUTDOWN] += seconds[OTHER] - self._other_before + idle
        seconds[OTHER] = self._other_before - overrun
        seconds[STALL] += overrun - idle

    def _usual_seconds(self) -> float | None:
        """Of a step, or of an outermost call."""
        return ratio(self._totals.bucketed_seconds, sum(self._totals.steps_by_bucket))

    def _book_hang(self, phase: str, seconds: float) -> float:
        """Returns the seconds that it has booked. In a span they stay, and are a stall as that ends."""
        if phase in _OF_SPANS or phase in phases.IN_STEP or (self._gaps_hold_work and phase == OTHER):
            self._hung += seconds
            return 0
        self._seconds[STALL] += seconds
        self._hung_after += seconds * (phase == OTHER)
        self._between += seconds * (phase in (OTHER, phases.DATA_WAIT) and not self._in_startup)
        return seconds

    def _abandon(self, phase: str, seconds: float) -> None:
        hung, self._hung = min(self._hung, seconds), 0
        self._seconds[STALL] += hung
        self._book(phase, seconds - hung)

    def _book(self, phase: str, elapsed: float, following: str = OTHER) -> None:
        if phase in (OTHER, phases.DATA_WAIT) and not self._in_startup:
            self._between += elapsed
        elif phase in phases.IN_STEP:
            self._open[STEP] += elapsed
            self._parts = self._parts or StepParts()
            self._parts.add(phase, elapsed, following)
            return
        elif phase == phases.AFTER_EVAL and following == EVAL:
            phase = EVAL
        elif phase in _UNSETTLED:
            phase = STARTUP if self._in_startup else OTHER
        elif phase == COMPILE and following not in (EVAL, phases.AFTER_EVAL, phases.CHECKPOINT, WAIT):
            self._compiling[CALL if following == CALL else STEP] += elapsed
        self._seconds[phase] += elapsed

    def _close(self, *open_phases: str) -> float:
        return sum(self._open.pop(phase, 0) for phase in open_phases)

    def _take_note(self, note: marks.AnyNote) -> None:
        match note:
            case Step(is_step=True):
                self._end_step(note)
            case Step(calls=0, kind=kind) if kind == TRAIN:  # the gap before a step
                self._leads.append(Span(note, self._close(OTHER), 0, STALL if note.added_seconds else None))
                self._gaps_hold_work = True
            case Step(calls=0):  # the gap after a call; in a rollout its time is the wait's
                self._add_to_rollout(Span(note, self._close(AFTER_CALL)))
            case Step():
                self._end_call(note)
            case marks.CallBegan():
                self._begin_call(note)
            case marks.ChunkEnded(stage) if self._parts:
                self._parts.end_chunk(stage)
            case marks.Hold(number):
                self._holding, self._last_pass = self._held[number], None
            case marks.Verdict():
                self._settle(note)
            case marks.Generated(kind, tokens, idle_slots):
                self._totals.by_kind[kind].add_generated(tokens, idle_slots)
            case marks.Correction(record, is_timed):
                self._booking.add(Span(record, 0, 0, None if is_timed else STALL))
            case Note.ROLLOUT_ENDED:
                self._end_wait(ends_rollout=True)
                if self._holding is None:
                    self._history.rollout_ended()
                self._holding = None
            case Note.WAIT_ABANDONED:
                self._abandon(ASIDE, self._close(WAIT))
            case Note.CALL_ABANDONED:
                self._abandon(OTHER, self._close(CALL))
                self._outermost = self._last_pass = None
            case Note.UPDATED:
                self._totals.add_updates(1)
                self._history.step_ended(self._at, self._totals, updated=True)
            case Note.UPDATE_DROPPED:
                self._totals.add_updates(-1)
            case Note.SAVED | marks.Saved(is_whole=True):
                self._checkpoints += not self._has_saved
                self._has_saved = True
            case marks.SlowUpdate():
                self._slow_update = note
            case Note.CAPTURED:
                self._kinds_seen.clear()  # so it is no recompile
            case Note.ENDED_EARLIER:
                self._overrun = self._parts.pop_pending() if self._parts else 0.0
                self._open[STEP] -= self._overrun
                self._seconds[OTHER] += self._overrun
            case Note.ABANDONED | Note.WAS_EVAL:  # what led up to the step goes with it
                taken = self._close(STEP) + _seconds_of(self._leads)
                is_other = note is Note.ABANDONED and not self._in_startup
                self._cut_short = is_other * excess_over(taken - self._hung, self._usual_seconds())
                self._abandon(EVAL if note is Note.WAS_EVAL else OTHER, taken)
                self._parts, self._leads, self._other_before = None, [], self._seconds[OTHER]

    def _why_untimed(self, record: Step, phase: str) -> str | None:
        """As in a `Span`, for a STEP or a CALL that has ended."""
        compiling = self._compiling.pop(phase, 0)
        self._booking.rate_waits_like(record)
        if compiling and record.kind in self._kinds_seen:  # each kind of work may compile once
            self._recompiles += 1
            self._recompile_seconds += compiling
        if self._holding is None:
            self._kinds_seen.add(record.kind)
            if self._in_startup:
                return STARTUP
        return (
            COMPILE if compiling else STALL if record.added_seconds else None
        )  # autotuning follows a compile

    def _end_step(self, step: Step) -> None:
        seconds, parts, leads = self._open.pop(STEP, 0), self._parts, self._leads
        if self._open:  # what followed the last call was not its sampling, or the gap held no work
            self._book(OTHER, self._close(AFTER_CALL, OTHER))
        untimed, slow_update, self._slow_update = self._why_untimed(step, STEP), self._slow_update, None
        self._has_saved, self._other_before = False, self._seconds[OTHER] - self._overrun
        self._hung = self._hung_after = self._cut_short = 0
        if leads:
            untimed, self._leads = untimed or next((STALL for each in leads if each.untimed), None), []
            self._add_leads(leads, untimed, have_step=True)
            seconds += _seconds_of(leads)
        self._totals.add_duration(seconds)
        span = Span(step, seconds, 0 if untimed == STARTUP else self._between, untimed)
        self._booking.add_with_slow_update(span, slow_update) if slow_update else self._booking.add(span)
        if untimed is not None or (parts is not None and not parts.has_backward):
            parts = None
        if parts is not None:
            parts.seconds[phases.FORWARD_PART] += _seconds_of(leads)
            self._totals.by_kind[step.kind].add_split(seconds, parts.seconds)
            for stage, computed in parts.stage_seconds.items():
                self.stage_seconds[stage] += computed
        fetched, self._fetched = (
            self._seconds[phases.DATA_WAIT] - self._fetched,
            self._seconds[phases.DATA_WAIT],
        )
        self.cycles.step_ended(self._at, step, seconds, self._between, fetched, parts)
        self._parts, self._in_startup, self._between, self._overrun = None, False, self._overrun, 0.0
        self._history.step_ended(self._at, self._totals, updated=step.updated)

    def _add_leads(self, leads: list[Span], untimed: str | None, *, have_step: bool) -> None:
        """Their work goes to the steps' totals. Their time is their step's, unless that has been booked already."""
        for record, seconds, *_ in leads:
            self._booking.add(Span(_as_lead(record), 0 if have_step else seconds, 0, untimed and STALL))
            before = self.leading_work.get(record.model) or Lead()
            traffic = before.traffic.plus(record.traffic or Traffic())
            after = Lead(
                before.flops + (record.flops or 0), traffic, before.timed_seconds + seconds * (not untimed)
            )
            self.leading_work = {**self.leading_work, record.model: after}

    def _begin_call(self, began: marks.CallBegan) -> None:
        if began.is_step:
            self._outermost = began, 0.0
        if began.follows_prompt and self._last_pass is not None:
            (span, progress), self._last_pass = self._last_pass, None
            if (held := self._holding) is None:
                self._booking.relabel(span, progress, _as_prefill(span.record))
            else:  # only its gap can have followed it
                held[-1 if held[-1] is span else -2] = span._replace(record=_as_prefill(span.record))

    def _end_call(self, call: Step) -> None:
        # What comes between two passes of a hand-written loop is the sampling.
        seconds = self._close(CALL, WAIT, AFTER_CALL) if call.kind == DECODE else self._open.pop(CALL, 0)
        untimed, is_last = self._why_untimed(call, CALL), self._phase != CALL
        if self._open.get(WAIT):
            self._end_wait(ends_rollout=False)
        if self._open.get(AFTER_CALL):
            self._book(OTHER, self._close(AFTER_CALL, OTHER))
        span = Span(call, seconds, self._take_between(), untimed)
        self._hung = self._hung_after = self._cut_short = 0
        progress = self._add_to_rollout(span)
        self._last_pass = (span, progress) if call.kind == FORWARD_ONLY else None
        if self._outermost is not None:
            began, seconds = self._outermost = self._outermost[0], self._outermost[1] + seconds
            if is_last:
                self._totals.outermost_calls.add_steps(1, int(untimed is None), began.samples, began.tokens)
                self._totals.add_duration(seconds)
                self._outermost = None
        if self._holding is None:
            self._in_startup, self._has_saved, self._other_before = False, False, self._seconds[OTHER]
            if is_last:
                self._history.step_ended(self._at, self._totals, updated=False)

    def _end_wait(self, *, ends_rollout: bool) -> None:
        self._hung = 0
        if self._in_startup and self._holding is None:
            self._seconds[STARTUP] += self._close(WAIT)
        else:
            self._add_to_rollout(
                Span(WAITING, self._open.pop(WAIT, 0), self._take_between(), None, ends_rollout)
            )

    def _take_between(self) -> float:
        """What is held may be evaluation, so that time is left for the next step."""
        if self._holding is not None:
            return 0
        between, self._between = self._between, 0.0
        return between

    def _add_to_rollout(self, span: Span) -> float:
        if self._holding is None:
            return self._booking.add(span)
        self._holding.append(span)
        return 0

    def _settle(self, verdict: marks.Verdict) -> None:
        held = self._held.pop(verdict.number, [])
        if held is self._holding:
            self._holding = self._last_pass = None
        waits = [each for each in held if each.record is WAITING]
        if verdict.purpose is Purpose.ROLLOUT:
            for span in held:
                self._booking.add(span)
        elif verdict.purpose is Purpose.EVAL:
            idle = waits[-1].seconds if waits and waits[-1].times and not verdict.goes_on else 0
            self._seconds[EVAL] += _seconds_of(held) - idle
            self._seconds[OTHER] += idle
        else:
            self._book(OTHER, _seconds_of(waits))
            calls = [each for each in held if each.record is not WAITING]
            if verdict.goes_on:
                self._leads += calls
            else:
                self._add_leads(calls, STALL, have_step=False)


def _seconds_of(spans: list[Span]) -> float:
    return sum(each.seconds for each in spans)


@lru_cache(256)
def _as_lead(call: Step) -> Step:
    return replace(call, kind=TRAIN, calls=0, tokens=None, assumed_tokens=0)


@lru_cache(256)
def _as_prefill(call: Step) -> Step:
    """A hand-written loop's pass over a prompt, once the next pass has shown what it was."""
    return replace(call, kind=PREFILL, assumed_tokens=call.samples or 0)
