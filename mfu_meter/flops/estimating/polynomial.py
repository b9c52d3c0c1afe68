"""Fits work exactly to the sizes that vary between batches, such as b s^2 and b s for batch b and length s."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from itertools import product
from operator import mul, sub

Point = tuple[int, ...]  # all the sizes of a batch's tensors, in a row
Amounts = Mapping[str, float]
# From the positions of the sizes that vary to each term's powers of them. It gives no term if too many vary.
Terms = Callable[[Sequence[int]], list[tuple[int, ...]]]

_MOST_POINTS = 64  # a fit that these have not settled is given up, since each new point solves it again


def terms_of_step(variables: Sequence[int]) -> list[tuple[int, ...]]:
    """Attention is quadratic in length, times the batch size. An encoder-decoder has two lengths."""
    powers = product(range(3), repeat=len(variables)) if len(variables) <= 3 else iter(())
    return sorted((each for each in powers if sum(each) <= 3), key=sum)


def terms_of_call(rows_power: int, lengths_power: int, variables: Sequence[int]) -> list[tuple[int, ...]]:
    """The first size is the rows. The others are lengths, whose powers add up to at most `lengths_power`."""
    rows = int(0 in variables)
    ranges = [range(rows_power + 1)] * rows + [range(lengths_power + 1)] * (len(variables) - rows)
    powers = product(*ranges) if len(variables) <= 6 else iter(())
    return sorted((each for each in powers if sum(each[rows:]) <= lengths_power), key=sum)


class Fit:
    """It answers only where the counts pin the answer down, and only once spare counts have agreed with it.

    A count is some amounts by name, and each name gets a polynomial. One that none fits refutes the whole, unless
    it is `optional`: then it is only left out of the answers.
    """

    def __init__(self, terms: Terms, confirmations: int, optional: Collection[str] = ()) -> None:
        self.is_confirmed = self.is_refuted = False
        self._all_terms, self._confirmations, self._optional = terms, confirmations, optional
        self._counts: list[tuple[Point, Amounts]] = []
        self._lowest: Point = ()
        self._highest: Point = ()

    def add(self, point: Point, amounts: Amounts) -> None:
        if self.is_refuted:
            return
        self._lowest = tuple(map(min, point, self._lowest or point))
        self._highest = tuple(map(max, point, self._highest or point))
        predicted = self.predict(point)
        if predicted is not None and all(
            predicted.get(name, 0) == amounts.get(name, 0)
            for name in {*predicted, *amounts}
            if name in predicted or name not in self._optional
        ):
            return
        self._counts.append((point, amounts))
        self.is_refuted = len(self._counts) > _MOST_POINTS or not self._solve()
        self.is_confirmed &= not self.is_refuted

    def predict(self, point: Point) -> dict[str, float] | None:
        if not self.is_confirmed:
            return None
        moves = list(map(sub, point, self._counts[0][0]))
        if moves != [0 if leader is None else moves[leader] for leader in self._leaders]:
            return None  # a size has moved in a way that none of the counts did
        terms = self._terms(point)
        if any(sum(map(mul, terms, direction)) for direction in self._null_space):
            return None  # polynomials that fit the counts equally well disagree here
        amounts = {
            name: sum(map(mul, terms, weights)) / scale for name, (weights, scale) in self._fits.items()
        }
        return amounts if min(amounts.values(), default=0) >= 0 else None

    def excess(self, point: Point) -> float:
        """The share of a size that lies outside the counted ones, where a model may crop or pad its input."""
        outside = (
            max(size - high, low - size) / max(abs(size), abs(low), 1)
            for size, low, high in zip(point, self._lowest, self._highest, strict=True)
            if not low <= size <= high
        )
        return min(max(outside, default=0), 1)

    def _terms(self, point: Point) -> list[int]:
        sizes = [point[index] for index in self._variables]
        return [math.prod(map(pow, sizes, powers)) for powers in self._powers]

    def _solve(self) -> bool:
        """Gauss-Jordan elimination in exact arithmetic. A row is one count's terms, and then its amounts."""
        # Sizes that move together (ids and their mask, inputs and shifted labels) are one variable. For each
        # size, this has the position of the first that moves as it does, or None if it has never moved.
        moves: dict[Point, int] = {}
        self._leaders = [
            moves.setdefault(move, index) if any(move) else None
            for index, column in enumerate(zip(*(point for point, _ in self._counts), strict=True))
            for move in [tuple(size - column[0] for size in column)]
        ]
        self._variables = list(moves.values())
        self._powers = self._all_terms(self._variables)
        if len(self._counts) <= self._confirmations or not self._powers:
            return bool(self._powers)
        width, names = len(self._powers), sorted({name for _, amounts in self._counts for name in amounts})
        unfit: set[str] = set()
        rows: dict[int, list[Fraction]] = {}  # by the column of the row's leading 1
        for point, amounts in self._counts:
            row = [Fraction(n) for n in (*self._terms(point), *(amounts.get(name, 0) for name in names))]
            for column, other in rows.items():
                row = _minus(row, row[column], other)
            pivot = next((column for column in range(width) if row[column]), None)
            if pivot is None:  # the earlier counts predict this one, rightly or not
                unfit.update(name for name, left in zip(names, row[width:], strict=True) if left)
                continue
            row = [value / row[pivot] for value in row]
            rows = {column: _minus(other, other[pivot], row) for column, other in rows.items()} | {pivot: row}
        self.is_confirmed = len(self._counts) - len(rows) >= self._confirmations

        def solved(index: int) -> list[Fraction]:
            return [rows[pivot][index] if pivot in rows else Fraction(0) for pivot in range(width)]

        self._fits = {
            name: _as_integers(solved(width + index)) for index, name in enumerate(names) if name not in unfit
        }
        self._null_space = [
            _as_integers([value - (index == free) for index, value in enumerate(solved(free))])[0]
            for free in range(width)
            if free not in rows
        ]
        return unfit.issubset(self._optional)


def _minus(row: Sequence[Fraction], times: Fraction, other: Sequence[Fraction]) -> list[Fraction]:
    return [a - times * b for a, b in zip(row, other, strict=True)] if times else list(row)


def _as_integers(values: Sequence[Fraction]) -> tuple[list[int], int]:
    """Numerators over one denominator, which are far quicker to multiply than fractions."""
    scale = math.lcm(*(value.denominator for value in values))
    return [int(value * scale) for value in values], scale
