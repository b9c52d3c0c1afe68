"""Keeps a run's folder up to date from a background thread. Training never touches the disk itself."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mfu_meter.base.background import Worker, within
from mfu_meter.base.problems import Problems
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.goodput.resume import LastLaunch
from mfu_meter.goodput.run import Run
from mfu_meter.goodput.state import Ledger
from mfu_meter.hardware import launch as launches
from mfu_meter.run_dir.folder import Folder
from mfu_meter.run_dir.hang import latest_hang
from mfu_meter.run_dir.job_progress import caught_up, job_progress
from mfu_meter.run_dir.rank_files import RankFiles
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import decode, encode

_LEDGER_SECONDS = 1.5  # about the most that a `kill -9` can turn from steps into downtime
_READ_SECONDS = 1.0  # for which the caller waits for the disk; a healthy one answers far sooner
_FOLLOWING_TRIES = 100  # a few minutes, after which a rank takes it that it shares no disk with rank 0
_RANK_FILES_PER_SECOND = 50  # of a whole job, to spare the filesystem
_LONGEST_RANK_SECONDS = 300
_HURRIED_FILES_PER_SECOND, _LONGEST_HURRY_SECONDS = 1000, 15
_PAST = "past"  # the topic under which the group's store has rank 0's ledger


class _Found(NamedTuple):
    """The ledger that was in the folder, with its bytes in case it must be archived after it is written over."""

    ledger: Ledger
    original: bytes


class RunDirWriter:
    """Rank 0 holds the folder's lock and writes the ledger, and every rank writes a file of its own.

    After `__init__`, only the worker's thread touches its state, but for its public methods.
    """

    def __init__(
        self,
        path: Path,
        run: Run,
        details: Callable[[], Details],
        schedule: Callable[[], int | None],
        problems: Problems,
    ) -> None:
        self.path, self._schedule = path, schedule
        self._home = self._folder = Folder(path)  # they differ if another live job has the first
        self._run = run
        self._details = details
        self._problems = problems
        self._is_taken = self._is_open = self._has_removed_old_ranks = False
        self._found: _Found | None = None
        self._earlier: tuple[Folder, Ledger] | None = None  # this program's run, if another has followed it
        self._has_added_up = self._has_checked_launch = False
        self._written: Details | None = None  # this rank's last file
        self._told_launch: str | None = None  # the launch whose past rank 0 has put in the store
        self._following_tries = _FOLLOWING_TRIES
        self._rank_due = 0.0
        self._has_looked = threading.Event()
        run.awaits_ledger = True
        period_seconds = _LEDGER_SECONDS + run.rank_info.world_size / _RANK_FILES_PER_SECOND
        # A little less, so that a write that is due does not just miss the worker's tick.
        self._rank_seconds = min(period_seconds, _LONGEST_RANK_SECONDS) - 0.1
        self.worker = Worker(f"writing to run_dir {path}", self._write, _LEDGER_SECONDS, problems)
        if not self._has_looked.wait(_READ_SECONDS):
            problems.warn(
                f"run_dir {path} is slow to answer. Training goes on, and its ledger is read later."
            )

    @property
    def folder(self) -> Path:
        """That it writes to, which is not `path` if another live job has that."""
        return self._folder.path

    def peers(self, own: Details) -> RankFiles:
        """`own` and the other ranks' latest figures, if the disk gives them up in good time."""
        files = within(_READ_SECONDS, lambda: self._folder.read_ranks_beside(own)) or RankFiles([own])
        if files.left_out:
            first, *rest = files.left_out
            more = f", with {len(rest)} more that `mfu-meter report` names" if rest else ""
            self._problems.warn(f"{first}, so the report leaves it out{more}.", key="rank files")
        return files

    def write_soon(self) -> None:
        """This rank's file too, though it is not due. The ranks of a large job spread that over a few seconds."""
        spread = min(self._run.rank_info.rank // _HURRIED_FILES_PER_SECOND, _LONGEST_HURRY_SECONDS)
        self._rank_due = min(self._rank_due, time.monotonic() + spread)
        self.worker.nudge()

    def catch_up_with_leader(self) -> None:
        """Before the last figures are taken, for a run that ends before the worker has heard from rank 0."""
        run = self._run
        if (
            run.rank_info.rank
            and run.rank_info.launch_key
            and self._following_tries
            and not run.follows_leader
        ):
            within(_READ_SECONDS, self._follow)

    def _write(self) -> None:
        is_leader, details = self._run.rank_info.rank == 0, None
        try:
            try:
                self._check_launch()
                self._open() if is_leader else self._follow()
            finally:
                self._has_looked.set()
            self._add_up_last_launch()
            details = self._details()
            if is_leader and not self._write_ledger(details):
                return
            is_stuck = any(each.is_overdue for each in details.stillnesses)  # as in its very first fetch
            if (self._run.is_resolved or is_stuck) and (details.closed or time.monotonic() >= self._rank_due):
                self._rank_due = time.monotonic() + self._rank_seconds
                self._folder.write_rank(details)
                written, self._written = self._written, details
                if written and written.launch != details.launch:
                    self._folder.remove_rank(written)
                if is_leader and self._run.is_resolved and not self._has_removed_old_ranks:
                    self._has_removed_old_ranks = True
                    self._folder.remove_ranks(but_of_launch=details.launch)
        finally:
            if (details or self._details()).closed:
                self._home.unlock()

    def _check_launch(self) -> None:
        if self._run.rank_info.launch_key and not self._has_checked_launch:
            details = self._details()
            if details.reading.sums.calls and not details.closed:
                self._has_checked_launch = True
                self._run.check_launch()

    def _open(self) -> None:
        if self._is_open:
            return
        try:
            self._home.unlock()
            self._is_taken = not self._home.lock()
        finally:  # a ledger is worth reading even from a disk that takes no writes
            if self._run.awaits_ledger:
                ledger, program = None if self._is_taken else self._read_ledger(), self._run.rank_info.program
                if ledger and program and self._run.is_of_another_program(ledger):
                    self._earlier = self._home.archived(program.digest)
                self._run.found(ledger, self._earlier[1] if self._earlier else None)
        self._is_open = True

    def _read_ledger(self) -> Ledger | None:
        try:
            ledger = self._home.read_ledger()
        except Unreadable as reason:
            self._problems.warn(
                f"{self._home.ledger_path} {reason}, so it was set aside as {self._home.set_aside().name}. The "
                "run's totals come from its checkpoint, if it has one."
            )
            return None
        self._found = _Found(ledger, self._home.ledger_path.read_bytes()) if ledger else None
        return ledger

    def _add_up_last_launch(self) -> None:
        """Once, before its ranks' files are removed. There may be thousands, so nothing waits for this."""
        if self._found is None or self._has_added_up:
            return
        self._has_added_up = True
        for folder, ledger in filter(None, [(self._home, self._found.ledger), self._earlier]):
            with suppress(OSError):
                ranks = (files := folder.read_ranks_of(ledger)).ranks
                self._run.found_hang(ledger, latest_hang(ranks, files.stale, is_alive=False))
                if len(ranks) > 1 and ranks[0].rank == 0:
                    self._run.found_ranks(ledger, LastLaunch(caught_up(ranks[0], ranks), job_progress(ranks)))

    def _write_ledger(self, details: Details) -> bool:
        """False while it is too early to tell whose folder this is."""
        run = self._run
        displaces = self._found is not None and self._found.ledger.run_id != run.past.run_id
        if (displaces or self._is_taken) and not run.is_settled:
            return False
        own = run.ledger(details.reading, details.taken_at, details.status, self._schedule())
        self._tell_other_ranks(own)
        earlier = self._earlier if self._earlier and self._earlier[1].run_id == run.past.run_id else None
        continued = earlier[1] if earlier else self._found.ledger if self._found and not displaces else None
        if continued and continued.is_over and not details.reading.sums.calls:
            return False  # a relaunch that finds nothing left to do must not spoil the finished figures
        if self._is_taken and self._folder is self._home:
            self._folder = self._home.beside(run.rank_info.launch)
            self._problems.warn(
                f"another live job is using run_dir {self._home.path}, so this one writes to "
                f"{self._folder.path}. Give each job a run_dir of its own."
            )
        if displaces and self._found is not None:
            self._home.archive(*self._found)
            self._found = None
        self._folder.write_ledger(own)
        if earlier:
            self._earlier = None
            earlier[0].remove_run(earlier[1].launch)
        return True

    def _tell_other_ranks(self, ledger: Ledger) -> None:
        """Once, for those that do not share this disk."""
        if self._run.rank_info.launch_key and ledger.before_launch and self._told_launch != ledger.launch:
            self._told_launch = ledger.launch
            launches.offer(
                ledger.launch, _PAST, encode(replace(ledger, history=[], points=(), hang=None)).decode()
            )

    def _follow(self) -> None:
        """Rank 0 decides what the job continues. The others read that from its ledger, or from the store."""
        run = self._run
        if run.follows_leader or not self._following_tries:
            return
        self._following_tries -= run.is_settled
        beside = self._home.beside(run.rank_info.launch)
        self._folder = beside if beside.path.is_dir() else self._home
        try:
            ledger = self._folder.read_ledger()
        except Unreadable:
            ledger = None
        run.found(ledger)
        is_asking = run.rank_info.launch_key and run.is_resolved and not run.follows_leader
        if is_asking and (told := launches.offered(run.rank_info.launch, _PAST)):
            run.found(decode(Ledger, told))
