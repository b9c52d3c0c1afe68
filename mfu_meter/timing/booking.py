"""Books finished steps, calls and waits: how much of each was progress, and whether its time can be trusted."""

from collections import defaultdict

from mfu_meter.timing.phases import STALL, STARTUP, STEP
from mfu_meter.timing.stalls import SHORTEST_STALL_SECONDS, Baselines
from mfu_meter.timing.step import Step
from mfu_meter.timing.step_totals import StepTotals

_MOST_OWED = 64  # of one kind; more than the counts that can come in a row


class Booking:
    """The seconds of each phase, and the totals of the work in them.

    A run of one kind of work loses nothing by leaving its counted steps out of its speed. With several kinds, that
    would tilt MFU towards the kind that is counted least. So such a step is then timed as its kind's next ones are.
    """

    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds = seconds
        self.totals = StepTotals()
        self.is_mixed = False
        self._baselines = Baselines()
        # Steps that wait for a time, each with the most that it can have been, and the seconds before it.
        self._owed: dict[tuple[str, bool], list[tuple[Step, float, float]]] = defaultdict(list)

    def add(self, step: Step, seconds: float, before: float, untimed: str | None) -> None:
        """`untimed` is None for a step whose time can be trusted. For the first step it is `startup`, which gets all
        of its time. For one that was counted or compiled, it gets what that took beyond all reason.
        """
        if untimed is not None:
            is_first = untimed == STARTUP
            excess = seconds if is_first else self._baselines.excess(step, seconds - step.added_seconds)
            self.seconds[STEP] += seconds - excess
            self.seconds[untimed] += excess
            self.totals.add(step, seconds - excess, None, 0)
            self._owe(step, seconds, 0 if is_first else before)
            return
        stalled = self._baselines.excess(step, seconds) if seconds > SHORTEST_STALL_SECONDS else 0.0
        if stalled:
            self.seconds[STALL] += stalled
        self.seconds[STEP] += seconds - stalled
        self.totals.add(step, seconds - stalled, seconds, before)
        self._baselines.add(step, seconds)
        if self._owed and not stalled:
            for owed, most, earlier in self._owed.pop((step.kind, step.updated), ()):
                self.totals.time_later(owed, min(self._baselines.expected(owed) or 0, most), earlier)

    def owe_as(self, step: Step, instead: Step) -> None:
        """The latest step that was not timed has turned out to be of another kind."""
        owed = self._owed[step.kind, step.updated]
        if owed and owed[-1][0] is step:
            self._owe(instead, *owed.pop()[1:])

    def _owe(self, step: Step, most: float, before: float) -> None:
        if self.is_mixed and len(owed := self._owed[step.kind, step.updated]) < _MOST_OWED:
            owed.append((step, most, before))
