"""The seconds of a job's mean step, and of the time around it. Rollouts are shared out among the steps."""

from mfu_meter.report.finding import FEWEST_STEPS
from mfu_meter.report.job import Job
from mfu_meter.snapshot import Details
from mfu_meter.timing import phases
from mfu_meter.timing.sums import ratio


def timed_ranks(job: Job) -> list[Details]:
    return [rank for rank in job.ranks if rank.reading.sums.timed_steps >= FEWEST_STEPS]


def train_seconds(job: Job) -> float:
    """For a job that has timed steps."""
    return max(job.sums.timed_seconds / job.sums.timed_steps, 1e-9)


def train_share(job: Job) -> float:
    """Of wall time."""
    return sum(map(job.share, (phases.STEP, phases.DATA_WAIT, phases.OTHER)))


def wait_seconds(rank: Details) -> float:
    """For its batch."""
    return rank.reading.seconds.get(phases.DATA_WAIT, 0) / max(rank.reading.sums.steps - 1, 1)


def between_seconds(rank: Details) -> float:
    """Outside any step, rollout, fetch or hang."""
    sums, between = rank.reading.sums, (phases.OTHER, phases.DATA_WAIT)
    hung = sum(
        each.seconds for each in rank.stillnesses if each.is_hang and each.is_over and each.phase in between
    )
    outside = ratio(sums.timed_seconds - sums.timed_step_seconds - hung, sums.timed_steps) or 0
    return max(outside - wait_seconds(rank), 0)
