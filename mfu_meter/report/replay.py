"""Replays a job's sampled updates with one difference between its ranks removed, to see what that would save.

Ranks meet at the end of backward, so each update lasts as long as its latest rank takes to get there.
"""

from collections.abc import Sequence
from functools import cached_property
from operator import add, sub
from statistics import fmean, linear_regression, median, median_low, pstdev

from mfu_meter.base.breakdown import GRADIENT_SYNC, PIPELINE_BUBBLE, UPDATE
from mfu_meter.snapshot import Details
from mfu_meter.timing.cycles import Cycle, unpacked

Table = list[list[float]]  # by update, and then by rank

FEWEST_UPDATES = 10
OUTSIDE_PASSES = (GRADIENT_SYNC, PIPELINE_BUBBLE, UPDATE)  # rows of the table of modules
_NOTABLE_COLLECTION = 0.02  # of an update's time
_MOST_BACKWARD = 3  # times forward, as with activation checkpointing


class Replay:
    """Each saving is a share of the sampled updates' time."""

    def __init__(self, ranks: Sequence[Details]) -> None:
        self.ranks = ranks
        by_step = [unpacked(rank.cycles) for rank in ranks]
        shared = sorted(set.intersection(*map(set, by_step))) if by_step else []
        self._all: list[list[Cycle]] = [[each[step] for each in by_step] for step in shared]
        calm = [row for row in self._all if all(_is_calm(each) for each in row)]
        self.updates = calm if len(calm) >= max(FEWEST_UPDATES, len(shared) / 4) else self._all
        self.is_usable = len(self.updates) >= FEWEST_UPDATES and self._seconds(self.updates) > 0

    def table(self, field: str) -> Table:
        index = Cycle._fields.index(field)
        return [[each[index] for each in row] for row in self.updates]

    def means(self, table: Table) -> list[float]:
        """By rank."""
        return list(map(fmean, zip(*table, strict=True)))

    @cached_property
    def before(self) -> Table:
        return self.table("before")

    @cached_property
    def forward(self) -> Table:
        """Without the wait for another rank's batch, which is in it where forward has collectives, as under FSDP."""
        forward = self.table("forward")
        arrivals = [list(map(add, *rows)) for rows in zip(self.before, forward, strict=True)]
        if _spread(arrivals) >= _spread(self.before) / 2:
            return forward
        return [
            [max(each - latest, 0) for each in row]
            for row, latest in zip(arrivals, map(max, self.before), strict=True)
        ]

    @cached_property
    def are_in_step(self) -> bool:
        """Whether the ranks wait for each other at all."""
        return _spread(self.table("seconds")) < _spread(self.forward) / 2 + _spread(self.before) / 2

    def saving(self, before: Table | None = None, forward: Table | None = None) -> float:
        """With these in place of the measured times."""
        saved = self._latest(self.before, self.forward) - self._latest(
            before or self.before, forward or self.forward
        )
        return max(saved, 0) / self._seconds(self.updates)

    def collection_seconds(self) -> list[float]:
        """What garbage collection added to each update. While a device has work queued, a pause costs nothing."""
        typical = median(min(each.seconds - each.collecting for each in row) for row in self._all)
        worst = (max(row, key=lambda each: each.collecting) for row in self._all)
        return [min(each.collecting, max(each.seconds - typical, 0)) for each in worst]

    @property
    def update_seconds(self) -> float:
        return self._seconds(self._all) / len(self._all)

    @cached_property
    def _backward_share(self) -> float:
        """How much longer backward takes for each second more in forward. Only the latest rank's holds no wait."""
        latest = [max(row, key=lambda each: each.before + each.forward) for row in self.updates]
        points = [(each.forward, each.backward) for each in latest]
        if pstdev(forward for forward, _ in points) < 0.1 * fmean(forward for forward, _ in points):
            points = [each for each in map(_by_modules, self.ranks) if each]
        forwards = [forward for forward, _ in points]
        if len(points) > 1 and pstdev(forwards) > 0.1 * fmean(forwards):
            share = linear_regression(forwards, [backward for _, backward in points]).slope
        else:
            share = sum(each.backward for each in latest) / (sum(each.forward for each in latest) or 1)
        # The others wait for at most as long as they spend in backward.
        waited = sum(max(each.backward for each in row) for row in self.updates)
        return min(max(share, 0), _MOST_BACKWARD, max(waited / (_spread(self.forward) or 1) - 1, 0))

    def _latest(self, before: Table, forward: Table) -> float:
        times = 1 + self._backward_share
        rows = zip(before, forward, strict=True)
        return sum(max(map(add, waits, (times * each for each in passes))) for waits, passes in rows)

    @staticmethod
    def _seconds(updates: list[list[Cycle]]) -> float:
        return sum(max(each.seconds for each in row) for row in updates)


def capped_at_median(table: Table) -> Table:
    return [
        [min(each, usual) for each in row] for row, usual in zip(table, map(median_low, table), strict=True)
    ]


def evened(table: Table) -> Table:
    return [[fmean(row)] * len(row) for row in table]


def _spread(table: Table) -> float:
    return float(sum(map(sub, map(max, table), map(min, table))))


def _is_calm(cycle: Cycle) -> bool:
    return cycle.collecting <= _NOTABLE_COLLECTION * cycle.seconds


def _by_modules(rank: Details) -> tuple[float, float] | None:
    """Forward and backward in the steps that were timed by module, which leaves out the wait for other ranks."""
    rows = [row for row in rank.modules if row.key not in OUTSIDE_PASSES and row.seconds]
    forward, backward = (
        sum(getattr(row, name) or 0 for row in rows) for name in ("forward_seconds", "backward_seconds")
    )
    return (forward, backward) if rows else None
