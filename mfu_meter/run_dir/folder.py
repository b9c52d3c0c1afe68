"""A run's folder on disk: the ledger, one file of figures for each rank, and a lock.

ledger.json                  the whole run, from rank 0
ranks/<launch>-<rank>.json   each rank's latest snapshot
earlier/<time>/              runs that used this folder before, and that the latest does not continue
job-<launch>/                a job that started while another held the lock
"""

import errno
import glob
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mfu_meter.base.files import file_name, replace_file
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.goodput.state import Ledger
from mfu_meter.run_dir.rank_files import RankFiles, rank_file_name, select_ranks
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import Stored, decode, encode

_LARGEST_BYTES = 16 * 2**20  # our files have tens of kB, so a larger one is not read into memory
_VARYING_LEVELS = 3  # the last folders of a path, as in Hydra's DATE/TIME/run
_LONGEST_SILENCE_SECONDS = 4  # of a live job's ledger
_MOST_RELATED = 500  # ledgers that are read in search of a run
_MOST_RUNS_IN_A_SECOND = 10  # whose folders in `earlier/` do not sort by time
# The descriptor of each lock file that this process holds, or -1 while it is being opened. A POSIX lock does not
# exclude its own process, and opening and closing the file a second time would release it.
_held: dict[Path, int] = {}
_held_lock = threading.Lock()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger_path = path / "ledger.json"
        self._lock_path: Path | None = None

    def beside(self, launch: str) -> "Folder":
        """The folder of a job that found this one locked."""
        return Folder(self.path / f"job-{file_name(launch)}")

    def lock(self) -> bool:
        """False if a live job has it. The lock dies with its process, and no fork inherits it."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = (self.path / ".lock").resolve()
        with _held_lock:
            if path in _held:
                return False
            _held[path] = -1
        self._lock_path = path
        try:
            _held[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            is_locked = _try_lock(_held[path])
            if is_locked or (is_locked is None and not self._is_being_written()):
                return True
        except OSError:
            self.unlock()
            raise
        self.unlock()
        return False

    def _is_being_written(self) -> bool:
        """On a disk without locks, a live job shows by its ledger, which it keeps writing."""
        with suppress(Unreadable, OSError):
            first = self.read_ledger()
            is_open = first is not None and not (first.finished or first.ending)
            if first and is_open and time.time() - first.saved_at < _LONGEST_SILENCE_SECONDS:
                time.sleep(_LONGEST_SILENCE_SECONDS)
                return self.read_ledger() != first
        return False

    def unlock(self) -> None:
        path, self._lock_path = self._lock_path, None
        if path is not None:
            if _held[path] >= 0:
                os.close(_held[path])
            del _held[path]

    def read_ledger(self) -> Ledger | None:
        return _read(Ledger, self.ledger_path)

    def write_ledger(self, ledger: Ledger) -> None:
        replace_file(self.ledger_path, encode(ledger), durable=True)

    def set_aside(self) -> Path:
        """Move a ledger that cannot be read out of the way."""
        return self.ledger_path.rename(self.path / f"ledger.json.set-aside-{_stamp()}")

    def archive(self, ledger: Ledger, original: bytes) -> None:
        """`original` is the ledger's file, which may have been written over since."""
        # The program is in the name, so that finding its run does not take reading those of a whole sweep.
        target = (
            self.path
            / "earlier"
            / (f"{_stamp()}-{file_name(ledger.program)}" if ledger.program else _stamp())
        )
        (target / "ranks").mkdir(parents=True)
        replace_file(target / self.ledger_path.name, original, durable=True)
        for path in self._rank_paths(ledger.launch):
            path.rename(target / path.relative_to(self.path))

    def related(self, text: str) -> Iterator[Ledger]:
        """The ledgers that hold this text, in `earlier/` and in folders whose paths differ only in their numbers.

        A folder that is named after a job's id or the time of day is another one at each launch.
        """
        parts = self.path.absolute().parts
        fixed = max(len(parts) - _VARYING_LEVELS, 1)
        patterns = (re.sub(r"\d+", "[0-9]*", glob.escape(part)) for part in parts[fixed:])
        alike = Path(*parts[:fixed]).glob("/".join([*patterns, self.ledger_path.name]))
        return _holding(
            text,
            {*alike, *self.path.absolute().glob("earlier/*/ledger.json")} - {self.ledger_path.absolute()},
        )

    def beside_it(self, text: str) -> Iterator[Ledger]:
        """Likewise, in the other folders of its parent."""
        return _holding(text, self.path.parent.glob("*/ledger.json"), most=_MOST_RUNS_IN_A_SECOND)

    def archived(self, program: str) -> "tuple[Folder, Ledger] | None":
        """The latest of that program's runs in `earlier/`."""
        runs = []
        for path in sorted(self.path.glob(f"earlier/*-{program}"))[-_MOST_RUNS_IN_A_SECOND:]:
            with suppress(Unreadable, OSError):
                if ledger := Folder(path).read_ledger():
                    runs.append((Folder(path), ledger))
        return max(runs, key=lambda run: run[1].saved_at, default=None)

    def remove_run(self, launch: str) -> None:
        """For an archived run that has been taken up again. Any other file in its folder stays."""
        with suppress(OSError):
            for path in [self.ledger_path, *self._rank_paths(launch)]:
                path.unlink()
            (self.path / "ranks").rmdir()
            self.path.rmdir()

    def write_rank(self, details: Details) -> None:
        if details.rank:  # reports read the history, which is most of the file, from rank 0 alone
            details = replace(details, history=[], reading=replace(details.reading, blocks=[]))
        replace_file(self._rank_path(details), encode(details))

    def remove_rank(self, details: Details) -> None:
        self._rank_path(details).unlink(missing_ok=True)

    def read_ranks(self) -> RankFiles:
        """The rank files of the latest launch."""
        ledger = None
        with suppress(Unreadable, OSError):  # the ranks' files are enough for a report
            ledger = self.read_ledger()
        return select_ranks(self._read_rank_files(None), ledger)

    def read_ranks_of(self, ledger: Ledger) -> RankFiles:
        """The rank files of the ledger's launch, though a later one may have begun to write its own."""
        return select_ranks(self._read_rank_files(ledger.launch), ledger)

    def read_ranks_beside(self, own: Details) -> RankFiles:
        """The rank files of this process's launch, with its own figures in place of its file."""
        return select_ranks({**self._read_rank_files(own.launch), self._rank_path(own): own}, own=own)

    def remove_ranks(self, *, but_of_launch: str) -> None:
        for path in set(self._rank_paths(None)) - set(self._rank_paths(but_of_launch)):
            with suppress(Unreadable, OSError):  # a file that is not a readable rank file may be the user's
                if _read(Details, path):
                    path.unlink()

    def _read_rank_files(self, launch: str | None) -> dict[Path, Details | Unreadable]:
        files: dict[Path, Details | Unreadable] = {}
        for path in sorted(self._rank_paths(launch)):
            try:
                if details := _read(Details, path):  # None if a new launch has just removed it
                    files[path] = details
            except Unreadable as reason:
                files[path] = reason
            except OSError as error:
                files[path] = Unreadable(f"cannot be read: {error.strerror}")
        return files

    def _rank_path(self, details: Details) -> Path:
        return self.path / "ranks" / rank_file_name(details)

    def _rank_paths(self, launch: str | None) -> list[Path]:
        return list((self.path / "ranks").glob(f"{file_name(launch) if launch else '*'}-*.json"))


def _holding(text: str, paths: Iterable[Path], most: int = _MOST_RELATED) -> Iterator[Ledger]:
    """The latest first."""
    times = {}
    for path in paths:
        with suppress(OSError):
            if (facts := path.stat()).st_size <= _LARGEST_BYTES:
                times[path] = facts.st_mtime
    for path in sorted(times, key=times.__getitem__, reverse=True)[:most]:
        with suppress(Unreadable, OSError):
            if text.encode() in (data := path.read_bytes()):
                yield decode(Ledger, data)


def _try_lock(descriptor: int) -> bool | None:
    """None if the disk cannot lock at all."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _read(kind: type[Stored], path: Path) -> Stored | None:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except IsADirectoryError:
        raise Unreadable("is a folder") from None
    if len(data) > _LARGEST_BYTES:
        raise Unreadable("is over 16 MB")
    return decode(kind, data)


def _stamp() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
