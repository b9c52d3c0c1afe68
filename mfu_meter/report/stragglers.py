"""Finds the rank that the others wait for."""

from collections.abc import Callable, Collection
from functools import partial
from statistics import median

from mfu_meter.base.breakdown import GRADIENT_SYNC, PIPELINE_BUBBLE, UPDATE
from mfu_meter.base.quantities import format_seconds
from mfu_meter.report.finding import FEWEST_SAMPLES, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.kinds import sums_by_kind
from mfu_meter.report.step_times import between_seconds, timed_ranks, train_seconds, wait_seconds
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.step import ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.sums import ratio

# The thresholds are judgements, not measurements. docs/commands.md lists them.
_STRAGGLER_SHARE = 0.1  # of train time: the fix could then make steps about a tenth faster
_STRAGGLER_RATIO = 1.5  # to the other ranks' time, so that ordinary differences between ranks name no host
_CHECK_DEVICE = "Check that device's clocks and temperature, and whether that rank gets larger batches."
_CHECK_PASSES = (
    "Check whether that rank gets longer prompts or answers, and that device's clocks and temperature."
)
_CHECK_WAITS = "Check that rank's environments and rewards, and its host's CPU load."


def straggler(job: Job) -> Finding | None:
    # Only ranks that train wait for each other. They do so at the end of backward, so only the time before that
    # tells them apart.
    ranks = [rank for rank in timed_ranks(job) if TRAIN in sums_by_kind(rank)]
    # A pipeline's stages differ in their work, so a rank is held only against those that have the same stages.
    layouts = dict.fromkeys(rank.reading.pipeline for rank in ranks)
    found = (
        _straggler_among(job, [rank for rank in ranks if rank.reading.pipeline == each]) for each in layouts
    )
    return max(filter(None, found), key=lambda finding: finding.gain, default=None)


def _straggler_among(job: Job, ranks: list[Details]) -> Finding | None:
    sampled = [rank for rank in ranks if rank.sampled_steps >= FEWEST_SAMPLES]
    # Rollouts come first, since the others may wait for a slow one in their own waits, or as forward begins.
    passes = [kind.name for kind in job.passes]
    rollouts = [*passes, ROLLOUT_WAIT]
    return (
        _slowest_in_rollouts(job, ranks, passes, "its rollouts' passes", _CHECK_PASSES)
        or _slowest_in_rollouts(job, ranks, rollouts, "its rollouts", _CHECK_WAITS)
        or _slowest_rank(job, ranks, _forward_seconds, "forward", _CHECK_DEVICE, after=rollouts)
        or _slowest_rank(job, sampled, _module_seconds, "forward and backward", _CHECK_DEVICE, after=rollouts)
    )


def _slowest_in_rollouts(
    job: Job, ranks: list[Details], kinds: Collection[str], what: str, action: str
) -> Finding | None:
    if not job.kinds.keys() & kinds:
        return None
    return _slowest_rank(job, ranks, partial(_seconds_of_kinds, kinds), what, action)


def _slowest_rank(
    job: Job,
    ranks: list[Details],
    working: Callable[[Details], float],
    what: str,
    action: str,
    after: Collection[str] = (),
) -> Finding | None:
    """A rank that is early with the kinds of work in `after` then waits for the others, and is not slow for that."""

    def seconds(rank: Details) -> float:
        return wait_seconds(rank) + between_seconds(rank) + working(rank)

    if len(ranks) < 2:
        return None
    *others, slowest = sorted(ranks, key=seconds)
    usual, own = median(map(seconds, others)), seconds(slowest)
    lead = median(_seconds_of_kinds(after, rank) for rank in others) - _seconds_of_kinds(after, slowest)
    delay = own - usual - max(lead, 0)
    share = min(delay / train_seconds(job), 1)
    if share < _STRAGGLER_SHARE or own < _STRAGGLER_RATIO * usual or delay < SHORTEST_LOSS_SECONDS:
        return None
    is_input_bound = working(slowest) - median(map(working, others)) < (own - usual) / 2
    return Finding(
        "straggler",
        f"Rank {slowest.rank} on {slowest.hostname} holds the others up",
        f"It takes {format_seconds(own)} a step to get through {what}, and the others {format_seconds(usual)}.",
        share * (job.share(phases.STEP) + job.share(phases.DATA_WAIT) + job.share(phases.OTHER)),
        "Check that host's storage, CPU load and num_workers." if is_input_bound else action,
    )


def _seconds_of_kinds(kinds: Collection[str], rank: Details) -> float:
    """For each step, as are the seconds that the functions below give."""
    seconds = sum(sums.timed_step_seconds for name, sums in sums_by_kind(rank).items() if name in kinds)
    return seconds / rank.reading.sums.timed_steps


def _forward_seconds(rank: Details) -> float:
    sums = rank.reading.sums
    return ratio(sums.part_seconds[phases.FORWARD_PART], sums.split_steps) or 0


def _module_seconds(rank: Details) -> float:
    return sum(
        row.seconds or 0 for row in rank.modules if row.key not in (GRADIENT_SYNC, PIPELINE_BUBBLE, UPDATE)
    )
