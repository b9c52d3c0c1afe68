"""Keeps track of the steps whose count may be wrong although nothing was estimated."""

from collections import Counter
from collections.abc import Callable

from mfu_meter.timing.sums import NEGLIGIBLE_SHARE

_MOST_PATHS = 64

UNCOUNTED_PATH = "some steps made other autograd nodes than any counted step, and are taken to cost the same."
MISSED_PASS = "some passes of a model that seem to belong to steps were not counted."


class UnsureSteps:
    """The training thread writes it, and any thread may ask for the doubts."""

    def __init__(self) -> None:
        self._by_reason: dict[str, int] = dict.fromkeys((UNCOUNTED_PATH, MISSED_PASS), 0)
        self._by_path: Counter[int] = Counter()
        self._recompiled_in_step: int | None = None

    def add(self, reason: str) -> None:
        self._by_reason[reason] += 1

    def add_path(self, path: int, recompiled_in_step: int | None) -> None:
        """Such a step is unsure only until one on its path has been counted.

        A recompile nearly always leaves the cost as it was, so that step is given the next one to prove it.
        """
        self._recompiled_in_step = recompiled_in_step
        self.add(UNCOUNTED_PATH)
        if path in self._by_path or len(self._by_path) < _MOST_PATHS:
            self._by_path[path] += 1

    def clear_paths(self, is_known: Callable[[int], bool]) -> None:
        for path in list(filter(is_known, self._by_path)):
            self._by_reason[UNCOUNTED_PATH] -= self._by_path.pop(path)

    def doubts(self, steps: int) -> tuple[str, ...]:
        unsure = dict(self._by_reason)
        unsure[UNCOUNTED_PATH] -= self._recompiled_in_step == steps
        return tuple(reason for reason in unsure if unsure[reason] > NEGLIGIBLE_SHARE * steps)
