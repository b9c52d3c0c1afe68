"""Unions of intervals of time. Streams and threads overlap, so their times cannot just be added."""

from bisect import bisect_right
from collections.abc import Iterable

Interval = tuple[float, float]


class Union:
    """The time that any of some intervals covers."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self.length = sum((end - start for start, end in zip(self._starts, self._ends, strict=True)), 0.0)

    def __contains__(self, time: float) -> bool:
        index = bisect_right(self._starts, time) - 1
        return index >= 0 and time < self._ends[index]

    def gaps(self, start: float, end: float) -> list[Interval]:
        """The parts of the time from `start` to `end` that are not covered."""
        gaps = []
        index = bisect_right(self._ends, start)
        while index < len(self._starts) and self._starts[index] < end:
            if self._starts[index] > start:
                gaps.append((start, self._starts[index]))
            start = self._ends[index]
            index += 1
        return [*gaps, (start, end)] if start < end else gaps
