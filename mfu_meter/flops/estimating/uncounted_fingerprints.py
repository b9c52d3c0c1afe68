"""x"""

from dataclasses import dataclass

_MOST_STRANGERS = 64
_EVIDENCE = 3


@dataclass(frozen=True)
class Sighting:
    """Of a path that uncounted steps have taken, and no counted one."""

    step: int
    counted_steps: int
    times: int = 1
    gap: int = 1  # in steps, since the sighting before
    streak: int = 1  # uncounted steps in a row that took it
    counts_in_streak: int = 0

    @property
    def hides_from_counting(self) -> bool:
        """A few of torch's ops make other nodes under a dispatch mode, for the same work."""
        return min(self.streak, self.counts_in_streak) >= _EVIDENCE

    @property
    def is_recurring(self) -> bool:
        return self.times >= _EVIDENCE


class Strangers:
    def __init__(self) -> None:
        self._last: dict[int, Sighting] = {}

    def see(self, path: int, step: int, counted_steps: int) -> Sighting:
        last, now = self._last.pop(path, None), Sighting(step, counted_steps)
        if last is not None:
            gap, counts = step - last.step, counted_steps - last.counted_steps
            streak = (last.streak + 1, last.counts_in_streak + counts) if gap == counts + 1 else (1, 0)
            now = Sighting(step, counted_steps, last.times + 1, gap, *streak)
        elif len(self._last) == _MOST_STRANGERS:
            del self._last[next(iter(self._last))]
        self._last[path] = now
        return now
