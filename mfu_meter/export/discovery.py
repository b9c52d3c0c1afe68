"""Tells Prometheus where /metrics is, through a `file_sd` file that lasts as long as the meter."""

import json
import socket
from collections.abc import Callable
from pathlib import Path

from mfu_meter.base.files import file_name, replace_file
from mfu_meter.export.server import address_of
from mfu_meter.snapshot import Details


class Discovery:
    def __init__(self, folder: Path, host: str, port: int, details: Callable[[], Details]) -> None:
        reachable = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self._content = json.dumps([{"targets": [address_of(reachable, port)]}]).encode()
        self._folder = folder
        self._details = details
        self._path: Path | None = None
        self.is_withdrawn = False

    def __call__(self) -> None:
        details = self._details()
        # Named by run and rank, so that a restart replaces the file that a crash left behind.
        path = (
            None
            if self.is_withdrawn
            else self._folder / f"mfu_meter-{file_name(details.run)}-{details.rank}.json"
        )
        if self._path is not None and path != self._path:
            self._path.unlink(missing_ok=True)
            self._path = None
        if path is not None and (self._path is None or not path.exists()):
            replace_file(path, self._content)
            self._path = path
