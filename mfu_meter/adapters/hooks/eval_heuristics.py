"""Tells a loop's passes without a gradient from evaluation, by what the loop has done so far."""

import weakref
from collections import deque

# A teacher or a reference model takes a pass or two before each step, and a validation set takes dozens.
_LONG_PREFIX = 8  # from this many passes, a prefix is evaluation if few steps have had one as long
_LONGEST_PREFIX = 16  # from this many, it is evaluation in any case
_REMEMBERED_STEPS = 16
_UNUSUAL_SHARE = 0.25  # of those steps: work that belongs to a step comes with most, and evaluation with few


class EvalHeuristics:
    """A step's prefix is its passes without a gradient that come before its first with one."""

    def __init__(self) -> None:
        # Some fine-tuning does. None until a step has shown whether this loop does.
        self.trains_in_eval_mode: bool | None = None
        self._prefixes: deque[int] = deque(maxlen=_REMEMBERED_STEPS)
        self._training_loaders: weakref.WeakSet[object] = weakref.WeakSet()
        self._last_fetched: weakref.ref[object] | None = None

    def prefix_was_evaluation(self, passes: int) -> bool:
        """For a prefix that has just ended."""
        unusual = self._is_unusual(passes)
        self._prefixes.append(passes)
        return unusual

    def prefix_is_evaluation(self, passes: int) -> bool:
        """For a prefix that goes on."""
        return passes >= _LONGEST_PREFIX or (passes >= _LONG_PREFIX and self._is_unusual(passes + 1))

    def fetched(self, loader: object | None) -> None:
        """None once the latest batch has gone to evaluation."""
        self._last_fetched = None if loader is None else weakref.ref(loader)

    def trained(self, *, in_eval_mode: bool) -> None:
        self.trains_in_eval_mode = in_eval_mode
        if self._last_fetched and (loader := self._last_fetched()) is not None:
            self._training_loaders.add(loader)

    def feeds_training(self, loader: object) -> bool:
        return loader in self._training_loaders

    def _is_unusual(self, passes: int) -> bool:
        prefixes = self._prefixes
        return passes > 0 and sum(each >= passes for each in prefixes) < _UNUSUAL_SHARE * len(prefixes)
