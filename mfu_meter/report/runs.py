"""Many runs as one table, with their totals."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from mfu_meter.base.quantities import format_money, format_percent, format_seconds
from mfu_meter.goodput.totals import Spend
from mfu_meter.report.job import Job
from mfu_meter.timing.phases import DOWNTIME
from mfu_meter.timing.sums import ratio


class Listed(NamedTuple):
    folder: str  # relative to the one that was asked for
    job: Job
    run_id: str | None  # None without a ledger


class Runs:
    """In the order in which they were last written. Each ratio of the totals is one sum over another."""

    def __init__(self, listed: Iterable[Listed]) -> None:
        self.listed = sorted(listed, key=lambda each: (each.job.first.taken_at, each.folder))
        self.latest = self.listed[-1].job
        self.repeated = _repeated(self.listed)
        self.jobs = [each.job for each in self.listed if each.folder not in self.repeated]
        self.total = reduce(Spend.plus, (job.totals.total for job in self.jobs))
        self.unpriced = sum(not job.is_priced for job in self.jobs)
        self.cost = self.total.cost if self.unpriced < len(self.jobs) else None

    @property
    def mfu(self) -> float | None:
        """Over the timed steps of all devices, with ranks that have not reported taken to be like the rest."""
        return self._mean(
            lambda job: job.sums.mfu,
            lambda job: job.sums.rated_seconds * job.first.world_size / len(job.ranks),
        )

    @property
    def goodput(self) -> float | None:
        return self._mean(lambda job: job.totals.goodput, _wall_seconds_of_all_devices)

    @property
    def effective_mfu(self) -> float | None:
        return self._mean(lambda job: job.effective_mfu, _wall_seconds_of_all_devices)

    @cached_property
    def table(self) -> list[list[str]]:
        """The heads, a row for each run, and the totals. A column that no run has a figure for is left out."""
        rows = [
            [
                "run",
                "folder",
                "status",
                "devices",
                "time",
                "MFU",
                "goodput",
                "eff. MFU",
                "dev-hours",
                "cost",
                "left",
            ],
            *map(self._row, self.listed),
            [
                *("total", "", "", ""),
                *_figures(self.total, (self.mfu, self.goodput, self.effective_mfu), self.cost is not None),
                "",
            ],
        ]
        is_named_by_folder = all(run == folder for run, folder, *_ in rows[1:-1])
        columns = [
            column
            for column in zip(*rows, strict=True)
            if set(column[1:]) - {"", "-"} and not (column[0] == "folder" and is_named_by_folder)
        ]
        return [list(row) for row in zip(*columns, strict=True)]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{folder} is not in the total, since {later} holds its time too."
            for folder, later in self.repeated.items()
        ]
        if self.unpriced and self.cost is not None:
            notes.append(f"The total cost leaves out {self.unpriced:,} of the runs, for lack of a price.")
        if any(_is_inexact(each.job) for each in self.listed):
            notes.append("~ marks an MFU whose FLOP count is inexact.")
        return notes

    def _row(self, listed: Listed) -> list[str]:
        job = listed.job
        figures = _figures(
            job.totals.total, (job.sums.mfu, job.totals.goodput, job.effective_mfu), job.is_priced
        )
        if _is_inexact(job):
            figures[1] = f"~{figures[1]}"
        return [
            job.first.run,
            listed.folder,
            job.status,
            "-" if job.steps is None else str(job.first.world_size),
            *figures,
            format_seconds(job.left.seconds) if job.left and job.left.seconds else "-",
        ]

    def _mean(self, figure: Callable[[Job], float | None], weight: Callable[[Job], float]) -> float | None:
        """Of the runs that have the figure."""
        known = [(value, weight(job)) for job in self.jobs if (value := figure(job)) is not None]
        return ratio(sum(value * times for value, times in known), sum(times for _, times in known))


def _figures(spend: Spend, shares: Sequence[float | None], is_priced: bool) -> list[str]:
    hours = spend.device_seconds / 3600
    return [
        format_seconds(spend.seconds),
        *("-" if share is None else format_percent(share) for share in shares),
        f"{hours:,.{2 if hours >= 0.1 else 4}f}",
        format_money(spend.cost) if is_priced else "-",
    ]


def _is_inexact(job: Job) -> bool:
    return job.sums.mfu is not None and not job.flops_exact


def _wall_seconds_of_all_devices(job: Job) -> float:
    """Downtime is in wall time, and not in device time."""
    up_seconds = job.wall_seconds - job.totals.by_phase[DOWNTIME].seconds
    return job.wall_seconds * (ratio(job.totals.total.device_seconds, up_seconds) or 0)


def _repeated(listed: Sequence[Listed]) -> dict[str, str]:
    """The folders whose run was copied or resumed into another, and that other. Its totals hold theirs."""
    by_run: dict[tuple[str, str], list[Listed]] = {}
    for each in listed:
        if each.run_id is not None:
            by_run.setdefault((each.job.first.run, each.run_id), []).append(each)
    repeated = {}
    for group in by_run.values():
        *earlier, last = sorted(group, key=lambda each: each.job.totals.restarts)
        for each in earlier:
            is_resumed = each.job.totals.restarts < last.job.totals.restarts
            if is_resumed or each.job.first.launch == last.job.first.launch:
                repeated[each.folder] = last.folder
    return repeated
