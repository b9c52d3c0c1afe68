"""What is known of the calls of one form: their counts, and a fit that may go beyond them once it is verified."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from operator import le
from typing import NamedTuple

from mfu_meter.base.work import Work, blend, mean
from mfu_meter.flops.estimating.polynomial import Point, Polynomial

_STREAMED, _OTHER = "streamed bytes", "other bytes"
_MOST_COUNTS = 48  # each new one refits them all in exact arithmetic
_MOST_VARIABLES = 6
_MOST_COMPARED = 16  # sizes
# How far a size may be from the counted ones before the fit is checked again, in case a window or a limit begins.
_TRUSTED_ABOVE, _TRUSTED_BELOW = 3, 1 / 8
_CLOSE = math.log(1.25)  # where nothing fits, a count this near is as good as another


class Degrees(NamedTuple):
    """The highest powers that a call's work may have."""

    rows: int
    lengths: int


OF_ONE_TOKEN = Degrees(rows=1, lengths=1)  # each row attends to its own cache once
OF_SEQUENCES = Degrees(rows=1, lengths=2)
OF_ANYTHING = Degrees(rows=2, lengths=2)


class Cost(NamedTuple):
    work: Work
    streamed_bytes: float  # by matmuls, convolutions and attention
    other_bytes: float
    amount: float = 1  # of input: tokens, or else rows


class CallFit:
    """A point is a call's sizes, with its rows first. For the training thread."""

    def __init__(self, degrees: Degrees) -> None:
        self.varies = False  # even at one point
        self.largest: Point = ()  # of each size in the counts
        self._degrees = degrees
        self._costs: dict[Point, list[Cost]] = {}
        self._first: Point | None = None  # until that count has been doubted
        self._fit: Polynomial | None = None
        self._is_refuted = False
        self._lowest: Sequence[float] = ()
        self._highest: Sequence[float] = ()
        self._outlines: dict[Point, Point] = {}

    @property
    def shapes(self) -> int:
        """That have been counted."""
        return len(self._costs)

    @property
    def has_one_count(self) -> bool:
        return sum(map(len, self._costs.values())) == 1

    def add(self, point: Point, cost: Cost) -> None:
        if not self._costs:
            self._first = point
        costs = self._costs.setdefault(point, [])
        costs.append(cost)
        if not cost.work.has_flops_of(costs[0].work) and not self._forget_first(point):
            self.varies = True
        del costs[:-_MOST_COUNTS]
        if len(self._costs) > _MOST_COUNTS:
            del self._costs[next(iter(self._costs))]
        self._refit()
        if self._is_refuted and self._forget_first(self._first):
            self._refit()

    def exact(self, point: Point, *, anywhere: bool = False) -> Cost | None:
        """`anywhere` trusts the fit however far the point is from the counts."""
        if self.varies:
            return None
        if costs := self._costs.get(point):
            return costs[-1]
        if self._fit is None or self._is_refuted:
            return None
        if not anywhere and not (all(map(le, self._lowest, point)) and all(map(le, point, self._highest))):
            return None
        amounts = self._fit.predict(point)
        if amounts is None or min(amounts.values(), default=0) < 0:
            return None
        streamed, other = amounts.pop(_STREAMED, None), amounts.pop(_OTHER, None)
        work = Work.from_amounts(amounts)
        if streamed is None or other is None:  # sampling and the choice of experts vary from call to call
            near = self._costs[nearest := self._nearest(point)][-1]
            scale = work.flops / near.work.flops if near.work.flops else 1
            if streamed is None:
                streamed = near.streamed_bytes * self._weights_scale(point, nearest, scale)
            other = near.other_bytes * scale if other is None else other
        return Cost(work, streamed, other)

    def excess(self, point: Point) -> float:
        """The share of a size that is beyond all counts, at most. It is 0 within their range."""
        pairs = zip(point, self.largest, strict=False)
        return max([(size - most) / max(size, size - most) for size, most in pairs if size > most], default=0)

    def reach(self, point: Point, growth: Point, limit: Point | None = None) -> float:
        """How many points from this one on, each larger by `growth`, are trusted and within `limit`."""
        if self._fit is None or not self._fit.confirmed or self._is_refuted:
            return 0
        highest = self._highest if limit is None else map(min, self._highest, limit)
        sizes = zip(point, growth, highest, strict=True)
        return min(((most - size) // more + 1 for size, more, most in sizes if more > 0), default=math.inf)

    def is_flat(self, work: Work) -> bool:
        """Whether every count has this much work."""
        return all(costs[-1].work.has_flops_of(work) for costs in self._costs.values())

    def wants_count(self, point: Point) -> bool:
        """For a point that is not exact."""
        if not self._costs or not (self.varies or self._is_refuted):
            return True
        return _distance(_outline(point), _outline(self._nearest(point))) > _CLOSE

    def estimate(self, point: Point, amount: float) -> Cost | None:
        """The nearest count, in proportion to the amount of input. None if there is no count."""
        if not self._costs:
            return None
        costs = self._costs[nearest := self._nearest(point)]
        scale = amount / costs[-1].amount
        streamed = costs[-1].streamed_bytes * self._weights_scale(point, nearest, scale)
        work = blend([(scale, mean(each.work for each in costs))])
        return Cost(work, streamed, costs[-1].other_bytes * scale)

    def _weights_scale(self, point: Point, nearest: Point, work_scale: float) -> float:
        """More tokens at once read the same weights, and only a longer cache is more to read."""
        is_longer_cache = self._degrees is OF_ONE_TOKEN and point[0] == nearest[0]
        return work_scale if is_longer_cache else 1

    def _forget_first(self, point: Point | None) -> bool:
        """A model's first call may fill tables that later ones only read. So it gets the blame, once."""
        if point is None or point != self._first or point not in self._costs:
            return False
        self._first = None
        del self._costs[point][0]
        if not self._costs[point]:
            del self._costs[point]
        return True

    def _refit(self) -> None:
        counts = {
            point: {**cost.work.amounts, _STREAMED: cost.streamed_bytes, _OTHER: cost.other_bytes}
            for point, (*_, cost) in self._costs.items()
        }
        self._fit = Polynomial(counts, partial(_terms, self._degrees))
        self._is_refuted = bool(self._fit.refuted - {_STREAMED, _OTHER})
        columns = list(zip(*counts, strict=True))
        self._lowest = [min(min(column), min(column) * _TRUSTED_BELOW) for column in columns]
        self._highest = [max(max(column), max(column) * _TRUSTED_ABOVE) for column in columns]
        self.largest = tuple(map(max, columns))
        self._outlines = {_outline(point): point for point in counts}

    def _nearest(self, point: Point) -> Point:
        return self._outlines[min(self._outlines, key=partial(_distance, _outline(point)))]


def _terms(degrees: Degrees, variables: Sequence[int]) -> list[tuple[int, ...]]:
    if len(variables) > _MOST_VARIABLES:
        return []
    rows = int(0 in variables)
    ranges = [range(degrees.rows + 1)] * rows + [range(degrees.lengths + 1)] * (len(variables) - rows)
    return sorted((each for each in product(*ranges) if sum(each[rows:]) <= degrees.lengths), key=sum)


def _outline(point: Point) -> Point:
    """Comparing every size of a list of tensors with those of every count would take milliseconds."""
    return point if len(point) <= _MOST_COMPARED else (point[0], sum(point))


def _distance(point: Point, other: Point) -> float:
    ratios = ((abs(a) + 1) / (abs(b) + 1) for a, b in zip(point, other, strict=True) if a != b)
    return max((abs(math.log(ratio)) for ratio in ratios), default=0)
