"""Books what has ended: how much of its time was progress, and whether that time says anything of the speed."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from mfu_meter.base.work import Traffic
from mfu_meter.timing.marks import SlowUpdate
from mfu_meter.timing.phases import OF_A_PROCESS, STALL, STARTUP, STEP
from mfu_meter.timing.stalls import Baselines, SlowUpdates, WaitBaseline
from mfu_meter.timing.step import ROLLOUT_WAIT, Step
from mfu_meter.timing.step_totals import StepTotals

_MOST_OWED = 64  # of one kind; more than the counts that can come in a row
WAITING = Step(kind=ROLLOUT_WAIT, is_step=False)  # the record of any wait in a rollout


class Span(NamedTuple):
    """A step, a call, a wait or a gap that has ended."""

    record: Step
    seconds: float
    before: float = 0  # the train time that led up to it
    # None if its time can be trusted. Otherwise the phase that gets what it took beyond all reason, or for
    # `startup` all of it.
    untimed: str | None = None
    times: int = 1  # 0 for a wait that does not end its rollout


class Booking:
    """The seconds of each phase, and the totals of the work in them.

    A run of one kind of work loses nothing by leaving its counted steps out of its speed. With several kinds, that
    would tilt MFU towards the kind that is counted least. So such a step is then timed as its kind's next ones are.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float, dict.fromkeys(OF_A_PROCESS, 0.0))
        self.totals = StepTotals()
        self._baselines, self._waits = Baselines(), WaitBaseline()
        self._wait = WAITING  # with a peak, once that is known
        self._is_mixed = False
        self._slow_updates = SlowUpdates()
        self._stalled_updates: dict[int, tuple[Step, float]] = {}  # the latest, with their seconds of stall
        self._owed: dict[tuple[str, bool], list[Span]] = defaultdict(list)  # that wait for a time

    def add(self, span: Span, planned: float = 0) -> float:
        """Returns its seconds that were progress. Those that were `planned` are no stall."""
        record, seconds, before, untimed, times = span
        if record is WAITING:
            record, excess = self._wait, self._waits.add(seconds, ends_rollout=times > 0)
        elif untimed == STARTUP:
            excess = seconds
        else:
            excess = record.calls and self._baselines.excess(record, seconds - record.added_seconds - planned)
        self.seconds[STEP] += seconds - excess
        self.seconds[untimed or STALL] += excess
        self.totals.add(record, seconds - excess, None if untimed else seconds, before, times)
        self._is_mixed = self._is_mixed or (record.calls > 0 and not record.is_step)
        if not record.calls or record is self._wait:
            return seconds - excess
        if untimed is None:
            self._baselines.add(record, seconds - planned)
            for owed in (
                self._owed.pop((record.kind, record.updated), ()) if self._owed and not excess else ()
            ):
                expected = self._baselines.expected(owed.record) or 0
                self.totals.time_later(owed.record, min(expected, owed.seconds), owed.before)
        elif self._is_mixed and len(waiting := self._owed[record.kind, record.updated]) < _MOST_OWED:
            waiting.append(span)
        return seconds - excess

    def add_with_slow_update(self, span: Span, update: SlowUpdate) -> None:
        """The first of a period are stalls until a later one shows that they were planned."""
        earlier = self._slow_updates.period_with(update)
        for record, seconds in filter(None, (self._stalled_updates.pop(number, None) for number in earlier)):
            self.seconds[STALL] -= seconds
            self.seconds[STEP] += seconds
            self.totals.add(record, seconds, None, 0, times=0)
        excess = span.seconds - self.add(span, update.seconds if earlier else 0)
        if excess and not earlier and span.untimed in (None, STALL):
            latest = list(self._stalled_updates.items())[-_MOST_OWED:]
            self._stalled_updates = {**dict(latest), update.number: (span.record, excess)}

    def relabel(self, span: Span, progress: float, instead: Step) -> None:
        """The latest call has turned out to be of another kind. `progress` is what `add` returned."""
        for record, sign in ((span.record, -1), (instead, 1)):
            timed = None if span.untimed else sign * span.seconds
            self.totals.add(record, sign * progress, timed, sign * span.before, sign)
        if (owed := self._owed[span.record.kind, False]) and owed[-1] is span:
            self._owed[instead.kind, False].append(owed.pop()._replace(record=instead))

    def rate_waits_like(self, work: Step) -> None:
        """Waits are held against the peak of the work around them, and are as unknown as that is."""
        if work.flops is not None and (
            self._wait.flops is None or (work.peak_flops and not self._wait.peak_flops)
        ):
            self._wait = replace(
                WAITING,
                flops=0,
                peak_flops=work.peak_flops,
                bf16_peak_flops=work.bf16_peak_flops,
                traffic=Traffic() if work.traffic and work.traffic.floor_seconds else None,
            )
