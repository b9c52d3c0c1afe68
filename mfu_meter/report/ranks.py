"""The table of a job's ranks: where each one is now, and how fast it goes."""

import time

from mfu_meter.base.quantities import format_percent, format_seconds
from mfu_meter.goodput.status import RUNNING, SILENT
from mfu_meter.report.job import Job
from mfu_meter.snapshot import Details
from mfu_meter.timing.sums import ratio

HEADS = ("rank", "host", "phase", "for", "steps", "a step", "MFU now", "age")
_MOST_ROWS = 16


def rank_rows(job: Job) -> list[list[str]]:
    """Of a large job, the ranks that hold it up or are silent, and then those that have been longest in a phase."""
    culprits = set(job.hang.ranks if job.hang and job.hang.ongoing else ())
    silent = {rank.rank for rank in job.stale}
    silent |= {rank.rank for rank in job.ranks if job.status == SILENT and not rank.closed}

    def urgency(rank: Details) -> tuple[bool, bool, int]:
        return (
            rank.rank not in culprits,
            rank.rank not in silent,
            -int(rank.activity.seconds if rank.activity else 0),
        )

    shown = sorted([*job.ranks, *job.stale], key=urgency)[:_MOST_ROWS]
    now = job.first.taken_at if job.is_from_rank else time.time()
    return [
        _row(
            rank, now, is_silent=rank.rank in silent, is_culprit=rank.rank in culprits and rank.world_size > 1
        )
        for rank in sorted(shown, key=lambda rank: rank.rank)
    ]


def _row(rank: Details, now: float, *, is_silent: bool, is_culprit: bool) -> list[str]:
    reading, activity = rank.reading, None if is_silent else rank.activity
    phase = SILENT if is_silent else activity.phase if activity else rank.status
    if is_culprit:
        phase += " (holds the job up)"
    elif activity and rank.status != RUNNING:
        phase += f" ({rank.status})"
    step_seconds = ratio(reading.recent.timed_seconds, reading.recent.timed_steps)
    is_live = not (is_silent or rank.closed)
    return [
        str(rank.rank),
        rank.hostname,
        phase,
        format_seconds(activity.seconds) if activity else "-",
        f"{reading.sums.steps:,}",
        format_seconds(step_seconds) if step_seconds else "-",
        format_percent(reading.recent_mfu) if is_live and reading.recent_mfu is not None else "-",
        "-" if rank.closed else format_seconds(max(round(now - rank.taken_at), 0)),
    ]
