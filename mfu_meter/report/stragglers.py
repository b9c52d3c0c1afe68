"""Finds what ranks wait for: step by step where they kept the same updates, and otherwise by their means."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from statistics import median

from mfu_meter.base.quantities import format_seconds
from mfu_meter.report.finding import FEWEST_SAMPLES, SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.kinds import sums_by_kind
from mfu_meter.report.replay import OUTSIDE_PASSES, Replay, evened
from mfu_meter.report.step_by_step import CHECK_DEVICE, CHECK_INPUT, step_by_step
from mfu_meter.report.step_times import between_seconds, timed_ranks, train_seconds, train_share, wait_seconds
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.step import ROLLOUT_WAIT, TRAIN
from mfu_meter.timing.sums import ratio

# The thresholds are judgements, not measurements.
_STRAGGLER_SHARE = 0.1  # of train time: the fix could then make steps about a tenth faster
_STRAGGLER_RATIO = 1.5  # to the other ranks' time, so that ordinary differences between ranks name no host
_CHECK_PASSES = (
    "Check whether that rank gets longer prompts or answers, and that device's clocks and temperature."
)
_CHECK_WAITS = "Check that rank's environments and rewards, and its host's CPU load."


def findings_across_ranks(job: Job) -> list[Finding]:
    # Only ranks that train wait for each other.
    ranks = [rank for rank in timed_ranks(job) if TRAIN in sums_by_kind(rank)]
    # A pipeline's stages differ in their work, so a rank is held only against those that have the same stages.
    peers: dict[object, list[Details]] = defaultdict(list)
    for rank in ranks:
        peers[rank.reading.pipeline].append(rank)
    return [each for group in peers.values() for each in _among(job, group) if each]


def _among(job: Job, ranks: list[Details]) -> list[Finding | None]:
    replay, passes = Replay(ranks), [kind.name for kind in job.passes]
    rollouts = [*passes, ROLLOUT_WAIT]
    sampled = [rank for rank in ranks if rank.sampled_steps >= FEWEST_SAMPLES]
    if replay.is_usable and not job.has_rollouts:
        found = step_by_step(job, replay)
        # Only the steps that are timed by module tell a rank's own backward from its wait for the others.
        is_even = not any(found) and replay.saving(forward=evened(replay.forward)) < _STRAGGLER_SHARE / 2
        return (
            [_slowest_rank(job, sampled, _module_seconds, "forward and backward", CHECK_DEVICE)]
            if is_even
            else found
        )
    # These go by means. Rollouts come first, since the others may wait for a slow one in their own waits.
    return [
        _slowest_in_rollouts(job, ranks, passes, "its rollouts' passes", _CHECK_PASSES)
        or _slowest_in_rollouts(job, ranks, rollouts, "its rollouts", _CHECK_WAITS)
        or _slowest_rank(job, ranks, _forward_seconds, "forward", CHECK_DEVICE, after=rollouts)
    ]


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
        share * train_share(job),
        CHECK_INPUT if is_input_bound else action,
    )


def _seconds_of_kinds(kinds: Collection[str], rank: Details) -> float:
    """For each step, as are the seconds that the functions below give."""
    seconds = sum(sums.timed_step_seconds for name, sums in sums_by_kind(rank).items() if name in kinds)
    return seconds / rank.reading.sums.timed_steps


def _forward_seconds(rank: Details) -> float:
    sums = rank.reading.sums
    return ratio(sums.part_seconds[phases.FORWARD_PART], sums.split_steps) or 0


def _module_seconds(rank: Details) -> float:
    return sum(row.seconds or 0 for row in rank.modules if row.key not in OUTSIDE_PASSES)
