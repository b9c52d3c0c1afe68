"""Judges the table of modules: which row takes more time than its work should, and whether that can be trusted."""

from typing import NamedTuple

from mfu_meter.base.breakdown import ModuleKey
from mfu_meter.report.finding import FEWEST_SAMPLES
from mfu_meter.report.job import Job
from mfu_meter.report.modules import ModuleLine
from mfu_meter.timing.sums import ratio

# The thresholds are judgements, not measurements.
# Published speeds lie above a third of their ceilings, so a floor of that share accounts for a time.
_NEAR_FLOOR_SHARE = 1 / 3
# Lower for ops without FLOPs. On a CPU, those that must allocate large results reached a tenth of the bandwidth, and
# less on a busy host. So a row that moves its share of the step's bytes needs still less.
_NEAR_FLOOR_SHARE_OF_ELEMENTWISE, _NEAR_FLOOR_SHARE_OF_BUSIEST = 0.1, 0.03
# Than the other modules with FLOPs, each against its floor. Their shapes alone explain less.
_TIMES_SLOWER = 5
# The most that the others are taken to need, since small ones are far above their floors.
_USUAL_TIMES_FLOOR = 3


class Excess(NamedTuple):
    line: ModuleLine
    share: float  # of the mean step


def has_samples(job: Job) -> bool:
    return max(rank.sampled_steps for rank in job.ranks) >= FEWEST_SAMPLES


def share_of(job: Job, line: ModuleLine) -> float:
    """Of the mean step. Sampled steps may be longer or shorter than that, so it is the less of the two readings."""
    return min(line.time_share or 0, ratio(line.row.seconds or 0, job.step_seconds or 0) or 0)


def share_of_rows(job: Job, *keys: ModuleKey) -> float:
    return sum(share_of(job, line) for line in job.module_lines if line.row.key in keys)


def costliest_module(job: Job) -> Excess | None:
    """None where FLOPs may be hidden, since their module would seem to do nothing with its time."""
    lines = [line for line in job.module_lines if line.is_module and line.flops_share is not None]
    excesses = (Excess(line, _excess(job, line)) for line in lines if line.time_share)
    worst = max(excesses, key=lambda each: each.share, default=None)
    return worst if worst and worst.share > 0 and not job.uncounted_ops else None


def is_near_floor(line: ModuleLine) -> bool:
    moves_its_share = (line.bytes_share or 0) >= (line.time_share or 0) * 3 / 4
    elementwise = _NEAR_FLOOR_SHARE_OF_BUSIEST if moves_its_share else _NEAR_FLOOR_SHARE_OF_ELEMENTWISE
    least = _NEAR_FLOOR_SHARE if line.has_flops else elementwise
    return (line.row.floor_seconds or 0) >= least * (line.row.seconds or 0)


def shares_of(line: ModuleLine) -> str:
    """As in "31% of the step for none of its FLOPs"."""
    flops = f"{line.flops_share:.0%}" if line.has_flops else "almost none" if line.flops_share else "none"
    return f"{line.time_share:.0%} of the step for {flops} of its FLOPs"


def _excess(job: Job, line: ModuleLine) -> float:
    """Its time above its share of the FLOPs. One that has most of them is held against how the others do."""
    share, row = share_of(job, line), line.row
    excess = share - (line.flops_share or 0)
    others = [
        each.row for each in job.module_lines if each is not line and each.is_module and each.row.model_flops
    ]
    usual = ratio(sum(each.seconds or 0 for each in others), sum(each.floor_seconds or 0 for each in others))
    own = ratio(row.seconds or 0, row.floor_seconds or 0)
    if not (line.has_flops and usual and own):
        return excess
    if job.first.peak_source != "user":  # a given peak may be far above what this device does
        usual = min(usual, _USUAL_TIMES_FLOOR)
    return max(excess, share * (1 - usual / own)) if own >= _TIMES_SLOWER * usual else excess
