"""Joins counted steps' work and sampled steps' times into one table of modules, for the run's mean step.

Steps may differ, as by their lengths or under accumulation, and few are seen. So those that were seen are weighted
to have the mean step's FLOPs and its share of an update. That is exact where there are two kinds of step.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

from mfu_meter.base.breakdown import BETWEEN_STEPS, OUTSIDE, OUTSIDE_NAME, UPDATE, ModuleKey, ModuleRow, added
from mfu_meter.base.work import Traffic
from mfu_meter.explain.module_timer import Lap
from mfu_meter.flops.estimating.traffic_samples import ModuleWork, TrafficSample, TrafficSamples
from mfu_meter.timing.phases import OPTIMIZER_PART
from mfu_meter.timing.sums import Sums, ratio
from mfu_meter.timing.timeline import Lead

# Each rank's file holds the table. Named children, such as a recommender's tables, can run to thousands.
_MOST_ROWS = 200
_OTHERS = ModuleKey("(others)", "")
_STALE_GROWTH = 1.01  # the table is made again once the run is this much longer, since the means have moved


@dataclass(frozen=True, eq=False)
class TimeSample:
    flops: float  # the step's, or 0 if they are unknown
    updates: bool
    seconds: Mapping[Lap, float]
    compiled: Collection[ModuleKey]


class ModuleTable:
    """For any thread. It is read at each scrape, so it keeps its rows for as long as they hold."""

    def __init__(self, traffic: TrafficSamples) -> None:
        self._traffic = traffic
        # The counts, samples and number of steps that the rows are from, and then the rows.
        self._kept: tuple[object, object, int, tuple[ModuleRow, ...]] = ((), (), 0, ())

    def rows(
        self, samples: Sequence[TimeSample], sums: Sums, leads: Mapping[str, Lead]
    ) -> tuple[ModuleRow, ...]:
        """Empty if no module was seen."""
        counts = self._traffic.latest
        has_modules = samples or any(key.name != OUTSIDE_NAME for count in counts for key in count.modules)
        old_counts, old_samples, steps, rows = self._kept
        if has_modules and (
            old_counts is not counts or old_samples is not samples or sums.steps > _STALE_GROWTH * steps
        ):
            rows = _rows(counts, self._traffic.update, samples, sums, leads)
            self._kept = counts, samples, sums.steps, rows
        return rows


def _rows(
    counts: Sequence[TrafficSample],
    update: Traffic | None,
    samples: Sequence[TimeSample],
    sums: Sums,
    leads: Mapping[str, Lead],
) -> tuple[ModuleRow, ...]:
    own_flops = (sums.model_flops or 0) - sum(lead.flops for lead in leads.values())
    flops = ratio(own_flops, sums.steps - sums.unknown_steps) or (counts[-1].flops if counts else 0)
    updates = min(ratio(sums.optimizer_steps, sums.steps) or 0, 1)
    work, seconds = _mean_work(counts, flops), _mean_seconds(samples, flops, updates)
    if update is not None and update.bytes_moved:
        work[UPDATE] = ModuleWork(0, Traffic().plus(update, updates))
    if samples and Lap(UPDATE, False) not in seconds and sums.part_seconds[OPTIMIZER_PART]:
        # No sampled step had an update.
        seconds[Lap(UPDATE, False)] = sums.part_seconds[OPTIMIZER_PART] / sums.split_steps
    for model, lead in leads.items():
        key = ModuleKey(model, model) if model else BETWEEN_STEPS
        work[key] = ModuleWork(
            lead.flops / max(sums.steps, 1), Traffic().plus(lead.traffic, 1 / max(sums.steps, 1))
        )
        if samples and sums.timed_steps:
            seconds[Lap(key, False)] = lead.timed_seconds / sums.timed_steps
    timed, compiled = {lap.row for lap in seconds}, {key for each in samples for key in each.compiled}
    has_floor = any(traffic.floor_seconds for _, traffic in work.values())
    rows = [
        ModuleRow(
            *key,
            model_flops=own.model_flops if counts else None,
            bytes_moved=own.traffic.bytes_moved if counts else None,
            floor_seconds=own.traffic.floor_seconds if has_floor else None,
            forward_seconds=seconds.get(Lap(key, False), 0) if key in timed else None,
            backward_seconds=seconds.get(Lap(key, True), 0) if key in timed else None,
            is_compiled=key in compiled and key.name != OUTSIDE_NAME,
            is_loss=bool(counts) and key in counts[-1].losses,
        )
        for key in {*work, *timed, OUTSIDE}
        for own in [work.get(key, ModuleWork(0, Traffic()))]
    ]
    rows.sort(
        key=lambda row: (-(row.seconds or 0), -(row.floor_seconds or 0), -(row.model_flops or 0), row.key)
    )
    return tuple(rows) if len(rows) <= _MOST_ROWS else (*rows[:_MOST_ROWS], added(_OTHERS, rows[_MOST_ROWS:]))


def _mean_work(counts: Sequence[TrafficSample], flops: float) -> dict[ModuleKey, ModuleWork]:
    """Between the counts on either side of `flops`, or in proportion to the nearest. The latest of equals is taken."""
    nearest = sorted(counts, key=lambda count: (abs(count.flops - flops), -count.number))
    nearest = [each for each in nearest if each.flops] or nearest
    if not nearest or not nearest[0].flops or math.isclose(nearest[0].flops, flops):
        return dict(nearest[0].modules) if nearest else {}
    near = nearest[0]
    far = next((each for each in nearest if (each.flops > flops) != (near.flops > flops)), None)
    share = (flops - near.flops) / (far.flops - near.flops) if far else 0
    work: dict[ModuleKey, ModuleWork] = {}
    for weight, count in [(1 - share, near), (share, far)] if far else [(flops / near.flops, near)]:
        for key, own in count.modules.items():
            before = work.get(key, ModuleWork(0, Traffic()))
            work[key] = ModuleWork(
                before.model_flops + weight * own.model_flops, before.traffic.plus(own.traffic, weight)
            )
    return work


def _mean_seconds(samples: Sequence[TimeSample], flops: float, updates: float) -> dict[Lap, float]:
    """Each lap's median in each group of like steps, so that a pause in one sample blames no module."""
    updating, others = ([each for each in samples if each.updates == kind] for kind in (True, False))
    kinds = [(updates, updating), (1 - updates, others)] if updating and others else [(1, samples)]
    seconds: dict[Lap, float] = {}
    for weight, alike in kinds:
        for share, group in _on_either_side(alike, flops):
            for lap in {lap for each in group for lap in each.seconds}:
                usual = median_low([each.seconds.get(lap, 0) for each in group])
                seconds[lap] = seconds.get(lap, 0) + weight * share * usual
    return seconds


def _on_either_side(samples: Sequence[TimeSample], flops: float) -> list[tuple[float, Sequence[TimeSample]]]:
    """The smaller and the larger steps, with the weights that give these FLOPs."""
    smaller, larger = ([each for each in samples if (each.flops > flops) == kind] for kind in (False, True))
    if not smaller or not larger:
        return [(1, samples)]
    low, high = (fmean(each.flops for each in group) for group in (smaller, larger))
    share = (flops - low) / (high - low)
    return [(1 - share, smaller), (share, larger)]
