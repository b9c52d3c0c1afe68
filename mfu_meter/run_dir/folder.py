"""A run's folder on disk: the ledger, one file of figures for each rank, and a lock.

ledger.json                  the whole run, from rank 0
ranks/<launch>-<rank>.json   each rank's latest snapshot
earlier/<time>/              runs that used this folder before: finished, or of other programs or names
job-<launch>/                a job that started while another held the lock
"""

import errno
import os
import secrets
import sys
import threading
import time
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
            if _try_lock(_held[path]):
                return True
        except OSError:
            self.unlock()
            raise
        self.unlock()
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

    def set_aside(self, original: bytes | None = None) -> Path:
        """Move the ledger out of the way. `original` is its content, if it has been written over since."""
        target = self.path / f"ledger.json.set-aside-{_stamp()}"
        if original is None:
            self.ledger_path.rename(target)
        else:
            replace_file(target, original, durable=True)
        return target

    def archive(self, ledger: Ledger) -> None:
        # The program is in the name, so that finding its run does not take reading those of a whole sweep.
        target = (
            self.path
            / "earlier"
            / (f"{_stamp()}-{file_name(ledger.program)}" if ledger.program else _stamp())
        )
        (target / "ranks").mkdir(parents=True)
        for path in [self.ledger_path, *self._rank_paths(ledger.launch)]:
            path.rename(target / path.relative_to(self.path))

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


def _try_lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # others mean that it cannot lock at all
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
