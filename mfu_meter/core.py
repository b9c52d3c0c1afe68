"""One live meter's parts, wired together, from opening to closing. Every way in drives one of these."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mfu_meter import ending
from mfu_meter.background import Worker
from mfu_meter.export import server
from mfu_meter.export.outlets import Outlets
from mfu_meter.flops.models import Models
from mfu_meter.goodput.formats import State
from mfu_meter.goodput.keeper import Keeper
from mfu_meter.goodput.run import Run
from mfu_meter.hardware.peak import main_precision
from mfu_meter.options import Options, as_text
from mfu_meter.problems import Problems
from mfu_meter.recorder import Recorder
from mfu_meter.records import Unreadable
from mfu_meter.report.text import print_report, report_text
from mfu_meter.snapshot import Details
from mfu_meter.timing import clocks

_CLOSING_SECONDS = 3
NO_STATE = "the checkpoint holds no meter state, so nothing is known of the time before it."

open_cores: list[Core] = []
# Called as the next core opens. `mfu-meter run` stands down this way for a script that has its own meter.
when_opened: list[Callable[[], object]] = []
cores_opened = 0


class Core:
    options: Options

    def __init__(
        self,
        models: list[nn.Module],
        options: Options,
        *,
        created_at: float | None = None,
        late_folder: Callable[[str], Path] | None = None,
    ) -> None:
        """`created_at` backdates the start. `late_folder` gives a `run_dir` once the run's name is settled."""
        global cores_opened
        cores_opened += 1
        while when_opened:
            when_opened.pop()()
        if hasattr(sys, "ps1"):  # a notebook cell that is run again must get its port and its folder back
            for idle in [core for core in open_cores if core.options == options]:
                idle.close()
        self.options = options
        self.problems = Problems(options.strict)
        self.models = Models(models)
        self.closing = ExitStack()  # what an adapter wants done first
        self._time = clocks.system_time()
        now = self._time.monotonic()
        self._epoch = self._time.wall() - now
        started = now if created_at is None else min(created_at - self._epoch, now)
        self._hostname = as_text(socket.gethostname())
        self._late_folder = None if options.run_dir else late_folder
        self._final: Details | None = None
        self._failed_exit_at: int | None = None
        self._keeper: Keeper | None = None
        self.outlets: Outlets | None = None
        self.recorder = Recorder(self.models, options, self.problems, self._time.monotonic, started)
        self.recorder.before_first_step = self._settle
        self.recorder.after_checkpoint = self._checkpoint_saved
        self.run = Run(options, self.problems, started + self._epoch)
        open_cores.append(self)
        # Registered anew, so that it runs before the exit handlers of whatever was set up earlier.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)
        self.recorder.start()
        self.closing.callback(ending.exits.use(self.note_exit))
        self._open_folder(options.run_dir)
        with self.problems.guard("starting the exporters"):
            self.outlets = Outlets(options, self.run.seat, self.details, self.problems)

    @property
    def port(self) -> int | None:
        return self.outlets.server.port if self.outlets and self.outlets.server else None

    @property
    def is_open(self) -> bool:
        return self in open_cores

    @property
    def is_exiting_on_failure(self) -> bool:
        return self._failed_exit_at == self.recorder.steps_begun  # an exit can be caught, and training go on

    def note_exit(self, failed: bool) -> None:
        self._failed_exit_at = self.recorder.steps_begun if failed else None

    def details(self) -> Details:
        """For any thread."""
        if self._final is not None:
            return replace(self._final, errors=self.problems.errors)
        recorder, run, seat = self.recorder, self.run, self.run.seat
        recorder.catch_up(wait=False)
        reading = recorder.read()
        estimator, appraiser = recorder.estimator, recorder.estimator.appraiser
        peaks = appraiser.peaks
        return Details(
            run=run.name,
            launch=seat.launch,
            rank=seat.rank,
            world_size=seat.world_size,
            hostname=self._hostname,
            reading=reading,
            totals=run.totals(reading),
            history=run.history(reading),
            taken_at=self._time.wall(),
            last_step_at=self._on_wall(recorder.last_step_at),
            last_checkpoint_at=self._on_wall(recorder.last_checkpoint_at),
            errors=self.problems.errors,
            device=peaks.device.name if peaks.device else None,
            gpu_uuid=peaks.device.uuid if peaks.device else "",
            peak_source=peaks.source,
            peaks_by_precision=peaks.by_precision,
            precision=self.options.precision or main_precision(reading.flops_by_precision),
            attention=self.options.attention,
            counted_steps=estimator.counted_steps,
            flops_are_given=estimator.flops_are_given,
            uncounted_ops=appraiser.uncounted,
            doubts=appraiser.doubts,
            padding_share=estimator.padding.share,
        )

    def report(self) -> str:
        own = self.details()
        if self._keeper is None or own.world_size == 1 or own.rank != 0:
            return report_text([own])
        files = self._keeper.peers(own)
        return report_text(files.ranks, files.left_out)

    def state_dict(self) -> dict[str, Any]:
        with self.problems.guard("saving the meter's state"):
            self.recorder.catch_up(wait=True)
            details = self.details()
            state = self.run.state(details.reading, details.taken_at).as_dict()
            if self.is_open and self.run.is_settled:  # before that, a loader may only be asking for its keys
                self.recorder.last_checkpoint_at = self._time.monotonic()
                self._nudge_keeper()
            return state
        return {}

    def load_state_dict(self, data: object) -> None:
        with self.problems.guard("loading the meter's state"):
            if data is None or data == {}:
                return self.problems.warn(NO_STATE)
            try:
                state = State.from_dict(data)
            except Unreadable as reason:
                return self.problems.count(
                    f"the checkpoint's meter state {reason}; it is ignored.", key="state"
                )
            self.recorder.catch_up(wait=True)
            self.run.awaits_ledger |= self._keeper is None and self._late_folder is not None
            self.run.load(state, self.recorder.read())
            self._settle()
        return None

    def close(self, *, failed: bool = False) -> None:
        if not self.is_open:
            return
        open_cores.remove(self)
        with ExitStack() as rest:  # in reverse order, and each even if another raises
            rest.callback(self._attempt, "printing the summary", self._print_summary)
            rest.callback(self._attempt, "flushing the last figures", lambda: self._flush(failed))
            rest.callback(self._attempt, "taking the last figures", lambda: self._freeze(failed))
            rest.callback(self._attempt, "undoing patches", self.recorder.stop)
            rest.callback(self._attempt, "removing hooks", self.closing.close)

    def disown(self) -> None:
        self.recorder.disown()
        self._keeper = None

    def _attempt(self, doing: str, action: Callable[[], object]) -> None:
        with self.problems.guard(doing):
            action()

    def _freeze(self, failed: bool) -> None:
        self._final = replace(self.details(), closed=True, finished=not failed)

    def _flush(self, failed: bool) -> None:
        workers = [self._keeper.worker] if self._keeper else []
        try:
            if self.outlets:
                workers += self.outlets.workers
                self.outlets.stop_serving(linger=not failed)
        finally:
            Worker.finish(workers, _CLOSING_SECONDS)

    def _print_summary(self) -> None:
        if self.options.summary and self.run.seat.rank == 0:
            print_report(self.report())

    def _settle(self) -> None:
        with self.problems.guard("working out what the run continues"):
            self.run.settle()
            if self._keeper is None and self._late_folder is not None:
                self._open_folder(self._late_folder(self.run.name))
            self._nudge_keeper()
            if self.outlets:
                self.outlets.refresh()

    def _open_folder(self, path: Path | None) -> None:
        if path is not None:
            with self.problems.guard("opening run_dir"):
                self._keeper = Keeper(path, self.run, self.details, self.problems)

    def _checkpoint_saved(self) -> None:
        with self.problems.guard("noting a checkpoint"):
            self.run.checkpoint_saved(self.recorder.read())
            self._nudge_keeper()

    def _nudge_keeper(self) -> None:
        if self._keeper:
            self._keeper.worker.nudge()

    def _on_wall(self, moment: float | None) -> float | None:
        # Against the wall clock as it is now, which is the one that Prometheus will subtract it from.
        return None if moment is None else self._time.wall() - (self._time.monotonic() - moment)


def _close_at_exit() -> None:
    for core in open_cores[::-1]:
        core.close(failed=core.is_exiting_on_failure or ending.died_of_an_exception())
    server.wait_for_last_scrapes()


def _disown_in_child() -> None:
    server.disown_all()
    while open_cores:
        open_cores.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
