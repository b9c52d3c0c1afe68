"""What a meter's port serves beside the metrics: the live report, and the ranks' figures for `mfu-meter top`."""

import time
from collections.abc import Callable
from dataclasses import replace

from mfu_meter.report.job import Job
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import encode_ranks

# They are made in the training process. So each is kept until making it has taken 1% of the time, however many ask.
_TIMES_ITS_COST, _SHORTEST_SECONDS, _LONGEST_SECONDS = 100, 0.5, 60


class LivePages:
    """For the server's thread."""

    def __init__(self, job: Callable[[], Job], is_open: Callable[[], bool]) -> None:
        self._job, self._is_open = job, is_open
        self._kept: dict[tuple[object, ...], tuple[float, bytes]] = {}  # until when, and the page

    def html(self, *, with_stacks: bool) -> bytes:
        from mfu_meter.report import html  # here, so that a job that nobody looks at does not import jinja2

        html.template()
        return self._made("html", lambda job: html.report_html(job, is_live=True).encode(), with_stacks)

    def ranks(self, *, with_stacks: bool) -> bytes:
        return self._made("ranks", lambda job: encode_ranks([*job.ranks, *job.stale]), with_stacks)

    def _made(self, name: str, make: Callable[[Job], bytes], with_stacks: bool) -> bytes:
        key, began = (name, with_stacks, self._is_open()), time.monotonic()
        if key not in self._kept or began >= self._kept[key][0]:
            cpu_began, job = time.thread_time(), self._job()
            # Other ranks' files are read on another thread.
            reading = time.monotonic() - began if len(job.ranks) > 1 else 0
            if not with_stacks:
                ranks, stale = ([_without_stacks(rank) for rank in each] for each in (job.ranks, job.stale))
                job = Job(ranks, job.left_out, stale, is_from_rank=True)
            page = make(job)
            seconds = _TIMES_ITS_COST * (reading + time.thread_time() - cpu_began)
            self._kept[key] = began + min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS), page
        return self._kept[key][1]


def _without_stacks(rank: Details) -> Details:
    hang = rank.earlier_hang
    return replace(
        rank,
        stillnesses=tuple(replace(each, stack=(), own_line=None) for each in rank.stillnesses),
        earlier_hang=hang
        and replace(hang, groups=tuple(replace(each, stack=(), own_line=None) for each in hang.groups)),
    )
