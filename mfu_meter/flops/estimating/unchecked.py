"""Keeps track of the calls that a fit has priced beyond its counts, until a count as large has agreed with it.

A model of the user's own may crop its input or apply a window from some length on, and no argument shows that.
"""

from operator import sub

from mfu_meter.flops.estimating.call_fit import CallFit
from mfu_meter.flops.estimating.polynomial import Point

UNCHECKED = "some calls were longer than any counted one, and no window or limit is taken to apply to them."


class UncheckedCalls:
    """Of one form. An `excess` is the share of a call's size that lies beyond the fit's counts."""

    def __init__(self) -> None:
        self.flops = 0.0  # the part of their price that is in doubt
        self._furthest: Point = ()
        self._most_excess = 0.0
        self._last: Point = ()  # of any call of the form
        self._last_excess = 0.0

    def would_be_settled_by(self, point: Point, excess: float) -> bool:
        """Whether to count this call. Not while the longest sequence yet grows, which would take one for each token."""
        grows = set(map(sub, point, self._last)) in ({0, 1}, {1})
        return excess >= self._most_excess and not (grows and self._last_excess == self._most_excess)

    def unsettled_up_to(self, excess: float) -> Point | None:
        """For a sequence that grows from here: the last point that would not be counted. None if none would be."""
        return None if excess >= self._most_excess else tuple(size - 1 for size in self._furthest)

    def add(self, point: Point, excess: float, flops: float) -> None:
        """For each call that is priced."""
        self._last, self._last_excess = point, excess
        self.flops += excess * flops
        if excess > self._most_excess:
            self._furthest, self._most_excess = tuple(map(max, point, self._furthest or point)), excess

    def add_count(self, point: Point, fit: CallFit) -> None:
        self._last, self._last_excess, self._most_excess = point, 0, fit.excess(self._furthest)
        if not self._most_excess:
            self.flops, self._furthest = 0.0, ()
