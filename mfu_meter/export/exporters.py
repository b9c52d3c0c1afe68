"""Opens and closes the ways out that the options ask for."""

from collections.abc import Callable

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

_PERIOD_SECONDS = 5


class Exporters:
    def __init__(
        self, options: Options, rank_info: RankInfo, details: Callable[[], Details], problems: Problems
    ) -> None:
        self.server: Server | None = None
        self.workers: list[Worker] = []
        self._discovery: Discovery | None = None
        collector = MeterCollector(details, options.labels or {})
        if options.registry is not None:
            with problems.guard("joining the registry"):
                registry.join(options.registry, collector)
        if options.port is not None:
            try:
                port = options.port and options.port + rank_info.local_rank
                self.server = Server(collector.own_registry(), options.host, port, problems)
            except OSError as error:
                message = f"cannot listen on host={options.host!r} ({describe(error)}), so nothing is served."
                problems.count(f"{message} Use one of this machine's addresses.", key="listening")
        tasks: list[tuple[str, Callable[[], None], float]] = []
        if options.push_url:
            push = Push(options.push_url, collector)
            tasks.append(
                (f"pushing to {push.url}", push, min(_PERIOD_SECONDS + rank_info.world_size / 100, 60))
            )
        if folder := options.textfile_dir:
            tasks.append((f"writing to textfile_dir {folder}", Textfile(folder, collector), _PERIOD_SECONDS))
        if (folder := options.discovery_dir) and self.server:
            self._discovery = Discovery(folder, options.host, self.server.port, details)
            tasks.append((f"writing to discovery_dir {folder}", self._discovery, 12 * _PERIOD_SECONDS))
        self.workers = [Worker(*task, problems) for task in tasks]

    def refresh(self) -> None:
        for worker in self.workers:
            worker.nudge()

    def stop_serving(self, *, linger: bool) -> None:
        if self.server and not (linger and self.server.linger()):
            self.server.close()
        if self._discovery:
            self._discovery.is_withdrawn = True
