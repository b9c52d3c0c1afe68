"""What a loop has done so far, by which its passes without a gradient are told from evaluation."""

import weakref
from collections import deque

_LONG_LEAD = 8
_LONGEST_LEAD = 16


class EvalHeuristics:
    """A step's lead is its passes before the first that will get a gradient: a teacher's, or a rollout's."""

    def __init__(self) -> None:
        self.trains_in_eval_mode: bool | None = None
        self._leads: deque[int] = deque(maxlen=16)
        self._feeders: weakref.WeakSet[object] = weakref.WeakSet()
        self._last_fetched: weakref.ref[object] | None = None

    def lead_was_evaluation(self, passes: int) -> bool:
        """For a lead that has just ended."""
        unusual = self._is_unusual(passes)
        self._leads.append(passes)
        return unusual

    def lead_is_evaluation(self, passes: int) -> bool:
        """For a lead that goes on."""
        return passes >= _LONGEST_LEAD or (passes >= _LONG_LEAD and self._is_unusual(passes + 1))

    def fetched(self, source: object | None) -> None:
        """None once the latest batch has gone to evaluation."""
        self._last_fetched = None if source is None else weakref.ref(source)

    def trained(self, *, in_eval_mode: bool) -> None:
        self.trains_in_eval_mode = in_eval_mode
        if self._last_fetched and (source := self._last_fetched()) is not None:
            self._feeders.add(source)

    def feeds_training(self, source: object) -> bool:
        return source in self._feeders

    def _is_unusual(self, passes: int) -> bool:
        return passes > 0 and 4 * sum(lead >= passes for lead in self._leads) < len(self._leads)
