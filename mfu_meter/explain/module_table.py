"""Joins a counted step's work and some sampled steps' times into one table of modules."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from mfu_meter.base.breakdown import OUTSIDE, OUTSIDE_NAME, UPDATE, ModuleKey, ModuleRow, added
from mfu_meter.base.work import Traffic
from mfu_meter.explain.module_timer import Lap
from mfu_meter.flops.estimating.traffic_samples import TrafficSample, TrafficSamples
from mfu_meter.timing.phases import OPTIMIZER_PART
from mfu_meter.timing.sums import Sums, ratio

# Each rank's file holds the table. Named children, such as a recommender's tables, can run to thousands.
_MOST_ROWS = 200
_OTHERS = ModuleKey("(others)", "")


class TimeSample(NamedTuple):
    flops: float | None  # the step's
    seconds: Mapping[Lap, float]
    compiled: Collection[ModuleKey]


class ModuleTable:
    """For any thread. It is read at each scrape, so it keeps its rows until a count or a sample is added."""

    def __init__(self, traffic: TrafficSamples) -> None:
        self._traffic = traffic
        self._kept: tuple[object, object, list[ModuleRow]] = (
            (),
            (),
            [],
        )  # the rows, after what they are from

    def rows(self, samples: Sequence[TimeSample], sums: Sums) -> tuple[ModuleRow, ...]:
        """Empty if no module was seen."""
        counts = self._traffic.latest
        if not samples and not any(
            key.name != OUTSIDE_NAME for count in counts[-1:] for key in count.modules
        ):
            return ()
        old_counts, old_samples, rows = self._kept
        if old_counts is not counts or old_samples is not samples:
            rows = _rows_of_passes(counts, alike(samples))
            self._kept = counts, samples, rows
        update = _row_of_update(self._traffic.update, sums, is_timed=bool(samples))
        return (*rows, update) if update else tuple(rows)


def alike(samples: Sequence[TimeSample]) -> Sequence[TimeSample]:
    """Those with the commonest FLOPs, so that a short last batch or a GAN's other step does not mix in.

    Where shapes vary freely no two are alike, and all are taken.
    """
    flops, times = max(
        Counter(each.flops for each in reversed(samples)).items(), key=lambda pair: pair[1], default=(0, 0)
    )
    return [each for each in samples if each.flops == flops] if times > 1 else samples


def _rows_of_passes(counts: Sequence[TrafficSample], samples: Sequence[TimeSample]) -> list[ModuleRow]:
    """For one step, without its update. A row's time is its median, so a pause in one sample blames no module."""
    typical = median_low([each.flops for each in samples if each.flops] or [0])
    count = min(reversed(counts), key=lambda each: abs(each.flops - typical) if typical else 0, default=None)
    scale = typical / count.flops if count and typical and typical != count.flops else 1
    timed = dict.fromkeys(lap.row for each in samples for lap in each.seconds)
    compiled = {key for each in samples for key in each.compiled}

    def seconds(key: ModuleKey, is_backward: bool) -> float | None:
        lap = Lap(key, is_backward)
        return median_low([each.seconds.get(lap, 0) for each in samples]) if key in timed else None

    rows = []
    for key in {**(count.modules if count else {}), **timed, OUTSIDE: None}.keys() - {UPDATE}:
        flops, traffic = count.modules.get(key, (0, Traffic())) if count else (0, Traffic())
        rows.append(
            ModuleRow(
                *key,
                model_flops=scale * flops if count else None,
                bytes_moved=scale * traffic.bytes_moved if count else None,
                floor_seconds=scale * traffic.floor_seconds
                if count and count.traffic.floor_seconds
                else None,
                forward_seconds=seconds(key, False),
                backward_seconds=seconds(key, True),
                is_compiled=key in compiled and key != OUTSIDE,
            )
        )
    rows.sort(
        key=lambda row: (-(row.seconds or 0), -(row.floor_seconds or 0), -(row.model_flops or 0), row.key)
    )
    return rows if len(rows) <= _MOST_ROWS else [*rows[:_MOST_ROWS], added(_OTHERS, rows[_MOST_ROWS:])]


def _row_of_update(update: Traffic | None, sums: Sums, *, is_timed: bool) -> ModuleRow | None:
    """The mean step's share of an update. Few sampled steps may have one, so its time is that of all split steps."""
    share = min(ratio(sums.optimizer_steps, sums.steps) or 0, 1)
    seconds = ratio(sums.part_seconds[OPTIMIZER_PART], sums.split_steps) if is_timed else None
    if not seconds and not (update and update.bytes_moved):
        return None
    return ModuleRow(
        *UPDATE,
        model_flops=None if update is None else 0,
        bytes_moved=None if update is None else share * update.bytes_moved,
        floor_seconds=share * update.floor_seconds if update and update.floor_seconds else None,
        forward_seconds=seconds,
        backward_seconds=None if seconds is None else 0,
    )
