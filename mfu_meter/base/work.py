"""The cost records: what an op or a whole step makes a device compute, and what it makes it move."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# Two counts this close are of the same work. It is a tenth of the share that may be estimated in an exact count.
_SAME_WITHIN = 1e-4
_SCALARS = ("recomputed_flops", "checkpointed_flops")


@dataclass(frozen=True)
class Work:
    """It adds and scales through `blend`, so whatever is counted here is also averaged and fitted."""

    flops_by_precision: Mapping[str, float] = field(default_factory=dict)  # model FLOPs
    recomputed_flops: float = 0  # computed a second time, and so no model FLOPs
    checkpointed_flops: float = 0  # the part of the above that activation checkpointing causes

    @property
    def flops(self) -> float:
        return sum(self.flops_by_precision.values())

    @property
    def amounts(self) -> dict[str, float]:
        """Every number that is not zero, under its precision or its field's name, for arithmetic on them all."""
        amounts = {**self.flops_by_precision, **{name: getattr(self, name) for name in _SCALARS}}
        return {name: amount for name, amount in amounts.items() if amount}

    @staticmethod
    def from_amounts(amounts: Mapping[str, float]) -> Work:
        by_precision = {name: amount for name, amount in amounts.items() if amount and name not in _SCALARS}
        return Work(by_precision, **{name: amounts.get(name, 0) for name in _SCALARS})

    @property
    def is_possible(self) -> bool:
        """An extrapolation can give an amount below zero."""
        return min(self.amounts.values(), default=0) >= 0

    def as_checkpointed(self) -> Work:
        """The same work, when a checkpoint runs it again during backward."""
        return Work({}, self.flops, self.flops)

    def has_flops_of(self, other: Work) -> bool:
        slack = _SAME_WITHIN * max(self.flops, other.flops)
        mine, theirs = self.amounts, other.amounts
        return all(
            math.isclose(mine.get(name, 0), theirs.get(name, 0), abs_tol=slack) for name in {*mine, *theirs}
        )


def blend(weighted: Iterable[tuple[float, Work]]) -> Work:
    """The weighted sum."""
    amounts: dict[str, float] = defaultdict(int)
    for weight, work in weighted:
        for name, amount in work.amounts.items():
            amounts[name] += weight * amount
    return Work.from_amounts(amounts)


def total(works: Iterable[Work]) -> Work:
    return blend((1, work) for work in works)


def mean(works: Iterable[Work]) -> Work:
    """Divided last, so that the mean of equal whole numbers is exact."""
    works = list(works)
    whole = total(works)
    return Work.from_amounts({name: n / len(works) for name, n in whole.amounts.items()})


class Traffic(NamedTuple):
    """The least that some ops move to and from device memory, and the least time that they can take.

    It is kept apart from `Work`, because it may differ between steps whose FLOPs are exactly the same. The
    seconds are 0 where the device's peak or bandwidth is unknown.
    """

    bytes_moved: float = 0
    floor_seconds: float = 0  # the sum over ops of the longer of their compute time and their transfer time
    memory_seconds: float = 0  # the part of the floor that is not compute time, without the optimizer's
    streaming_seconds: float = 0  # the transfer time of matmuls, convolutions and attention

    def plus(self, other: Traffic, times: float = 1) -> Traffic:
        return Traffic(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))
