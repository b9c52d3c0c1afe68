"""Finds the rank that the others of a job wait for."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from mfu_meter.base.quantities import format_seconds
from mfu_meter.explain.traces.analysis import Analysis

_SMALLEST_LEAD = 0.01  # of the trace's length: a rank that costs the others less is not worth a search


class Slowest(NamedTuple):
    rank: int | None
    reason: str  # why it is that rank, or why there is none


def slowest_of(analyses: Sequence[Analysis]) -> Slowest:
    """A collective lasts until the last rank has joined it, so that rank spends the least time in them."""
    ranks = {each.rank for each in analyses}
    if len(analyses) < 2:
        return Slowest(None, "there is only one trace")
    if None in ranks or len(ranks) < len(analyses) or len({each.world_size for each in analyses}) > 1:
        return Slowest(None, "these traces are not different ranks of one job")
    if len({each.profile.steps for each in analyses}) > 1:
        return Slowest(None, "these traces cover different numbers of steps")
    if not all(each.profile.communication_seconds for each in analyses):
        return Slowest(None, "not all of these traces have collectives to wait in")
    slowest, *others = sorted(analyses, key=lambda each: each.profile.communication_seconds)
    lead = (
        median(each.profile.communication_seconds for each in others) - slowest.profile.communication_seconds
    )
    if lead < _SMALLEST_LEAD * slowest.profile.total_seconds:
        return Slowest(None, "all spend about as long in collectives")
    return Slowest(slowest.rank, f"the others spend {format_seconds(lead)} longer in collectives, waiting")
