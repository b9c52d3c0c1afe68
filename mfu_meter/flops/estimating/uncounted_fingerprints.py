"""Follows the fingerprints that steps have shown and no counted step has, to tell when each is next due."""

from dataclasses import dataclass

_MOST_FINGERPRINTS = 64  # with more than that in turn, as with routed experts, none recurs at a fixed gap
_TIMES_FOR_A_PATTERN = 3  # twice can be chance


@dataclass(frozen=True)
class Occurrence:
    """The latest step with one such fingerprint."""

    step: int
    counted_steps: int  # in the whole run, by then
    times: int = 1
    gap: int = 1  # in steps, since the occurrence before
    streak: int = 1  # uncounted steps in a row that had it
    counts_in_streak: int = 0  # counted steps among those, none of which had it

    @property
    def changes_when_counted(self) -> bool:
        """Every step has it unless it is counted: a few of torch's ops make other nodes under a dispatch mode."""
        return min(self.streak, self.counts_in_streak) >= _TIMES_FOR_A_PATTERN

    @property
    def is_worth_a_count(self) -> bool:
        """False once in a streak: skipping one count lets an uncounted step show whether `changes_when_counted`."""
        return self.streak != _TIMES_FOR_A_PATTERN - 1

    @property
    def is_recurring(self) -> bool:
        return self.times >= _TIMES_FOR_A_PATTERN


class UncountedFingerprints:
    def __init__(self) -> None:
        self._latest: dict[int, Occurrence] = {}  # the one seen longest ago comes first

    def see(self, fingerprint: int, step: int, counted_steps: int) -> Occurrence:
        last, now = self._latest.pop(fingerprint, None), Occurrence(step, counted_steps)
        if last is not None:
            gap, counts = step - last.step, counted_steps - last.counted_steps
            streak = (last.streak + 1, last.counts_in_streak + counts) if gap == counts + 1 else (1, 0)
            now = Occurrence(step, counted_steps, last.times + 1, gap, *streak)
        elif len(self._latest) == _MOST_FINGERPRINTS:
            del self._latest[next(iter(self._latest))]
        self._latest[fingerprint] = now
        return now
