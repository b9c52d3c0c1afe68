"""Writes a file for node_exporter's textfile collector. The last one stays, with the final figures."""

from pathlib import Path

from prometheus_client import generate_latest

from mfu_meter.base.files import replace_file
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.stale import Period, rank_path, remove_stale_files


class Textfile:
    def __init__(self, folder: Path, collector: MeterCollector, sweeps: bool) -> None:
        self._sweeps = Period() if sweeps else None
        self._folder = folder
        self._collector = collector
        self._path: Path | None = None
        self.is_withdrawn = False

    def __call__(self) -> None:
        if self.is_withdrawn:
            if self._path is not None:
                self._path.unlink(missing_ok=True)
            return
        scrape = self._collector.scrape()
        path = rank_path(self._folder, scrape.details, ".prom")
        if self._path not in (None, path):  # a resume has restored the run's name
            self._path.unlink(missing_ok=True)
        self._path = path
        replace_file(path, generate_latest(scrape))
        if self._sweeps and self._sweeps.is_due():
            remove_stale_files(path)
