"""A meter that is on: its parts, and its life from opening to closing."""

import math
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from mfu_meter.base.addresses import reachable_address
from mfu_meter.base.background import finish_all
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core.exit_status import Ending, ExitStatus, ending_here
from mfu_meter.core.measurement import Measurement
from mfu_meter.core.process import open_cores
from mfu_meter.core.storage import Storage
from mfu_meter.export.exporters import Exporters
from mfu_meter.export.trackers import tracker_figures
from mfu_meter.flops.models import Models
from mfu_meter.goodput.run import Run
from mfu_meter.goodput.status import ENDED, FAILED, FINISHED
from mfu_meter.live.pages import LivePages
from mfu_meter.live.status_lines import StatusLines
from mfu_meter.options import Options
from mfu_meter.report.job import Job
from mfu_meter.report.summary import summary_text
from mfu_meter.report.text import job_text, print_report
from mfu_meter.snapshot import Details
from mfu_meter.timing import clocks
from mfu_meter.timing.timeline import Closing

_CLOSING_SECONDS = 3  # for the last writes and pushes: longer than a push's timeout
_MOST_STEPS_TO_AN_UPDATE = 256  # for which a resume waits to see the optimizer
_MOST_LIVE_RANKS = 128  # whose files the live page reads. More would take the training process over a second.


class Core:
    """What every way in talks to. Its `recorder` and `rollouts` are for the training thread, and the rest for any.

    No method raises anything of its own, except under the option `strict`. A tentative core shows nothing outside
    the process until `confirm`.
    """

    def __init__(
        self,
        models: list[nn.Module],
        options: Options,
        created_at: float | None,
        late_folder: Callable[[str], Path] | None,
        is_tentative: bool,
    ) -> None:
        self.options, self.models, self.problems = options, Models(models), Problems(options.strict)
        self.closing = Cleanup()  # what an adapter has installed, undone first as the core closes
        # Whether this core can see no more steps, and may be closed. It is given the models of one that is opening.
        self.is_left_over: Callable[[list[nn.Module]], bool] = lambda new_models: False
        self.prints_summary = bool(options.summary)
        time = clocks.system_time()
        now = time.monotonic()
        epoch = time.wall() - now
        # The devices were held while the process started. Not so in a notebook, which may have sat idle for days.
        is_first = not (open_cores.has_had_a_run or hasattr(sys, "ps1"))
        earlier = (created_at, time.process_start() if is_first else None)
        started = min([now, *(each - epoch for each in earlier if each is not None)])
        self._run = Run(options, self.problems, started + epoch, is_tentative)
        self.measurement = Measurement(self._run, self.models, options, self.problems, time, started)
        self.recorder, self.rollouts = self.measurement.recorder, self.measurement.rollouts
        self.loop = self.recorder.loop
        self.exit_status = ExitStatus(self.loop)
        late_folder = None if options.run_dir else late_folder
        self.storage = Storage(self._run, self.measurement, self.details, self.problems, late_folder)
        self.storage.is_new_launch = is_first
        self.storage.when_resolved = lambda: self._exporters.refresh() if self._exporters else None
        self.measurement.hangs.when_changed = self._tell_of_stillness
        self.measurement.hangs.is_saving = lambda: self.storage.saves.is_open
        self.recorder.before_first_step, self.recorder.on_checkup = self._before_first_step, self._check_up
        self._is_tentative = is_tentative
        self._exporters: Exporters | None = None
        self._final: Details | None = None  # once it is closed

    @property
    def is_open(self) -> bool:
        return self in open_cores

    @property
    def port(self) -> int | None:
        return self._exporters.server.port if self._exporters and self._exporters.server else None

    def start(self) -> None:
        self.measurement.start()
        with self.problems.guard("watching for sys.exit"):
            self.exit_status.watch(self.closing)
        self.problems.attempt("watching for saves", self.storage.saves.watch, self.closing)
        if not self._is_tentative:
            self._open_ways_out()

    def confirm(self) -> None:
        """A tentative core has a run. It does this by itself at its first step, if it expects any."""
        if self._is_tentative:
            self._is_tentative = False
            self._run.join_job()
            self.recorder.records.is_alone = self._run.rank_info.world_size == 1
            self._open_ways_out()
            if self.loop.steps_begun:
                self.storage.before_first_step()

    def start_exporting(self) -> None:
        """A tentative core that will most likely have a run may do so early, so that its start-up can be watched."""
        with self.problems.guard("starting the exporters"):
            if self._exporters is None:
                pages = LivePages(partial(self.job, _MOST_LIVE_RANKS), lambda: self._final is None)
                self._exporters = Exporters(
                    self.options, self._run.rank_info, self.details, pages, self.problems
                )

    def give_up_port(self) -> None:
        """A tentative core stops exporting until it is confirmed, since a worker may be the one that trains."""
        if self._is_tentative and (exporters := self._exporters):
            self._exporters = None
            exporters.withdraw()
            finish_all(exporters.workers, _CLOSING_SECONDS)

    def recent(self) -> dict[str, float]:
        """The figures for a progress bar or an experiment tracker. It is quick, and never waits for the device."""
        sums, step_seconds, wall_seconds = self.recorder.log.glance()
        sums = replace(sums, samples=None) if self.recorder.values.hides_samples else sums
        return tracker_figures(sums, self._run.goodput(step_seconds, wall_seconds))

    def details(self) -> Details:
        final = self._final
        return self.measurement.details() if final is None else replace(final, errors=self.problems.errors)

    def job(self, most_ranks: float = math.inf) -> Job:
        """What a report describes: this rank, and on rank 0 the others that are in the run's folder."""
        own, writer = self.details(), self.storage.writer
        if writer is None or not 1 < own.world_size <= most_ranks or own.rank != 0:
            return Job([own], is_from_rank=True)
        files = writer.peers(own)
        return Job(files.ranks, files.left_out, files.stale, is_from_rank=True)

    def close(self, failed: bool | None = None) -> None:
        """None leaves it to the core to judge how the run ended, from where the caller is."""
        told = Ending(FAILED if failed else FINISHED, is_sure=True)
        self.close_as(ending_here("close() was called") if failed is None else told)

    def close_after(self, error: BaseException | None) -> None:
        """The run has ended by this exception, or by none."""
        self.close_as(self.exit_status.after(error))

    def close_as_left_over(self) -> None:
        is_stored = self.options.run_dir and self.loop.steps_begun  # otherwise the guess changes nothing
        self.close_as(
            Ending(FINISHED, "a meter was still open when another took its place" if is_stored else None)
        )

    def close_as(self, how: Ending) -> None:
        if not self.is_open:
            return
        if how.assumption and self._run.rank_info.rank == 0:
            self.problems.warn(how.assumption)
        self.problems.attempt("telling how the run ended", self.exit_status.look_for_signals)
        rest = Cleanup()  # run from the last to the first, and each even if another raises or is interrupted
        rest.add(self.problems.attempt, "printing the summary", self._print_summary)
        rest.add(self.problems.attempt, "flushing the last figures", self._flush)
        rest.add(self.problems.attempt, "taking the last figures", self._freeze, how)
        rest.add(self.problems.attempt, "reading the profile", self.recorder.explainer.wait_for_profile)
        rest.add(self.problems.attempt, "undoing patches", self.measurement.stop)
        rest.add(self.problems.attempt, "removing hooks", self.closing.run)
        rest.add(self.problems.attempt, "following a save", self.storage.saves.finish)
        rest.add(open_cores.discard, self)
        rest.run()

    def disown(self) -> None:
        """In a forked child."""
        self.measurement.disown()
        self.storage.writer = None

    def _open_ways_out(self) -> None:
        open_cores.has_had_a_run = True
        if self.options.run_dir:
            self.storage.open_folder(self.options.run_dir)
        self.start_exporting()
        if self.prints_summary and self._run.rank_info.rank == 0:
            self.problems.attempt("starting the status lines", self._start_status_lines)

    def _start_status_lines(self) -> None:
        def address() -> str | None:
            return reachable_address(self.options.host, port) if (port := self.port) else None

        log = self.recorder.log
        lines = StatusLines(lambda: log.glance()[0], self.details, address, log.now, self.problems)
        self.closing.add(lines.stop)

    def _before_first_step(self) -> None:
        if self.loop.trains or self.options.no_grad == "work":
            self.problems.attempt("opening the ways out", self.confirm)
        if not self._is_tentative:
            self.storage.before_first_step()
        self.measurement.before_first_step()

    def _tell_of_stillness(self) -> None:
        if writer := self.storage.writer:
            writer.write_soon()

    def _check_up(self) -> None:
        self.measurement.look_for_libraries()
        self.measurement.check_against_card()
        self.exit_status.look_for_signals()
        if self.loop.steps_begun > _MOST_STEPS_TO_AN_UPDATE:
            self.storage.settle()

    def _freeze(self, how: Ending) -> None:
        self.storage.settle()
        if self.storage.writer:
            self.storage.writer.catch_up_with_leader()
        status = self.exit_status.status_of(how, self.measurement.has_reached_total(self.details()))
        self.recorder.log.ending = Closing(has_failed=status == FAILED, is_done=status in (FINISHED, ENDED))
        if self.recorder.log.ending.is_done:
            self.measurement.hangs.withdraw_trailing_hang()
        ending = None if status == FINISHED else status
        self._final = replace(self.details(), closed=True, finished=not ending, ending=ending, activity=None)

    def _flush(self) -> None:
        workers = [self.storage.writer.worker] if self.storage.writer else []
        try:
            if self._exporters:
                workers += self._exporters.workers
                self._exporters.stop_serving(self._final.status if self._final else FAILED)
        finally:
            finish_all(workers, _CLOSING_SECONDS)

    def _print_summary(self) -> None:
        if self.prints_summary and self._run.rank_info.rank == 0:
            job, writer = self.job(), self.storage.writer
            more = (
                f"mfu-meter report {_as_typed(writer.folder)}"
                if writer
                else 'summary="full", or MFU_METER_SUMMARY=full'
            )
            print_report(job_text(job) if self.options.summary == "full" else summary_text(job, more))


def _as_typed(folder: Path) -> str:
    with suppress(ValueError, OSError):
        folder = folder.relative_to(Path.cwd())
    return shlex.quote(str(folder))
