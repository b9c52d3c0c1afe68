"""Tells apart what ranks wait for: a slow device, uneven batches, a slow loader, and garbage collection."""

from operator import sub
from statistics import fmean, median_low

from mfu_meter.base.quantities import format_percent as percent
from mfu_meter.base.quantities import format_seconds
from mfu_meter.report.finding import SHORTEST_LOSS_SECONDS, Finding
from mfu_meter.report.job import Job
from mfu_meter.report.replay import Replay, Table, capped_at_median, evened
from mfu_meter.report.step_times import train_share
from mfu_meter.snapshot import Details

CHECK_DEVICE = (
    "Check that device's clocks and temperature, and what else runs on it. Or keep the job off its host."
)
CHECK_INPUT = "Check that host's storage, CPU load and num_workers."
_PREFETCH = (
    "Raise the DataLoader's prefetch_factor and num_workers, so that one slow read does not stop every rank."
)

# The thresholds are judgements, not measurements.
_SHARE, _COLLECTION_SHARE = 0.1, 0.05  # of train time, that the fix should save
# Where nothing shows why ranks take turns to be late, that must cost more, since a busy host's noise looks the same.
_UNEXPLAINED_SHARE, _UNEXPLAINED_SECONDS = 0.2, 0.005
_USUALLY = 0.8  # of the updates
_SLOWER, _SAME_WORK = 1.1, 1.05  # times the other ranks' time, and their FLOPs


def step_by_step(job: Job, replay: Replay) -> list[Finding | None]:
    if len(replay.ranks) == 1:
        return [_garbage(job, replay)]
    slow = _slow_ranks(replay)
    at_one_speed = [[each / slow.get(index, 1) for index, each in enumerate(row)] for row in replay.forward]
    return [
        _garbage(job, replay),
        _slow_input(job, replay),
        _slow_device(job, replay, slow, at_one_speed),
        _uneven(job, replay, at_one_speed),
    ]


def _usually_late(replay: Replay, table: Table) -> dict[int, float]:
    """By their place among the ranks: how many times the usual time they take."""
    usual = list(map(median_low, table))
    mean = max(fmean(usual), 1e-9)
    return {
        index: own / mean
        for index, own in enumerate(replay.means(table))
        if own >= _SLOWER * mean
        and fmean(row[index] > each for row, each in zip(table, usual, strict=True)) >= _USUALLY
    }


def _slow_ranks(replay: Replay) -> dict[int, float]:
    flops = replay.means(replay.table("flops"))
    most = _SAME_WORK * median_low(flops)
    return {
        index: times for index, times in _usually_late(replay, replay.forward).items() if flops[index] <= most
    }


def _is_worth(
    replay: Replay, saving: float, share: float = _SHARE, seconds: float = SHORTEST_LOSS_SECONDS
) -> bool:
    return saving >= share and saving * replay.update_seconds >= seconds


def _straggler(job: Job, rank: Details, others: int, evidence: str, saving: float, action: str) -> Finding:
    more = f" {others:,} more {'is' if others == 1 else 'are'} usually late too." if others else ""
    title = f"Rank {rank.rank} on {rank.hostname} holds the others up"
    return Finding("straggler", title, evidence + more, saving * train_share(job), action, is_bound=False)


def _slow_device(job: Job, replay: Replay, slow: dict[int, float], at_one_speed: Table) -> Finding | None:
    if not slow or not _is_worth(replay, saving := replay.saving(forward=at_one_speed)):
        return None
    index = max(slow, key=slow.__getitem__)
    own = fmean(row[index] for row in replay.forward)
    evidence = (
        f"With no more work, its forward takes {format_seconds(own)} an update, and the others' "
        f"{format_seconds(own / slow[index])}."
    )
    return _straggler(job, replay.ranks[index], len(slow) - 1, evidence, saving, CHECK_DEVICE)


def _slow_input(job: Job, replay: Replay) -> Finding | None:
    if not _is_worth(replay, saving := replay.saving(before=capped_at_median(replay.before))):
        return None
    latest, usual = (format_seconds(fmean(map(pick, replay.before))) for pick in (max, median_low))
    late = _usually_late(replay, replay.before)
    index = max(late, key=late.__getitem__, default=0)
    is_fetch = sum(map(max, replay.table("fetch"))) >= sum(map(max, replay.before)) / 2
    where = "waits for its batch" if is_fetch else "spends between steps"
    if late and fmean(row[index] for row in replay.before) >= fmean(map(max, replay.before)) / 2:
        evidence = f"It {where} for {latest} an update, and the others for {usual}."
        action = (
            CHECK_INPUT
            if is_fetch
            else f"Look at what only that rank does there, such as logging. {CHECK_INPUT}"
        )
        return _straggler(job, replay.ranks[index], len(late) - 1, evidence, saving, action)
    if not (replay.are_in_step and _is_worth(replay, saving, seconds=_UNEXPLAINED_SECONDS)):
        return None
    if is_fetch:  # fetching further ahead removes the usual rank's wait too
        saving = replay.saving(
            [list(map(sub, *rows)) for rows in zip(replay.before, replay.table("fetch"), strict=True)]
        )
    return Finding(
        "data_wait" if is_fetch else "between_steps",
        "Ranks take turns to be late with their batch",
        f"In each update the latest rank {where} for {latest}, and the usual one for {usual}.",
        saving * train_share(job),
        _PREFETCH if is_fetch else "Look at logging, callbacks and hand-written batching.",
        is_bound=False,
    )


def _uneven(job: Job, replay: Replay, at_one_speed: Table) -> Finding | None:
    saving = replay.saving(forward=evened(at_one_speed)) - replay.saving(forward=at_one_speed)
    flops = replay.table("flops")
    heaviest = sum(row[passes.index(max(passes))] for row, passes in zip(flops, at_one_speed, strict=True))
    times = heaviest / (sum(map(fmean, flops)) or 1)
    limits = (
        (_SHARE, SHORTEST_LOSS_SECONDS) if times > _SAME_WORK else (_UNEXPLAINED_SHARE, _UNEXPLAINED_SECONDS)
    )
    if not (replay.are_in_step and _is_worth(replay, saving, *limits)):
        return None
    latest, mean = (format_seconds(fmean(map(pick, at_one_speed))) for pick in (max, fmean))
    work = f"with {times:.2f} times the mean FLOPs" if times > _SAME_WORK else "though it has no more FLOPs"
    return Finding(
        "uneven_ranks",
        "Each update waits for the rank with the hardest batch",
        f"That rank's forward takes {latest}, {work}, and the mean rank's {mean}.",
        saving * train_share(job),
        "Give the ranks batches of equal work in each step: pack sequences, or deal them out by length.",
        is_bound=False,
    )


def _garbage(job: Job, replay: Replay) -> Finding | None:
    added = replay.collection_seconds()
    if not _is_worth(replay, saving := fmean(added) / replay.update_seconds, _COLLECTION_SHARE):
        return None
    pauses = [each for each in added if each >= SHORTEST_LOSS_SECONDS]
    together = " If it is still needed, call gc.collect() on the same step on all ranks." * (
        len(replay.ranks) > 1
    )
    return Finding(
        "garbage_collection",
        "Garbage collection holds steps up",
        f"It added {format_seconds(fmean(pauses))} to {percent(len(pauses) / len(added))} of the updates.",
        saving * train_share(job),
        f"Call gc.freeze() once the model and the data are built, or raise gc.set_threshold.{together}",
        is_bound=False,
    )
