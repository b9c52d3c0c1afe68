"""Points in a run that a later launch may go back to, and how it finds the one that it has loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import eq

from mfu_meter.goodput.totals import Progress

MOST_POINTS = 48  # in a ledger; between and before them, progress is taken to have been even
_FEWEST_SIGNS, _ALIKE_SHARE = 64, 0.75  # which chance passes less than once in 10,000 times


@dataclass(frozen=True)
class Point:
    """The run's progress at some moment, and what a checkpoint of that moment would restore."""

    kept: Progress = field(default_factory=Progress)
    weights: str | None = None  # digests of a few of them
    updates: float | None = None  # as the optimizer counts them
    schedule: float | None = None  # the scheduler's count, which may be of epochs
    signs: str | None = None  # of some of their values, which outlast rounding and further training


def with_weights(points: Sequence[Point], weights: str | None) -> Progress | None:
    """Of the point with the most digests in common. None also if those have stood still over several points."""
    own = set((weights or "").split())
    shared = [len(own.intersection((each.weights or "").split())) for each in points]
    found = [each.kept for each, count in zip(points, shared, strict=True) if 0 < count == max(shared)]
    return found[-1] if len({each.optimizer_steps for each in found}) == 1 else None


def progress_at(points: Sequence[Point], restored: Point) -> Progress | None:
    """None if nothing that was restored says. A count of 0 does not: a checkpoint may hold only weights."""
    return (
        with_weights(points, restored.weights)
        or _between(points, lambda each: each.updates, restored.updates)
        or _between(points, lambda each: each.schedule, restored.schedule)
        or (Progress() if _are_new(points, restored.signs) else None)
    )


def _are_new(points: Sequence[Point], signs: str | None) -> bool:
    """Whether the weights were drawn anew. About half of their signs then agree with those of any save."""
    saved = [each.signs for each in points if each.signs and each.kept.spend.seconds]
    if not signs or len(signs) < _FEWEST_SIGNS or not saved:
        return False
    return all(
        len(each) == len(signs) and sum(map(eq, each, signs)) < _ALIKE_SHARE * len(signs) for each in saved
    )


def progress_like(points: Sequence[Point], other: Progress) -> Progress | None:
    """This rank's, at the step at which another rank had that progress."""
    if other.optimizer_steps:
        return _between(points, lambda each: each.kept.optimizer_steps, other.optimizer_steps)
    return _between(points, lambda each: each.kept.flops, other.flops)


def updates_at(points: Sequence[Point], kept: Progress) -> float | None:
    """What the optimizer counts at that progress, going by the last point at which its count was read."""
    for point in reversed(points):
        if point.updates is not None:
            return max(point.updates + (kept.optimizer_steps or 0) - (point.kept.optimizer_steps or 0), 0)
    return None


def _between(
    points: Sequence[Point], count_of: Callable[[Point], float | None], count: float | None
) -> Progress | None:
    """Of the points with one count, the first that knows its weights is the save. Otherwise it is the first."""
    known: dict[float | None, Progress] = {}
    for point in sorted(points, key=lambda each: each.weights is None):
        known.setdefault(count_of(point), point.kept)
    counts = [each for each in known if each is not None]
    if not (count and counts):
        return None
    below = max((each for each in counts if each <= count), default=None)
    above = min((each for each in counts if each >= count), default=below)
    if below is None or above is None or below == above:
        return known[above]
    return known[below].plus(known[above].plus(known[below], -1), (count - below) / (above - below))
