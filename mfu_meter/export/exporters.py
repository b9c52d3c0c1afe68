"""Starts and stops the exporters that the options ask for."""

from collections.abc import Callable
from typing import NamedTuple

from mfu_meter import __version__
from mfu_meter.base.background import Worker
from mfu_meter.base.problems import Problems, describe
from mfu_meter.export import registry
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.discovery import Discovery
from mfu_meter.export.push import Push
from mfu_meter.export.server import Server
from mfu_meter.export.textfile import Textfile
from mfu_meter.hardware.ranks import RankInfo
from mfu_meter.options import Options
from mfu_meter.snapshot import Details

_PERIOD_SECONDS = 5  # the scrape interval in grafana/prometheus/prometheus.yml
# A large job's ranks push less often, so that the gateway gets under this many pushes a second from them all.
_MOST_PUSHES_PER_SECOND = 100
_LONGEST_PUSH_PERIOD_SECONDS = 60  # from 5,500 ranks on, fresh figures come before that limit
_DISCOVERY_PERIOD_SECONDS = 60  # rarely, since the target in the file never changes


class _Task(NamedTuple):
    doing: str  # completes the warning "failed while ..."
    work: Callable[[], None]
    period_seconds: float


class Exporters:
    """Holds the server, and a worker thread for each other exporter. The caller finishes the workers."""

    def __init__(
        self, options: Options, rank_info: RankInfo, details: Callable[[], Details], problems: Problems
    ) -> None:
        self.server: Server | None = None
        self.workers: list[Worker] = []
        self._discovery: Discovery | None = None
        collector = MeterCollector(details, options.labels or {}, __version__)
        if options.registry is not None:
            with problems.guard("joining the registry"):
                registry.join(options.registry, collector)
        if options.port is not None:
            try:
                port = options.port and options.port + rank_info.local_rank  # 0 stays 0: any free port
                self.server = Server(
                    collector.own_registry(), options.host, port, problems, rank_info.spare_ports
                )
            except OSError as error:
                message = f"cannot listen on host={options.host!r} ({describe(error)}), so nothing is served."
                problems.count(f"{message} Use one of this machine's addresses.", key="listening")
        tasks: list[_Task] = []
        if options.push_url:
            push = Push(options.push_url, collector)
            period_seconds = _PERIOD_SECONDS + rank_info.world_size / _MOST_PUSHES_PER_SECOND
            period_seconds = min(period_seconds, _LONGEST_PUSH_PERIOD_SECONDS)
            tasks.append(_Task(f"pushing to {push.url}", push, period_seconds))
        if folder := options.textfile_dir:
            textfile = Textfile(folder, collector)
            tasks.append(_Task(f"writing to textfile_dir {folder}", textfile, _PERIOD_SECONDS))
        if (folder := options.discovery_dir) and self.server:
            self._discovery = Discovery(folder, options.host, self.server.port, details)
            doing = f"writing to discovery_dir {folder}"
            tasks.append(_Task(doing, self._discovery, _DISCOVERY_PERIOD_SECONDS))
        self.workers = [Worker(*task, problems) for task in tasks]

    def refresh(self) -> None:
        """Export now, without waiting for the period to end."""
        for worker in self.workers:
            worker.nudge()

    def stop_serving(self, *, linger: bool) -> None:
        """With `linger`, the server stays for one more scrape if Prometheus is due soon."""
        if self.server and not (linger and self.server.linger()):
            self.server.close()
        if self._discovery:
            self._discovery.is_withdrawn = True
