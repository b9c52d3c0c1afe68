"""Learns from counts what a step or a call costs, and says how sure each answer is. It touches no torch."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeVar

from mfu_meter.base.work import Traffic, Work, blend
from mfu_meter.flops.estimating.keys import Key
from mfu_meter.flops.estimating.polynomial import Fit, Point, Terms

Name = TypeVar("Name")
Value = TypeVar("Value")

_MOST_COUNTS, _MOST_FITS, _MOST_SIZES = 1024, 64, 256  # that are kept; the oldest go first
_RECENT_COUNTS = 8  # at one size, whose mean is the estimate of work that varies
_AGREEMENTS = 4  # repeated counts that agree, before single ones are trusted where there is cause for doubt
_MANY_FINGERPRINTS = 6  # on one polynomial, after which a new one is taken to be on it too
_CONFIRMATIONS = 2  # counts beyond those that a fit needs; one could agree by chance
_CONFIRMATIONS_OF_LARGEST = 5  # before a batch's smaller tensors are taken not to matter
_TRUSTED_REACH = 3  # times the counted sizes, where no limit can hide
_CLOSE_RATIO = 1.25  # between two sizes this close, a straight line is within about 1% of a quadratic
# Fitted beside the FLOPs. It does no harm if they follow no polynomial.
_BYTES, _FINGERPRINT = "bytes", "fingerprint"


class Cost(NamedTuple):
    work: Work
    traffic: Traffic  # of the matmuls, convolutions and attention alone


class Prediction(NamedTuple):
    cost: Cost
    doubt: float  # the share of it that no count vouches for: 0 is exact, and 1 is an estimate
    is_close: bool = False  # an estimate that more counts would hardly improve


class _Alike:
    """The recent counts by the size of a row, each with its number of rows."""

    def __init__(self) -> None:
        self.sizes: list[float] = []  # in order
        self.counts: dict[float, deque[tuple[Key, Cost]]] = {}

    def add(self, key: Key, cost: Cost) -> None:
        if (recent := self.counts.pop(key.row_size, None)) is None:
            recent = deque(maxlen=_RECENT_COUNTS)
            insort(self.sizes, key.row_size)
        recent.append((key, cost))
        self.counts[key.row_size] = recent
        if len(self.sizes) > _MOST_SIZES:
            self.sizes.remove(oldest := next(iter(self.counts)))
            del self.counts[oldest]

    def neighbours(self, size: float) -> tuple[float, float]:
        """On either side of it, or the nearest twice."""
        index = min(bisect_left(self.sizes, size), len(self.sizes) - 1)
        above = self.sizes[index]
        return above if above <= size or not index else self.sizes[index - 1], above

    def nearest(self, key: Key) -> Cost:
        below, above = self.neighbours(key.row_size)
        return self.counts[below if key.row_size - below < above - key.row_size else above][-1][1]

    def estimate(self, key: Key) -> Work:
        """On the line between its neighbours, or in proportion to the nearest."""
        below, above = self.neighbours(key.row_size)
        if below < above:
            share = (key.row_size - below) / (above - below)
            weights = {below: 1 - share, above: share}
        else:
            weights = {above: key.row_input / self.counts[above][-1][0].row_input}
        return blend(
            (weight * key.rows / other.rows / len(self.counts[size]), cost.work)
            for size, weight in weights.items()
            for other, cost in self.counts[size]
        )


class CostModel:
    """For one series of steps or calls, on the training thread.

    An answer is exact if its key was counted, or if a confirmed polynomial gives it within the counted sizes.
    Neither is trusted again once two counts of one key have differed.
    """

    def __init__(self, terms: Terms) -> None:
        self.varies = False
        self.is_irregular = False  # the counts of some fingerprint fit no polynomial
        self.depends_on_data = False  # some op's shape does, which may or may not change the work
        self._terms = terms
        self._counts: dict[Key, Cost] = {}
        self._fits: dict[Hashable, Fit] = {}
        self._alike: dict[int | None, _Alike] = {}  # by fingerprint, and under None for all of them
        self._agreements = 0
        self._may_blame_first = True

    def is_learning(self, key: Key | None) -> bool:
        """Whether the counts so far neither confirm nor refute a polynomial for it."""
        fit = key and self._fits.get((key.form, key.fingerprint))
        return len(self._alike) <= _MANY_FINGERPRINTS and not (fit and (fit.is_confirmed or fit.is_refuted))

    def has_counted(self, key: Key) -> bool:
        return key in self._counts

    def predict(self, key: Key, *, any_fingerprint: bool = False) -> Prediction | None:
        """None before the first count. As a step begins, its fingerprint is only a guess."""
        own_fit = self._fits.get((key.form, key.fingerprint))
        is_refuted = own_fit is not None and own_fit.is_refuted
        cost = None if self.varies else self._counts.get(key)
        if cost is not None and (self._agreements >= _AGREEMENTS or not (is_refuted or self.depends_on_data)):
            return Prediction(cost, 0)
        if (alike := self._alike.get(key.fingerprint) or self._alike.get(None)) is None:
            return None
        nearest = alike.nearest(key)
        fitted = None if self.varies else min(self._fitted(key, any_fingerprint), key=_doubt_of, default=None)
        if fitted is not None:
            doubt, amounts = fitted
            moved = amounts.pop(_BYTES, None)
            return Prediction(_scaled(nearest, Work.from_amounts(amounts), moved), doubt)
        below, above = alike.neighbours(key.row_size)
        is_close = is_refuted and cost is None and below <= key.row_size <= above <= _CLOSE_RATIO * below
        return Prediction(_scaled(nearest, alike.estimate(key), None), 1, is_close)

    def learn(self, key: Key, cost: Cost) -> None:
        earlier = self._counts.get(key)
        first = next(iter(self._counts), None) if self._may_blame_first else None
        if earlier is not None and cost.work.has_flops_of(earlier.work):
            self._agreements += 1
            self._may_blame_first &= key != first
        elif earlier is not None and key == first:
            self._forget(key)
            self._add(key, cost)
        elif earlier is not None:
            self.varies = True
        elif not self.varies:
            self._add(key, cost)
            if self.is_irregular and first is not None:
                self._forget(first)
        for fingerprint in (None, key.fingerprint):
            _latest(self._alike, fingerprint, self._alike.get(fingerprint) or _Alike(), _MOST_FITS).add(
                key, cost
            )

    def _add(self, key: Key, cost: Cost) -> None:
        _latest(self._counts, key, cost, _MOST_COUNTS)
        amounts = {**cost.work.amounts, _BYTES: cost.traffic.bytes_moved, _FINGERPRINT: key.fingerprint}
        for name, point, confirmations in self._views(key):
            fit = self._fits.get(name) or Fit(self._terms, confirmations, optional=(_BYTES, _FINGERPRINT))
            _latest(self._fits, name, fit, _MOST_FITS).add(point, amounts)
        self.is_irregular |= self._fits[key.form, key.fingerprint].is_refuted

    def _forget(self, first: Key) -> None:
        """A model's first pass may fill tables that later ones only read. So its count gets the blame, once."""
        others = {key: cost for key, cost in self._counts.items() if key != first}
        self._may_blame_first = self.is_irregular = False
        self._counts, self._fits = {}, {}
        for key, cost in others.items():
            self._add(key, cost)
        for alike in self._alike.values():
            if len(recent := alike.counts.get(first.row_size, deque())) > 1:
                recent.popleft()

    def _views(self, key: Key) -> Iterator[tuple[Hashable, Point, int]]:
        """What the work may follow: the sizes and the fingerprint, the sizes alone, or only the largest tensor."""
        yield (key.form, key.fingerprint), key.sizes, _CONFIRMATIONS
        yield (key.form, None), key.sizes, _CONFIRMATIONS
        if key.largest:
            yield (key.state, len(key.largest), key.fingerprint), key.largest, _CONFIRMATIONS_OF_LARGEST

    def _fitted(self, key: Key, any_fingerprint: bool) -> Iterator[tuple[float, dict[str, float]]]:
        for name, point, _ in self._views(key):
            is_of_all = name == (key.form, None)
            fit = self._fits.get(name)
            if fit is None or (is_of_all and len(self._alike) <= _MANY_FINGERPRINTS):
                continue
            if (amounts := fit.predict(point)) is None:
                continue
            expected = amounts.pop(_FINGERPRINT, None)
            if is_of_all and not (any_fingerprint or self._is_usual(key.fingerprint, expected)):
                continue
            doubt = fit.excess(point)
            yield 0 if key.shows_limits and doubt <= 1 - 1 / _TRUSTED_REACH else doubt, amounts

    def _is_usual(self, fingerprint: int, expected: float | None) -> bool:
        """An unrolled RNN's fingerprint follows its sizes. That of routed experts only stays in a range."""
        if expected is not None:
            return fingerprint == expected
        seen = [each for each in self._alike if each is not None]
        return 2 * min(seen) - max(seen) <= fingerprint <= 2 * max(seen) - min(seen)


def _doubt_of(fitted: tuple[float, object]) -> float:
    return fitted[0]


def _latest(table: dict[Name, Value], name: Name, value: Value, most: int) -> Value:
    """Put it last in the table, and drop the first if there are too many."""
    table.pop(name, None)
    table[name] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value


def _scaled(near: Cost, work: Work, moved: float | None) -> Cost:
    """Without `moved`, more work is taken to read no more bytes, as it reads the same weights."""
    traffic, more_work = near.traffic, work.flops / near.work.flops if near.work.flops else 0
    more_bytes = (
        moved / traffic.bytes_moved if moved is not None and traffic.bytes_moved else min(more_work, 1)
    )
    computing, streaming = traffic.floor_seconds - traffic.memory_seconds, traffic.streaming_seconds
    longer = max(computing * more_work, streaming * more_bytes)
    floor = traffic.floor_seconds and traffic.floor_seconds * longer / max(computing, streaming)
    moved = traffic.bytes_moved * more_bytes if moved is None else moved
    return Cost(work, Traffic(moved, floor, floor - computing * more_work, streaming * more_bytes))
