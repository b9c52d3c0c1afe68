"""Stamps marks with the host's time, or with the time at which the device got to them."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from mfu_meter.base import process_facts
from mfu_meter.timing import phases
from mfu_meter.timing.marks import AnyNote, Mark, Note
from mfu_meter.timing.phases import AFTER_CALL, ASIDE, BACKWARD, CALL, DATA_WAIT, OTHER, WAIT
from mfu_meter.timing.step import Step

# Events in flight. That is dozens of steps, and a host is seldom further ahead. Beyond it, marks share the last one.
_MOST_EVENTS = 256
_RESERVE_EVENTS = 64  # more, for the marks of other phases, whose time must not be shared out among steps
_IDLE = (OTHER, DATA_WAIT, WAIT, AFTER_CALL)  # the phases in which the host gives the device little to do
_ROUTINE = phases.IN_STEP | {CALL, *_IDLE}  # those of every step or call
_INSTANT_SECONDS = 20e-6  # too short for the host to have launched work of any weight
_FRESH_SECONDS = 0.02  # events are read at any mark that comes this long after they last were
_POLL_SECONDS = 0.001  # the most that waiting for the device can overshoot
_MOST_BACKWARDS = 64  # later on, the two clocks may have drifted apart
_KEEPING_UP = (
    0.1  # of a backward pass, by which a device that waits for its launches still ends after the host
)


class Time(NamedTuple):
    monotonic: Callable[[], float]
    wall: Callable[[], float]  # seconds since the epoch
    sleep: Callable[[float], None] = time.sleep
    process_start: Callable[[], float | None] = lambda: None  # since the epoch
    is_real: bool = False  # it passes by itself, so a thread can watch it


def system_time() -> Time:
    return Time(time.perf_counter, time.time, time.sleep, process_facts.started_at, is_real=True)


class HostClock:
    """Stamps a mark as it is made. That is right where work is done by the time its call returns."""

    def __init__(self, now: Callable[[], float], marks: deque[Mark]) -> None:
        self._now = now
        self._marks = marks
        self.events: Events | None = None
        self.phase, self.at = OTHER, -math.inf  # of the latest mark, on the host
        # For each of the first backward passes: whether the device had finished it about when the host had.
        self.kept_up: list[bool] = []

    def mark(self, phase: str, note: AnyNote | None) -> float:
        """Returns the host's time."""
        self._marks.append((now := self._now(), phase, note))
        self.phase, self.at = phase, now
        return now

    def follow_stream(self) -> None:
        """Time the current stream from now on. A prefetcher's side stream is in no order with it."""

    def catch_up(self, patience_seconds: float = 0) -> bool:
        """Pass on the marks that the device has reached, and say whether that was all of them.

        It waits until the device has made no progress for `patience_seconds`. For the training thread only.
        """
        return True

    def ahead(self) -> list[tuple[float, str]]:
        """The host's marks that have not been passed on. For any thread."""
        return []

    def has_advanced(self) -> bool:
        """Whether the device has reached another mark since this was last asked. For the thread that watches."""
        return False

    def is_behind(self) -> bool:
        """Whether it had work left then."""
        return False

    def release(self) -> int:
        """Let go of the device. Returns the number of steps that it was not seen to finish."""
        return 0


class Events(Protocol):
    """A device's timing events: each has `query` and `elapsed_time`. No call here waits."""

    def new(self) -> Any: ...
    def record(self, event: Any) -> None: ...
    def is_capturing(self) -> bool: ...
    def is_idle(self) -> bool: ...
    def count_unreached(self, events: list[Any]) -> int: ...
    def follow_stream(self) -> None: ...


class _Pending(NamedTuple):
    host_time: float
    phase: str
    note: AnyNote | None


class _Reached(NamedTuple):
    """The latest event that the device has completed. The next one is measured from it."""

    event: Any
    mark: _Pending
    device_time: float  # on the host's scale


class DeviceClock(HostClock):
    """Records an event at each mark, and reads it once it has completed. It never waits unless told to.

    A mark is first `_eventless`, then `_in_flight` with the next event that is recorded, and is passed on to the
    timeline, in order, when that event is read. Only the training thread changes the events.
    """

    def __init__(
        self,
        clock: Time,
        marks: deque[Mark],
        events: Events,
        failed: Callable[[Exception], None],
    ) -> None:
        super().__init__(clock.monotonic, marks)
        self._sleep = clock.sleep
        self._collected_at = -math.inf
        self.events = events
        self._failed = failed
        self._is_busy = self._began_behind = False
        self._last_event_is_routine = False  # and so may move on to a later mark
        self._free: list[Any] = []  # events that have been read, to record again
        # Each event was recorded at the last of its marks.
        self._in_flight: deque[tuple[Any, list[_Pending]]] = deque()
        self._eventless: list[_Pending] = []
        self._latest: _Pending | None = None
        self._unreached = (-math.inf, 0)  # the latest mark, and how much the device had left when last asked
        self._reached: _Reached | None = None
        self._last_seconds: dict[tuple[str, str], float] = {}  # by an interval's phase and the next one's

    def mark(self, phase: str, note: AnyNote | None) -> float:
        if self.events is None:
            return super().mark(phase, note)
        before, mark = self._latest, _Pending(self._now(), phase, note)
        self._latest, self.phase, self.at = mark, phase, mark.host_time
        self._eventless.append(mark)
        if phase is CALL and before and before.phase in _IDLE:
            self.follow_stream()
        routine = before is not None and phase in _ROUTINE and before.phase in _ROUTINE
        if before and routine and before.phase == OTHER and _is_instant(before, mark):
            return mark.host_time  # the gap between two steps is not worth an event
        self._use_events(self._stamp, routine, note is not None)
        return mark.host_time

    def follow_stream(self) -> None:
        self._use_events(_follow_stream)

    def catch_up(self, patience_seconds: float = 0) -> bool:
        self._use_events(self._catch_up, patience_seconds)
        return not (self._in_flight or self._eventless)

    def ahead(self) -> list[tuple[float, str]]:
        return [(mark.host_time, mark.phase) for mark in self._pending()]

    def has_advanced(self) -> bool:
        before, events = self._unreached, self.events
        if events is not None:
            self._unreached = self.at, events.count_unreached([event for event, _ in tuple(self._in_flight)])
        return before[0] == self._unreached[0] and before[1] > self._unreached[1]

    def is_behind(self) -> bool:
        return self._unreached[1] > 0

    def release(self) -> int:
        """Events must be gone before a worker is forked, since CUDA aborts a child that frees one."""
        return self._fall_back(credits_steps=False)

    def _pending(self) -> list[_Pending]:
        return [mark for _, marks in tuple(self._in_flight) for mark in marks] + self._eventless

    def _use_events(self, action: Callable[..., None], *args: Any) -> None:
        if self.events is None or self._is_busy:  # a signal handler may call in the middle of a call
            return
        try:
            self._is_busy = True
            if not self.events.is_capturing():
                action(self.events, *args)
            self._is_busy = False
        except BaseException as error:
            self._is_busy = False
            if not isinstance(error, Exception):
                raise
            if self.events is not None:
                self._fall_back(credits_steps=True)
                self._failed(error)
        if self.events is None:  # a signal handler may have closed the meter meanwhile
            self.release()

    def _stamp(self, events: Events, routine: bool, has_note: bool) -> None:
        is_due = self._eventless[-1].host_time - self._collected_at > _FRESH_SECONDS
        if (is_due or not routine) and self._stamp_if_idle(events):
            return
        if len(self._in_flight) >= _MOST_EVENTS:
            self._collect()
        shares_time = routine and self._last_event_is_routine
        self._record(events, _MOST_EVENTS if shares_time else _MOST_EVENTS + _RESERVE_EVENTS)
        self._last_event_is_routine = routine
        if has_note or is_due or not routine:
            self._collect()

    def _stamp_if_idle(self, events: Events) -> bool:
        """An idle device is at the mark already, so pass it on now. Its event would complete only after this call."""
        if self._reached is None and not self._in_flight:
            self._began_behind = not events.is_idle()
        if self._reached is None or not events.is_idle():
            return False
        if self._began_behind:  # by an unknown time, which an event shows to be drift, and no wait
            self._began_behind = False
            return False
        self._collect()
        if self._in_flight:  # those events are on another stream, which is not idle
            return False
        (earlier, first, start), marks = self._reached, self._eventless
        events.record(earlier)
        at = self._pass_on(first, marks, start, max(marks[-1].host_time - start, 0))
        self._reached, self._eventless = _Reached(earlier, marks[-1], at), []
        return True

    def _catch_up(self, events: Events, patience_seconds: float) -> None:
        if patience_seconds and self._eventless and self._latest:
            self._latest = _Pending(self._now(), self._latest.phase, None)
            self._eventless.append(self._latest)
            self._record(events, len(self._in_flight) + 1)
        self._collect()
        # Polled, because `synchronize` has no timeout and keeps signal handlers from running.
        polls = 0
        while self._in_flight and polls < patience_seconds / _POLL_SECONDS:
            before = len(self._in_flight)
            self._sleep(_POLL_SECONDS)
            self._collect()
            polls = polls + 1 if len(self._in_flight) == before else 0

    def _record(self, events: Events, most: int) -> None:
        """With no event to spare, the last one moves here. So it is always known when the device ran out of work."""
        if len(self._in_flight) < most:
            event = self._free.pop() if self._free else events.new()
            events.record(event)
            self._in_flight.append((event, self._eventless))
        else:
            event, marks = self._in_flight[-1]
            events.record(event)
            marks += self._eventless
        self._eventless = []

    def _collect(self) -> None:
        self._collected_at = self._now()
        while self._in_flight and self._in_flight[0][0].query():
            event, marks = self._in_flight[0]
            if self._reached is None:
                self._marks.extend(marks)
                at = marks[-1].host_time
            else:
                earlier, first, start = self._reached
                # Events measure in float32 milliseconds, which is too coarse for any but neighbours.
                seconds = min(max(earlier.elapsed_time(event) / 1000, 0), self._now() - start)
                at = self._pass_on(first, marks, start, seconds)
                self._free.append(earlier)
            self._in_flight.popleft()
            self._reached = _Reached(event, marks[-1], at)

    def _pass_on(self, first: _Pending, marks: list[_Pending], at: float, seconds: float) -> float:
        """Share the device's `seconds` between the intervals that end at `marks`."""
        intervals = list(pairwise([first, *marks]))
        weights = self._weights(intervals, seconds)
        per_weight = seconds / sum(weights)
        for (begin, end), weight in zip(intervals, weights, strict=True):
            share, on_host = weight * per_weight, end.host_time - begin.host_time
            if begin.phase == DATA_WAIT and share > on_host:  # the rest was a copy, not starvation
                self._marks.append((at + on_host, OTHER, None))
            at += share
            # A device cannot reach an event before it is recorded: the two clocks have drifted apart.
            if end is marks[-1] and at < end.host_time:
                self._marks.append((at, ASIDE, None))
                at = end.host_time
            self._marks.append((at, end.phase, end.note))
        if begin.phase == BACKWARD and len(self.kept_up) < _MOST_BACKWARDS:
            self.kept_up.append(not self._began_behind and at - end.host_time < _KEEPING_UP * share)
        return at

    def _weights(self, intervals: list[tuple[_Pending, _Pending]], seconds: float) -> list[float]:
        """How one event's `seconds` are shared among its intervals.

        Many share an event when the device is far behind. It then spends its time on steps and not on waits, and
        on each part of a step as it did when that last had an event to itself.
        """
        kinds = [None if begin.phase in _IDLE else (begin.phase, end.phase) for begin, end in intervals]
        busy = list(filter(None, kinds))
        if len(busy) == 1:
            self._last_seconds[busy[0]] = max(seconds, 1e-9)  # weights must not all be 0
            return [float(kind is not None) for kind in kinds]
        if busy:
            usual = seconds / len(busy) or 1.0
            return [self._last_seconds.get(kind, usual) if kind else 0.0 for kind in kinds]
        waiting = [
            0.0 if _is_instant(begin, end) else end.host_time - begin.host_time for begin, end in intervals
        ]
        return waiting if any(waiting) else [1.0] * len(intervals)

    def _fall_back(self, *, credits_steps: bool) -> int:
        """Pass on what is pending at the host's times, and drop every event. Returns the pending steps."""
        self.events, pending = None, self._pending()
        at = self._reached.device_time if self._reached else -math.inf
        for host_time, phase, note in pending:
            if isinstance(note, Step) and not credits_steps:
                note = Note.ABANDONED if note.is_step else Note.CALL_ABANDONED
            self._marks.append((max(at, host_time), phase, note))
        self._eventless, self._free, self._reached = [], [], None
        self._in_flight.clear()
        return sum(isinstance(mark.note, Step) and mark.note.calls for mark in pending)


def _follow_stream(events: Events) -> None:
    events.follow_stream()


def _is_instant(begin: _Pending, end: _Pending) -> bool:
    return end.host_time - begin.host_time < _INSTANT_SECONDS
