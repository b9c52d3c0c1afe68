"""Decides which steps are counted, so that counting is frequent when it teaches and rare when it cannot."""

import math
import random
from collections.abc import Hashable

_ALLOWANCE = 30  # counts that may be spent at once on new shapes and paths
_SHARE_OF_TIME = 0.002  # for refilling the allowance, and as much again for audits
_FIRST_AUDITS = 32
_SAMPLING_GAP = 4
_LONGEST_HUNT = 5
_MOST_HUNTS = 8
_MOST_FIRST_CALLS = 8  # enough for a short last batch; a fit takes over where shapes vary freely


class Schedule:
    def __init__(self) -> None:
        self.can_count = True
        self.next_audit = 0
        self._first_calls: set[Hashable] = set()
        self._allowance = float(_ALLOWANCE)
        self._refilled_at = 0.0
        self._cost_seconds = math.inf
        self._samples_owed = 0
        self._hunts: dict[int, int] = {}  # by path: the step from which it is expected

    def afford(self, seconds: float) -> bool:
        """Whether there is a count to spare, `seconds` into the run. If so it is spent."""
        earned = (seconds - self._refilled_at) * _SHARE_OF_TIME / self._cost_seconds
        self._allowance, self._refilled_at = min(self._allowance + earned, _ALLOWANCE), seconds
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True

    def wants_first_call(self, signature: Hashable) -> bool:
        """A step that calls several models must be judged by its first call's shapes."""
        return signature not in self._first_calls and len(self._first_calls) < _MOST_FIRST_CALLS

    def note_first_call(self, signature: Hashable) -> None:
        if self.wants_first_call(signature):
            self._first_calls.add(signature)

    def start_over(self) -> None:
        """The model has changed, and every shape must be learnt again."""
        self._allowance = max(self._allowance, _ALLOWANCE / 2)

    def sample(self, times: int) -> None:
        """Take this many audits in quick succession."""
        self._samples_owed = max(self._samples_owed, times)

    @property
    def next_count(self) -> int:
        return min([self.next_audit, *self._hunts.values()])

    def hunt(self, path: int, step: int) -> None:
        """Some steps take a path that was never counted. From `step` on, count a few until one takes it."""
        if path in self._hunts or len(self._hunts) < _MOST_HUNTS:
            self._hunts[path] = step

    def is_hunting(self, step: int, seconds: float) -> bool:
        self._hunts = {path: start for path, start in self._hunts.items() if step < start + _LONGEST_HUNT}
        return any(start <= step for start in self._hunts.values()) and self.afford(seconds)

    def counted(self, step: int, path: int, cost_seconds: float, step_seconds: float) -> None:
        self._cost_seconds = max(cost_seconds, 1e-4)
        self._hunts.pop(path, None)
        if self._samples_owed:
            self._samples_owed -= 1
            gap = _SAMPLING_GAP
        else:
            affordable = self._cost_seconds / _SHARE_OF_TIME / max(step_seconds, 1e-6)
            # Early audits come once per doubling of the run, whatever they cost.
            gap = 2 ** math.ceil(math.log2(max(min(affordable, step), _FIRST_AUDITS)))
        # One step at random from each block, so that no period in the work can hide. The draw depends on
        # the block alone, so that ranks audit together and do not each hold up all the others.
        block = step // gap + 1
        self.next_audit = block * gap + random.Random(block * gap + gap).randrange(gap)
