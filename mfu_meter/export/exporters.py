"""Starts and stops the exporters that the options ask for."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mfu_meter import __version__
from mfu_meter.base.background import Worker
from mfu_meter.base.problems import Problems, describe
from mfu_meter.export import registry, server
from mfu_meter.export.collector import MeterCollector, Served
from mfu_meter.export.discovery import Discovery
from mfu_meter.export.handler import Pages
from mfu_meter.export.push import Push, period_seconds
from mfu_meter.export.server import Server
from mfu_meter.export.textfile import Textfile
from mfu_meter.goodput.status import FAILED, STOPPED
from mfu_meter.hardware.launcher import is_pool_worker
from mfu_meter.hardware.ranks import RankInfo
from mfu_meter.options import Options
from mfu_meter.snapshot import Details

_PERIOD_SECONDS = 5  # the scrape interval in grafana/prometheus/prometheus.yml
_SCRAPED_PORTS = range(Options.port or 0, (Options.port or 0) + 8)  # and its targets
_DISCOVERY_PERIOD_SECONDS = 60  # rarely, since the target in the file never changes
# A scraper is sure to see the end if its interval is at most this share of the wait. rules.yml has it too.
_SURE_SHARE_OF_WAIT = 0.9
_LONGEST_WAIT_WHEN_STOPPED = 20  # seconds; schedulers commonly kill a job 30 s after their SIGTERM


class _Task(NamedTuple):
    doing: str  # completes the warning "failed while ..."
    work: Push | Textfile | Discovery
    period_seconds: float


class Exporters:
    """Holds the server, and a worker thread for each other exporter. The caller finishes the workers."""

    def __init__(
        self,
        options: Options,
        rank_info: RankInfo,
        details: Callable[[], Details],
        pages: Pages,
        problems: Problems,
    ) -> None:
        self.server: Server | None = None
        self.workers: list[Worker] = []
        self._discovery: Discovery | None = None
        self._exit_wait_seconds = options.exit_wait_seconds
        # A pool may kill its worker, which so promises neither to serve its finish nor to unlist itself.
        can_wait = not is_pool_worker()
        self._is_discovery_only = can_wait and options.port == 0 and options.discovery_dir is not None
        self._problems = problems
        collector = MeterCollector(details, options.labels or {}, __version__)
        promised_seconds, self._registry = self._exit_wait_seconds if can_wait else 0, options.registry
        if options.registry is not None:
            with problems.guard("joining the registry"):
                registry.join(options.registry, Served(collector, promised_seconds, False))
        if options.port is not None:
            try:
                port = options.port and options.port + rank_info.local_rank  # 0 stays 0: any free port
                served = Served(collector, promised_seconds, self._is_discovery_only)
                others = _SCRAPED_PORTS if port in _SCRAPED_PORTS else range(0)
                self.server = Server(
                    served, options.host, port, problems, rank_info.spare_ports, others, pages
                )
            except OSError as error:
                message = f"cannot listen on host={options.host!r} ({describe(error)}), so nothing is served."
                problems.count(f"{message} Use one of this machine's addresses.", key="listening")
        tasks: list[_Task] = []
        if options.push_url:
            push = Push(options.push_url, collector, problems)
            tasks.append(_Task(f"pushing to {push.route}", push, period_seconds(rank_info.world_size)))
        if folder := options.textfile_dir:
            textfile = Textfile(folder, collector, sweeps=rank_info.local_rank == 0)
            tasks.append(_Task(f"writing to textfile_dir {folder}", textfile, _PERIOD_SECONDS))
        if (folder := options.discovery_dir) and self.server:
            self._discovery = Discovery(folder, options.host, self.server.port, details)
            doing = f"writing to discovery_dir {folder}"
            tasks.append(_Task(doing, self._discovery, _DISCOVERY_PERIOD_SECONDS))
        self._tasks = tasks
        self.workers = [Worker(*task, problems) for task in tasks]
        if options.push_url and rank_info.rank == 0:  # apart from the pushes, which it must not hold up
            self.workers.append(Worker(f"tidying {push.route}", push.sweep, _PERIOD_SECONDS, problems))

    def refresh(self) -> None:
        """Export now, without waiting for the period to end."""
        for worker in self.workers:
            worker.nudge()

    def withdraw(self) -> None:
        """For a meter that has had no run. Each worker's last call removes what it has pushed or written."""
        for task in self._tasks:
            task.work.is_withdrawn = True
        self.stop_serving(FAILED)

    def stop_serving(self, status: str) -> None:
        """Unless the run has failed, its end is still served to the scrapers that are due soon."""
        linger = status != FAILED
        seconds = min(self._exit_wait_seconds, _LONGEST_WAIT_WHEN_STOPPED if status == STOPPED else math.inf)
        if self._registry is not None and linger:
            registry.linger(self._registry, seconds)
        if self.server is None or self.server.linger(seconds if linger else 0, self._withdraw_target):
            return
        # To a scraper that may miss a finish, a target that stays is the one sign of a failure.
        are_all_sure = self.server.scrapers.all_come_within(_SURE_SHARE_OF_WAIT * self._exit_wait_seconds)
        if self._discovery and (linger or are_all_sure or not self._is_discovery_only):
            self._discovery.is_withdrawn = True  # its worker's last call removes the file

    def _withdraw_target(self) -> None:
        if self._discovery:
            self._discovery.is_withdrawn = True
            try:
                self._discovery()
            except OSError as error:
                self._problems.count(
                    f"cannot remove its file in discovery_dir ({describe(error)}).", key="target"
                )


def wait_for_last_scrapes() -> None:
    """At exit, since the threads that serve them would die with the process."""
    server.wait_for_last_scrapes()
    registry.wait_for_last_scrapes()
