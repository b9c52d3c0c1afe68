"""Tells Prometheus where /metrics is, through a `file_sd` file that lasts as long as it is served."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from mfu_meter.base.addresses import reachable_address
from mfu_meter.base.files import replace_file
from mfu_meter.export.stale import Period, rank_path, remove_stale_files
from mfu_meter.snapshot import Details

# A file is removed only by its last writer: the next meter may have the same name as one that still lingers.
_writers: WeakValueDictionary[Path, "Discovery"] = WeakValueDictionary()


class Discovery:
    """Each call brings the file up to date. Its worker's thread and the server's may both call it."""

    def __init__(self, folder: Path, host: str, port: int, details: Callable[[], Details]) -> None:
        self._content = json.dumps([{"targets": [reachable_address(host, port)]}]).encode()
        self._folder = folder
        self._details = details
        self._path: Path | None = None
        self._lock, self._renewals = threading.Lock(), Period()
        self.is_withdrawn = False

    def __call__(self) -> None:
        with self._lock:
            self._update()

    def _update(self) -> None:
        details = self._details()
        path = None if self.is_withdrawn else rank_path(self._folder, details, ".json")
        if self._path is not None and path != self._path:
            if _writers.get(self._path, self) is self:
                self._path.unlink(missing_ok=True)
            self._path = None
        if path is None:
            return
        if self._path is None or not path.exists():
            _writers[path] = self
            replace_file(path, self._content)
            self._path = path
        if self._renewals.is_due():  # seldom, since Prometheus then reads the whole folder again
            path.touch()
            if details.rank == 0:
                remove_stale_files(path)
