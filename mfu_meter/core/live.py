"""One live meter's parts, wired together, from opening to closing. Every way in drives one of these."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mfu_meter.base.background import Worker
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.base.text import as_text
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.core import exit_status as ending
from mfu_meter.core import leftovers
from mfu_meter.core.exit_status import Ending
from mfu_meter.core.recorder import ENDING_PATIENCE_SECONDS, Recorder
from mfu_meter.export import server
from mfu_meter.export.exporters import Exporters
from mfu_meter.flops.estimating.models import Models
from mfu_meter.goodput.run import Run
from mfu_meter.hardware.peak import main_precision
from mfu_meter.options import Options
from mfu_meter.report.text import print_report, report_text
from mfu_meter.run_dir.writer import RunDirWriter
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import state_as_dict, state_from_dict
from mfu_meter.timing import clocks
from mfu_meter.timing.phases import CHECKPOINT
from mfu_meter.torch_glue import mode_stack

_CLOSING_SECONDS = 3
_SAVING_PATIENCE_SECONDS = 120  # a save waits for the device anyway, and its state should hold every step
NO_STATE = "the checkpoint holds no meter state, so nothing is known of the time before it."

open_cores: list[Core] = []
# Called as the next core opens. `mfu-meter run` stands down this way for a script that has its own meter.
when_opened: list[Callable[[], object]] = []
cores_opened = 0
# A forked child keeps its parent's cores for good, since CUDA aborts a child that frees an event.
_inherited: list[Core] = []


class Core:
    options: Options
    recorder: Recorder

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
        for left in leftovers.left_over(open_cores, models, options):
            is_stored = left.options.run_dir and left.recorder.steps_begun  # or the guess changes nothing
            left.end(
                Ending(False, "a meter was still open when another took its place" if is_stored else None)
            )
        self.options = options
        self.problems = Problems(options.strict)
        self.models = Models(models)
        self.closing = Cleanup()  # what an adapter wants done first
        # Whether it can see no more steps. It is given the models of a meter that is opening.
        self.is_left_over: Callable[[list[nn.Module]], bool] = lambda new_models: False
        self._time = clocks.system_time()
        now = self._time.monotonic()
        self._epoch = self._time.wall() - now
        started = now if created_at is None else min(created_at - self._epoch, now)
        self._hostname = as_text(socket.gethostname())
        self._late_folder = None if options.run_dir else late_folder
        self._final: Details | None = None
        self._last_exit: tuple[int, Ending] | None = None
        self._process = ending.Process()
        self._keeper: RunDirWriter | None = None
        self.exporters: Exporters | None = None
        self.recorder = Recorder(self.models, options, self.problems, self._time, started)
        self.recorder.before_first_step = self._settle
        self.recorder.checkpoints.when_saved = self._checkpoint_saved
        self.run = Run(options, self.problems, started + self._epoch)
        open_cores.append(self)
        # Registered anew, so that it runs before the exit handlers of whatever was set up earlier.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)
        if self._process.is_forked_worker:  # which leaves by `os._exit`, past `atexit`
            multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
        self.recorder.start()
        with self.problems.guard("watching for sys.exit"):
            ending.exits.use(self.closing, self._exit_called)
        self._open_folder(options.run_dir)
        with self.problems.guard("starting the exporters"):
            self.exporters = Exporters(options, self.run.rank_info, self.details, self.problems)

    @property
    def port(self) -> int | None:
        return self.exporters.server.port if self.exporters and self.exporters.server else None

    @property
    def is_open(self) -> bool:
        return self in open_cores

    @property
    def last_exit(self) -> Ending | None:
        """None once a step has followed it: an exit can be caught, and training go on."""
        steps, how = self._last_exit or (None, None)
        return how if steps == self.recorder.steps_begun else None

    def note_exit(self, how: Ending) -> None:
        self._last_exit = self.recorder.steps_begun, how

    def details(self) -> Details:
        """For any thread."""
        if self._final is not None:
            return replace(self._final, errors=self.problems.errors)
        recorder, run, rank_info = self.recorder, self.run, self.run.rank_info
        recorder.catch_up()
        reading = recorder.read()
        estimator, appraiser = recorder.estimator, recorder.estimator.appraiser
        peaks = appraiser.peaks
        return Details(
            run=run.name,
            launch=rank_info.launch,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            hostname=self._hostname,
            reading=reading,
            totals=run.totals(reading),
            history=run.history(reading),
            taken_at=self._time.wall(),
            last_step_at=self._on_wall(recorder.last_step_at),
            last_checkpoint_at=self._on_wall(recorder.checkpoints.last_at),
            errors=self.problems.errors,
            device=peaks.device_info.name if peaks.device_info else None,
            gpu_uuid=peaks.device_info.uuid if peaks.device_info else "",
            peak_source=peaks.source,
            peaks_by_precision=peaks.by_precision,
            precision=self.options.precision or main_precision(reading.flops_by_precision),
            attention=self.options.attention,
            counted_steps=estimator.counted_steps,
            flops_are_given=estimator.flops_are_given,
            uncounted_ops=appraiser.uncounted,
            doubts=estimator.doubts,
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
            self._wait_for_device()
            details = self.details()
            state = state_as_dict(self.run.state(details.reading, details.taken_at))
            if self.is_open and self.run.is_settled:  # before that, a loader may only be asking for its keys
                if self.recorder.phase != CHECKPOINT:  # whose end will tell whether the save worked
                    self.recorder.checkpoints.state_taken(self._time.monotonic(), self.recorder.steps_begun)
                self._nudge_keeper()
            return state
        return {}

    def load_state_dict(self, data: object) -> None:
        with self.problems.guard("loading the meter's state"):
            if data is None or data == {}:
                return self.problems.warn(NO_STATE)
            try:
                state = state_from_dict(data)
            except Unreadable as reason:
                return self.problems.count(
                    f"the checkpoint's meter state {reason}; it is ignored.", key="state"
                )
            self._wait_for_device()
            self.run.awaits_ledger |= self._keeper is None and self._late_folder is not None
            self.run.load(state, self.recorder.read())
            self._settle()
        return None

    def end(self, how: Ending) -> None:
        """Close, and say what was assumed of how the run ended."""
        if self.is_open and how.assumption and self.run.rank_info.rank == 0:
            self.problems.warn(how.assumption)
        self.close(failed=how.failed)

    def close(self, *, failed: bool = False) -> None:
        if not self.is_open:
            return
        rest = Cleanup()  # in reverse order, and each even if another raises or is interrupted
        rest.add(self._attempt, "printing the summary", self._print_summary)
        rest.add(self._attempt, "flushing the last figures", lambda: self._flush(failed))
        rest.add(self._attempt, "taking the last figures", lambda: self._freeze(failed))
        rest.add(self._attempt, "undoing patches", self.recorder.stop)
        rest.add(self._attempt, "removing hooks", self.closing.run)
        rest.add(lambda: open_cores.remove(self) if self.is_open else None)
        rest.run()

    def disown(self) -> None:
        self.recorder.disown()
        self._keeper = None

    def _exit_called(self, how: Ending) -> None:
        if threading.get_ident() in (threading.main_thread().ident, self.recorder.thread):
            self.note_exit(how)  # in any other thread it ends only that thread

    def _wait_for_device(self) -> None:
        patience = ENDING_PATIENCE_SECONDS if ending.in_signal_handler() else _SAVING_PATIENCE_SECONDS
        if not self.recorder.catch_up(patience):
            self.problems.warn("the device has not finished its steps, so the meter's state leaves them out.")

    def _attempt(self, doing: str, action: Callable[[], object]) -> None:
        with self.problems.guard(doing):
            action()

    def _freeze(self, failed: bool) -> None:
        self._final = replace(self.details(), closed=True, finished=not failed)

    def _flush(self, failed: bool) -> None:
        workers = [self._keeper.worker] if self._keeper else []
        try:
            if self.exporters:
                workers += self.exporters.workers
                self.exporters.stop_serving(linger=not failed)
        finally:
            Worker.finish(workers, _CLOSING_SECONDS)

    def _print_summary(self) -> None:
        if self.options.summary and self.run.rank_info.rank == 0:
            print_report(self.report())

    def _settle(self) -> None:
        with self.problems.guard("working out what the run continues"):
            self.run.settle()
            if self._keeper is None and self._late_folder is not None:
                self._open_folder(self._late_folder(self.run.name))
            self._nudge_keeper()
            if self.exporters:
                self.exporters.refresh()

    def _open_folder(self, path: Path | None) -> None:
        if path is not None:
            with self.problems.guard("opening run_dir"):
                self._keeper = RunDirWriter(path, self.run, self.details, self.problems)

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


def script_ended(error: BaseException | None) -> None:
    """For `mfu-meter run`, which sees what the script raised."""
    for core in open_cores:
        if core.last_exit is None or error is None or ending.is_failure(error):
            core.note_exit(Ending(ending.is_failure(error)))


def _close_at_exit() -> None:
    for core in open_cores[::-1]:
        how = Ending(False)
        with core.problems.guard("telling how the run ended"):
            how = core._process.ending(core.last_exit)
        core.end(how)
    server.wait_for_last_scrapes()


def _disown_in_child() -> None:
    server.disown_all()
    while open_cores:
        _inherited.append(open_cores.pop())
        _inherited[-1].disown()
    mode_stack.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
