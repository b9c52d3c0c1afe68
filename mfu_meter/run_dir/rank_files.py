"""Decides which of a folder's rank files describe the job, and says why each of the others is left out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mfu_meter.base.files import file_name
from mfu_meter.base.quantities import format_seconds
from mfu_meter.base.versioned_json import NewerVersion, Unreadable
from mfu_meter.goodput.state import Ledger
from mfu_meter.snapshot import Details
from mfu_meter.timing.phases import STARTUP

# `stale` is a rank of this attempt that stopped writing, and `earlier` is what another attempt left behind.
Kind = Literal["damaged", "inconsistent", "newer", "duplicate", "earlier", "stale"]

# How far a healthy rank's file can lag. `RunDirWriter` writes an open rank's every 1.4 s, plus 1 s for each 50
# ranks up to 300 s, and checks only every 1.5 s whether that is due. Half a second is left for the write.
_OPEN_LAG_SECONDS = 1.4 + 1.5 + 0.5
_RANKS_PER_LAG_SECOND, _LONGEST_RANK_LAG_SECONDS = 50, 300
_CLOSED_LAG_SECONDS = 1  # a rank writes as it closes, and ranks close at nearly the same time
# NFS can show a file that is a minute old. A short run allows only a share of its length for that.
_CACHE_LAG_SHARE, _LONGEST_CACHE_LAG_SECONDS = 0.01, 60
_ROUNDING = 1e-3  # relative; sums that were added up in different orders differ by far less


@dataclass(frozen=True)
class LeftOut:
    file: str
    kind: Kind
    reason: str  # completes the sentence "the file ..."

    def __str__(self) -> str:
        return f"{self.file} {self.reason}"


@dataclass(frozen=True)
class RankFiles:
    ranks: list[Details] = field(default_factory=list)  # at most one for each rank, in order
    left_out: list[LeftOut] = field(default_factory=list)
    stale: list[Details] = field(default_factory=list)  # the last files of those that are left out as that


def rank_file_name(details: Details) -> str:
    return f"{file_name(details.launch)}-{details.rank}.json"


def select_ranks(
    files: Mapping[Path, Details | Unreadable], ledger: Ledger | None = None, own: Details | None = None
) -> RankFiles:
    """`own` is the calling process's figures, if they are among `files`. They are never out of date."""
    left_out: dict[Path, LeftOut] = {}

    def leave_out(path: Path, kind: Kind, reason: str) -> None:
        left_out[path] = LeftOut(f"{path.parent.name}/{path.name}", kind, reason)

    usable: dict[Path, Details] = {}
    for path, found in files.items():
        if isinstance(found, Unreadable):
            leave_out(path, "newer" if isinstance(found, NewerVersion) else "damaged", str(found))
        elif found is not own and (contradiction := _contradiction(found)):
            leave_out(path, "inconsistent", f"is damaged: its figures do not fit together ({contradiction})")
        else:
            usable[path] = found
    launch = own.launch if own else _latest_launch(usable.values(), files.keys(), ledger)
    by_rank: dict[int, Path] = {}
    for path in sorted(usable, key=lambda path: _preference(path, usable[path], own), reverse=True):
        details = usable[path]
        if details.launch != launch:
            leave_out(path, "earlier", "is stale: it is from another launch")
        elif by_rank.setdefault(details.rank, path) != path:
            leave_out(path, "duplicate", f"is a duplicate of {by_rank[details.rank].name}")
    current = {path: usable[path] for _, path in sorted(by_rank.items())}
    # Two attempts can share a launch's name. Rank 0 decides what the job continues, so it is the reference.
    leader = next(iter(current.values()), None)
    for path, details in list(current.items()):
        if leader and (
            details.world_size != leader.world_size or details.totals.restarts < leader.totals.restarts
        ):
            leave_out(path, "earlier", "is stale: it is from an earlier attempt")
            del current[path]
    lags = stopped_early(list(current.values()))
    for path, details in current.items():
        if details.rank in lags and not details.closed and details is not own:
            lag = format_seconds(lags[details.rank])
            leave_out(path, "stale", f"is stale: rank {details.rank} stopped writing {lag} before the others")
    return RankFiles(
        [details for path, details in current.items() if path not in left_out],
        [left_out[path] for path in sorted(left_out)],
        [details for path, details in current.items() if path in left_out],
    )


def stopped_early(ranks: Sequence[Details]) -> dict[int, float]:
    """By rank, the seconds by which its figures end before the job's, where that is no ordinary delay.

    Hosts' clocks may differ, so this goes by how long each process had run. A rank that only started later
    has run as long since its first step, or has written at the same time of day.
    """
    longest = max(ranks, key=lambda d: (d.totals.restarts, _seconds_since_startup(d)), default=None)
    if longest is None:
        return {}
    lags = {}
    for details in ranks:
        elapsed = _seconds_since_startup if details.reading.sums.calls else _process_seconds
        lag = elapsed(longest) - elapsed(details)
        usual = _usual_lag_seconds(details, _process_seconds(longest))
        if lag > usual and abs(longest.taken_at - details.taken_at) > usual:
            lags[details.rank] = lag
    return lags


def _usual_lag_seconds(details: Details, job_seconds: float) -> float:
    for_size = min(details.world_size / _RANKS_PER_LAG_SECOND, _LONGEST_RANK_LAG_SECONDS)
    for_writing = _CLOSED_LAG_SECONDS if details.closed else _OPEN_LAG_SECONDS + for_size
    return for_writing + min(_CACHE_LAG_SHARE * job_seconds, _LONGEST_CACHE_LAG_SECONDS)


def _latest_launch(usable: Iterable[Details], paths: Iterable[Path], ledger: Ledger | None) -> str | None:
    """Go by the ledger and the count of restarts first, since hosts disagree on the time of day."""
    usable = list(usable)
    if ledger and any(path.name.startswith(f"{file_name(ledger.launch)}-") for path in paths):
        later = [d for d in usable if d.run == ledger.run and d.totals.restarts > ledger.totals.restarts]
        if ledger.finished or not later:  # a later file means that rank 0 failed to update the ledger
            return ledger.launch
        usable = later
    if not usable:
        return None
    run = max(usable, key=lambda details: details.taken_at).run
    return max(usable, key=lambda d: (d.run == run, d.totals.restarts, d.taken_at)).launch


def _preference(path: Path, details: Details, own: Details | None) -> tuple[float, ...]:
    """A sort key for one rank's files: the latest wins, and in a tie the original wins over a renamed copy."""
    is_original = path.name == rank_file_name(details)
    return details is own, details.totals.restarts, details.taken_at, details.closed, is_original


def _contradiction(details: Details) -> str | None:
    sums, totals = details.reading.sums, details.totals
    if details.rank >= details.world_size:
        return f"it is rank {details.rank} of {details.world_size}"
    if bool(sums.rated_flops) != bool(sums.rated_ideal_seconds):
        return "its FLOPs and their time at peak are not both zero"
    if not all(details.peaks_by_precision.values()):
        return "a peak is zero"
    if (pipeline := details.reading.pipeline) and not (
        pipeline.ranks and pipeline.microbatches and len(pipeline.stages) == len(pipeline.stage_seconds) > 0
    ):
        return "its pipeline has no ranks, stages or micro-batches"
    for part, whole, contradiction in (
        (sums.timed_steps, sums.steps, "more steps are timed than were taken"),
        (sums.rated_flops, sums.model_flops or 0, "more FLOPs are timed than were computed"),
        (sums.estimated_flops, sums.model_flops or 0, "more FLOPs are estimated than were computed"),
        (sums.rated_seconds, sums.timed_seconds, "a part of train time is longer than the whole"),
        (totals.kept.spend.seconds, totals.total.seconds, "more time is kept than was spent"),
    ):
        if part > whole and not math.isclose(part, whole, rel_tol=_ROUNDING):
            return contradiction
    return None


def _process_seconds(details: Details) -> float:
    return sum(details.reading.seconds.values())


def _seconds_since_startup(details: Details) -> float:
    return _process_seconds(details) - details.reading.seconds.get(STARTUP, 0)
