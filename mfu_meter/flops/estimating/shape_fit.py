"""Predicts the work at a batch shape that was never counted, from shapes that were."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import product
from operator import mul

from mfu_meter.base.work import Work, blend
from mfu_meter.flops.batches import Signature, sizes_in

_MOST_VARIABLES = 3
_CONFIRMATIONS = 2
_AGREEMENTS = 5
_CLOSE_ENOUGH = 1.25


class Polynomial:
    """An exact fit of FLOPs to the sizes that vary, such as b s^2 and b s for batch b and length s.

    It answers only where the counts pin the answer down, and only once two more counts than were needed
    have agreed with it.
    """

    def __init__(self, counts: Mapping[tuple[int, ...], Work]) -> None:
        self._points = list(counts)
        self._origin = self._points[0]
        # Sizes that move together (ids and their mask, inputs and shifted labels) are one variable.
        moves: dict[tuple[int, ...], int] = {}
        self._leaders = [
            moves.setdefault(move, index) if any(move) else None
            for index, column in enumerate(zip(*self._points, strict=True))
            for move in [tuple(size - column[0] for size in column)]
        ]
        self._variables = list(moves.values())
        self._keys = sorted({key for work in counts.values() for key in work.amounts})
        self.confirmed = False
        self.refuted = len(self._variables) > _MOST_VARIABLES
        if not self.refuted:
            powers = product(range(3), repeat=len(self._variables))
            self._powers = sorted((each for each in powers if sum(each) <= 3), key=sum)
            self._solve(counts)

    def covers(self, point: tuple[int, ...]) -> bool:
        """Outside the counted range a model may do anything, such as truncate its input."""
        return all(
            min(seen[index] for seen in self._points)
            <= point[index]
            <= max(seen[index] for seen in self._points)
            for index in self._variables
        )

    def predict(self, point: tuple[int, ...]) -> Work | None:
        if not self.confirmed:
            return None
        moves = [size - start for size, start in zip(point, self._origin, strict=True)]
        if moves != [0 if leader is None else moves[leader] for leader in self._leaders]:
            return None
        terms = self._terms(point)
        if any(sum(map(mul, terms, direction)) for direction in self._undetermined):
            return None
        parts = {key: sum(map(mul, terms, weights)) / scale for key, (weights, scale) in self._fits.items()}
        work = Work.from_amounts(parts)
        return work if work.is_possible else None

    def _terms(self, point: tuple[int, ...]) -> list[int]:
        sizes = [point[index] for index in self._variables]
        return [math.prod(map(pow, sizes, powers)) for powers in self._powers]

    def _solve(self, counts: Mapping[tuple[int, ...], Work]) -> None:
        """Gauss-Jordan elimination in exact arithmetic, one count at a time."""
        width = len(self._powers)
        rows: dict[int, list[Fraction]] = {}  # by the column of the row's leading 1
        for point, work in counts.items():
            row = [
                Fraction(n) for n in (*self._terms(point), *(work.amounts.get(key, 0) for key in self._keys))
            ]
            for column, other in rows.items():
                row = _minus(row, row[column], other)
            lead = next((column for column, value in enumerate(row) if value), None)
            if lead is None:
                continue
            if lead >= width:
                self.refuted = True
                return
            row = [value / row[lead] for value in row]
            rows = {column: _minus(other, other[lead], row) for column, other in rows.items()} | {lead: row}
        self.confirmed = len(counts) - len(rows) >= _CONFIRMATIONS

        def solved(index: int) -> list[Fraction]:
            return [rows[lead][index] if lead in rows else Fraction(0) for lead in range(width)]

        self._fits = {key: _integers(solved(width + index)) for index, key in enumerate(self._keys)}
        self._undetermined = [
            _integers([value - (index == free) for index, value in enumerate(solved(free))])[0]
            for free in range(width)
            if free not in rows
        ]


def _minus(row: Sequence[Fraction], times: Fraction, other: Sequence[Fraction]) -> list[Fraction]:
    return [a - times * b for a, b in zip(row, other, strict=True)] if times else list(row)


def _integers(values: Sequence[Fraction]) -> tuple[list[int], int]:
    scale = math.lcm(*(value.denominator for value in values))
    return [int(value * scale) for value in values], scale


class ShapeModel:
    """Counts by signature, and what can be said between them."""

    def __init__(self, counts: Mapping[Signature, Work]) -> None:
        self._counts = counts
        self._polynomials: dict[object, Polynomial | None] = {}

    def exact(self, signature: Signature) -> Work | None:
        if signature in self._counts:
            return self._counts[signature]
        polynomial, point = self._polynomial(signature)
        fitted = polynomial.predict(point) if polynomial and polynomial.covers(point) else None
        is_settled = len(self._counts) - len(self._by_largest) >= _AGREEMENTS
        return fitted or (self._by_largest.get(_largest(signature)) if is_settled else None)

    def may_be_known(self, signature: Signature) -> bool:
        """Whether more counts could make this signature exact."""
        return not self.is_refuted(signature) or _largest(signature) in self._by_largest

    def is_refuted(self, signature: Signature) -> bool:
        polynomial, _ = self._polynomial(signature)
        return polynomial is not None and polynomial.refuted

    def has_close_neighbours(self, signature: Signature) -> bool:
        below, above = self._neighbours(_extent(signature)[1])
        return below is not None and above is not None and above <= _CLOSE_ENOUGH * below

    def estimate(self, signature: Signature) -> Work:
        """The best that can be said where nothing is exact."""
        polynomial, point = self._polynomial(signature)
        if polynomial and (extrapolated := polynomial.predict(point)):
            return extrapolated
        rows, size = _extent(signature)
        below, above = self._neighbours(size)
        if below is not None and above is not None and below < above:
            share = (size - below) / (above - below)
            return blend([(rows * (1 - share), self._per_row[below]), (rows * share, self._per_row[above])])
        nearest = min(self._per_row, key=lambda other: abs(other - size))
        return blend([(rows * size / nearest, self._per_row[nearest])])

    @cached_property
    def _by_largest(self) -> dict[tuple[int, ...], Work]:
        """Where only the largest tensor has mattered, as with images beside any number of boxes."""
        groups: dict[tuple[int, ...], list[Work]] = {}
        for signature, work in self._counts.items():
            groups.setdefault(_largest(signature), []).append(work)
        agree = all(work.amounts == group[0].amounts for group in groups.values() for work in group)
        return {shape: group[0] for shape, group in groups.items()} if agree else {}

    @cached_property
    def _per_row(self) -> dict[float, Work]:
        """The mean work of one row of a batch, by the number of values in that row."""
        groups: dict[float, list[tuple[int, Work]]] = {}
        for signature, work in self._counts.items():
            rows, size = _extent(signature)
            groups.setdefault(size, []).append((rows, work))
        return {
            size: blend((1 / rows / len(group), work) for rows, work in group)
            for size, group in groups.items()
        }

    def _neighbours(self, size: float) -> tuple[float | None, float | None]:
        return (
            max((other for other in self._per_row if other <= size), default=None),
            min((other for other in self._per_row if other >= size), default=None),
        )

    def _polynomial(self, signature: Signature) -> tuple[Polynomial | None, tuple[int, ...]]:
        form, point = _split(signature)
        if form not in self._polynomials:
            alike = {
                at: work
                for other, work in self._counts.items()
                for kind, at in [_split(other)]
                if kind == form
            }
            if not alike:
                return None, point
            self._polynomials[form] = Polynomial(alike)
        return self._polynomials[form], point


def _split(signature: Signature) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A signature's form (each tensor's rank), and all of its sizes in a row."""
    shapes = sizes_in(signature)
    return tuple(map(len, shapes)), tuple(size for shape in shapes for size in shape)


def _largest(signature: Signature) -> tuple[int, ...]:
    return max(sizes_in(signature), key=math.prod, default=())


def _extent(signature: Signature) -> tuple[int, float]:
    """The batch's rows, and its values per row."""
    shapes, largest = sizes_in(signature), _largest(signature)
    rows = max(largest[0], 1) if largest else 1
    return rows, max(sum(map(math.prod, shapes)), 1) / rows
