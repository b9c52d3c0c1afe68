"""Tells a step that hung from one that only had more to do."""

from collections import defaultdict, deque
from statistics import median

from mfu_meter.timing.marks import SlowUpdate
from mfu_meter.timing.step import Step

# A stall is both this many times and this much longer than expected. Garbage collection, a slow fetch and a
# busy host stay under one or the other.
_TIMES_EXPECTED = 10
SHORTEST_STALL_SECONDS = 1.0
# Enough for a median to ignore a few stalls, and few enough to follow a new batch size.
_REMEMBERED_STEPS = 16
_TIMES_ALIKE = 3  # the most that two planned slow updates differ by
_MOST_WAITS = 4096  # after which a rollout that never ends is taken as two


class Baselines:
    """The FLOPs and seconds of the latest steps. Only steps of one kind, and alike in updating, are compared."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, bool], deque[tuple[float | None, float]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_STEPS)
        )

    def add(self, step: Step, seconds: float) -> None:
        self._latest[step.kind, step.updated].append((step.flops, seconds))

    def expected(self, step: Step) -> float | None:
        """How long it should take. None until one of its kind has been timed."""
        latest = self._latest[step.kind, step.updated]
        if not latest:
            return None
        rates = [taken / flops for flops, taken in latest if flops]
        times = [taken for _, taken in latest]
        # A small batch is bound by launches, not FLOPs, so it may take as long as the fastest full one.
        return max(step.flops * median(rates), min(times)) if step.flops and rates else median(times)

    def excess(self, step: Step, seconds: float) -> float:
        """How much of a step that took `seconds` was a stall."""
        return excess_over(seconds, self.expected(step)) if seconds > SHORTEST_STALL_SECONDS else 0.0


class WaitBaseline:
    """A rollout's waits are unlike each other: many steps of an environment, and one long wait for rewards.

    So a wait is held against the longest ones of earlier rollouts. One hang among those does not hide the next.
    """

    def __init__(self) -> None:
        self._longest: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._open_longest, self._open_waits = 0.0, 0

    def add(self, seconds: float, *, ends_rollout: bool) -> float:
        """Returns how much of this wait was a stall."""
        excess = 0.0
        if seconds > SHORTEST_STALL_SECONDS and self._longest:
            longest = sorted(self._longest)
            excess = excess_over(seconds, longest[-2] if len(longest) > 2 else longest[-1])
        self._open_longest, self._open_waits = max(self._open_longest, seconds), self._open_waits + 1
        if ends_rollout or self._open_waits == _MOST_WAITS:
            self._longest.append(self._open_longest)
            self._open_longest, self._open_waits = 0.0, 0
        return excess


def excess_over(seconds: float, expected: float | None) -> float:
    if expected is None or seconds <= max(_TIMES_EXPECTED * expected, expected + SHORTEST_STALL_SECONDS):
        return 0.0
    return seconds - expected


class SlowUpdates:
    """Tells an optimizer's planned slow updates, such as Shampoo's, from one that hung: they keep a period."""

    def __init__(self) -> None:
        self._latest: deque[SlowUpdate] = deque(maxlen=_REMEMBERED_STEPS)

    def period_with(self, update: SlowUpdate) -> list[int]:
        """The numbers of the earlier ones whose period it keeps, if any. A period may begin at 0."""
        alike = {
            each.number
            for each in self._latest
            if 1 / _TIMES_ALIKE <= update.seconds / each.seconds <= _TIMES_ALIKE
        }
        self._latest.append(update)
        pairs = ((each, 2 * each - update.number) for each in alike)
        return [number for pair in pairs if pair[1] in {0, *alike} for number in pair]
