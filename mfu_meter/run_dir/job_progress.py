"""Adds up the work of a job's ranks, which differ in their batches and, in a pipeline, in their layers."""

from collections.abc import Sequence
from statistics import fmean

from mfu_meter.goodput.totals import Progress
from mfu_meter.snapshot import Details


def job_progress(ranks: Sequence[Details]) -> Progress:
    """Without its time. Ranks that have not reported are taken to be like the rest.

    Earlier attempts are as the first rank has them, since the others may not have read its ledger yet.
    """
    working = [rank for rank in ranks if rank.reading.sums.calls or rank.closed] or ranks
    counting = [rank for rank in working if counts_tokens(rank)] or working
    steps, first = _furthest(ranks), caught_up(ranks[0], ranks)
    own = _own(ranks[0], steps)
    kept_share = min(first.flops / own.flops, 1) if own.flops else 1  # less if it went back to a checkpoint

    def of(some: Sequence[Details], name: str) -> float:
        mean = fmean(getattr(_own(rank, steps), name) for rank in some)
        return float(max(getattr(first, name) + kept_share * (mean - getattr(own, name)), 0))

    return Progress(
        ideal_seconds=of(working, "ideal_seconds"),
        flops=of(working, "flops"),
        peakless_flops=of(working, "peakless_flops"),
        tokens=of(counting, "tokens"),
        generated_tokens=of(counting, "generated_tokens"),
        padding_tokens=of(counting, "padding_tokens"),
        optimizer_steps=first.optimizer_steps,
    )


def counts_tokens(rank: Details) -> bool:
    return rank.reading.pipeline is None or rank.reading.pipeline.has_first_stage


def caught_up(rank: Details, ranks: Sequence[Details]) -> Progress:
    """One rank's reckoning of the job's progress, up to the same step as `job_progress`."""
    lag = _own(rank, _furthest(ranks)).plus(Progress.of_process(rank.reading, rank.world_size), -1)
    return rank.totals.kept.plus(lag)


def _furthest(ranks: Sequence[Details]) -> int:
    return max(rank.reading.sums.steps for rank in ranks)


def _own(rank: Details, steps: int) -> Progress:
    """Of its process. The file of a rank that is still running, or that was killed, is a few steps behind."""
    taken = rank.reading.sums.steps
    times = 1 if rank.closed or not taken else steps / taken
    return Progress().plus(Progress.of_process(rank.reading, rank.world_size), times)
