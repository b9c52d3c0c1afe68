"""A meter that is on: its parts, and its life from opening to closing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mfu_meter.base.background import finish_all
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import Problems
from mfu_meter.core import exit_calls
from mfu_meter.core.exit_status import Ending, ProcessEnding, ending_here, is_failure
from mfu_meter.core.measurement import Measurement
from mfu_meter.core.process import open_cores
from mfu_meter.core.storage import Storage
from mfu_meter.export.exporters import Exporters
from mfu_meter.export.trackers import tracker_figures
from mfu_meter.flops.models import Models
from mfu_meter.goodput.run import Run
from mfu_meter.options import Options
from mfu_meter.report.job import Job
from mfu_meter.report.text import job_text, print_report
from mfu_meter.snapshot import Details
from mfu_meter.timing import clocks
from mfu_meter.timing.marks import Note
from mfu_meter.timing.phases import STEP

_CLOSING_SECONDS = 3  # for the last writes and pushes: longer than a push's timeout


class LiveCore:
    """It is an `InferringCore` to adapters, and an `OpenCore` to the process. Those explain its methods."""

    def __init__(
        self,
        models: list[nn.Module],
        options: Options,
        created_at: float | None,
        late_folder: Callable[[str], Path] | None,
        is_tentative: bool,
    ) -> None:
        self.options = options
        self._is_tentative = is_tentative
        self.problems = Problems(options.strict)
        self.models = Models(models)
        self.closing = Cleanup()
        self.is_left_over: Callable[[list[nn.Module]], bool] = lambda new_models: False
        time = clocks.system_time()
        now = time.monotonic()
        epoch = time.wall() - now
        started = now if created_at is None else min(created_at - epoch, now)
        self._run = Run(options, self.problems, started + epoch, is_tentative)
        is_alone = self._run.rank_info.world_size == 1
        self._measurement = Measurement(self.models, options, self.problems, time, started, is_alone=is_alone)
        late_folder = None if options.run_dir else late_folder
        self._storage = Storage(self._run, self._measurement, self.details, self.problems, late_folder)
        self._exporters: Exporters | None = None
        self._prints_summary = options.summary
        self._process = ProcessEnding()
        self._last_exit: tuple[int, Ending] | None = None  # after how many steps, and how
        self._final: Details | None = None  # once it is closed
        recorder = self._recorder = self._measurement.recorder
        recorder.before_first_step = self._before_first_step
        recorder.checkpoints.when_saved = self._storage.checkpoint_saved
        self.loop = recorder.loop
        # These run in every step, so they are the recorder's own methods, with no call in between.
        self.begin_step, self.end_step = recorder.begin_step, recorder.end_step
        self.enter, self.leave = recorder.enter, recorder.leave
        self.switch, self.now = recorder.switch, time.monotonic
        self.rollouts, self.pipelines = self._measurement.rollouts, self._measurement.pipelines
        self.begin_rollout, self.end_rollout = self.rollouts.begin_rollout, self.rollouts.end_rollout

    def start(self) -> None:
        self._measurement.start()
        with self.problems.guard("watching for sys.exit"):
            exit_calls.exits.use(self.closing, self._exit_called)
        if not self._is_tentative:
            self._open_ways_out()

    def confirm(self) -> None:
        if self._is_tentative:
            self._is_tentative = False
            self._run.join_job()
            self._measurement.estimators.records.is_alone = self._run.rank_info.world_size == 1
            self._open_ways_out()
            if self.loop.steps_begun:
                self._resolve_resume()

    def _open_ways_out(self) -> None:
        if self.options.run_dir:
            self._storage.open_folder(self.options.run_dir)
        self.start_exporting()

    def start_exporting(self) -> None:
        with self.problems.guard("starting the exporters"):
            if self._exporters is None:
                self._exporters = Exporters(self.options, self._run.rank_info, self.details, self.problems)

    def give_up_port(self) -> None:
        if self._is_tentative and (exporters := self._exporters):
            self._exporters = None
            exporters.withdraw()
            finish_all(exporters.workers, _CLOSING_SECONDS)

    @property
    def is_open(self) -> bool:
        return self in open_cores

    @property
    def is_in_forked_worker(self) -> bool:
        return self._process.is_forked_worker

    @property
    def port(self) -> int | None:
        return self._exporters.server.port if self._exporters and self._exporters.server else None

    # Steps

    def add_call(self, batch: Any, *, is_new_batch: bool, is_own: bool = False) -> None:
        self._recorder.add_call(batch, is_new_batch=is_new_batch, is_own=is_own)

    def abandon_step(self, *, was_eval: bool = False) -> None:
        self._recorder.abandon_step(Note.WAS_EVAL if was_eval else Note.ABANDONED)

    def expect_training(self) -> None:
        self.loop.trains = True

    def expect_steps(self, total: int, done: int | None = None) -> None:
        self._measurement.expect_steps(total, done)

    def watch_passes(self) -> None:
        with self.problems.guard("hooking the models"):
            self.rollouts.watch_passes()

    @property
    def step_seconds(self) -> float:
        return self._recorder.estimator.planner.step_seconds

    @property
    def awaits_save(self) -> bool:
        return self._recorder.checkpoints.awaits_save(self.loop.steps_begun)

    def move_here(self) -> None:
        self._recorder.move_here()

    def split_every_step(self) -> None:
        self._recorder.split_every_step()

    def fingerprint(self) -> int:
        return self._recorder.fingerprint

    def add_to_fingerprint(self, tag: int) -> None:
        self._recorder.offset.value += tag

    def end_step_earlier(self, fingerprint: int | None, *, is_followed_at_once: bool) -> None:
        if is_followed_at_once:
            self._recorder.between.gapless_step = self.loop.steps_begun
            self._recorder.estimator.gaps.absent += 1
        if fingerprint is not None:
            self._recorder.fingerprint = fingerprint
        self._recorder.switch(STEP, Note.ENDED_EARLIER)
        self._measurement.explainer.ended_earlier()
        self._recorder.end_step()

    def doubt(self, sentence: str) -> None:
        self._measurement.estimators.records.doubt(sentence)

    def add_missed(self, flops: float | None) -> None:
        estimator = self._recorder.estimator
        if flops is None and estimator.last_key and (last := estimator.model.predict(estimator.last_key)):
            flops = last.cost.work.flops
        estimator.accuracy.add_missed(flops or 0)

    @property
    def gap_flops(self) -> float:
        return self._recorder.estimator.gaps.usual_flops

    # Figures and state

    def recent(self) -> dict[str, float]:
        glance = self._measurement.log.glance()
        return tracker_figures(glance.recent, self._run.goodput(glance.step_seconds, glance.wall_seconds))

    def details(self) -> Details:
        if self._final is not None:
            return replace(self._final, errors=self.problems.errors)
        return self._measurement.details(self._run)

    def job(self) -> Job:
        own, writer = self.details(), self._storage.writer
        if writer is None or own.world_size == 1 or own.rank != 0:
            return Job([own], is_from_rank=True)
        files = writer.peers(own)
        return Job(files.ranks, files.left_out, is_from_rank=True)

    def report(self) -> str:
        return job_text(self.job())

    def state_dict(self) -> dict[str, Any]:
        with self.problems.guard("saving the meter's state"):
            return self._storage.state_dict(is_open=self.is_open)
        return {}

    def load_state_dict(self, data: object) -> None:
        with self.problems.guard("loading the meter's state"):
            if self._storage.load_state_dict(data):
                self._resolve_resume()

    def start_over(self) -> None:
        with self.problems.guard("booking the steps so far as lost"):
            self._storage.start_over()

    def _before_first_step(self) -> None:
        if self.loop.trains or self.options.no_grad == "work":
            with self.problems.guard("opening the ways out"):
                self.confirm()
        if not self._is_tentative:
            self._resolve_resume()
        self._measurement.before_first_step()

    def _resolve_resume(self) -> None:
        with self.problems.guard("working out what the run continues"):
            self._storage.resolve_resume()
            if self._exporters:
                self._exporters.refresh()

    # Closing

    def skip_summary(self) -> None:
        self._prints_summary = False

    def close(self, failed: bool | None = None) -> None:
        self._end(ending_here("close() was called") if failed is None else Ending(bool(failed)))

    def close_after(self, error: BaseException | None) -> None:
        self._end(self._ending_by(error))

    def close_as_left_over(self) -> None:
        is_stored = self.options.run_dir and self.loop.steps_begun  # otherwise the guess changes nothing
        self._end(Ending(False, "a meter was still open when another took its place" if is_stored else None))

    def note_script_ended(self, error: BaseException | None) -> None:
        self._note_exit(self._ending_by(error))

    def close_at_exit(self) -> None:
        how = Ending(False)
        with self.problems.guard("telling how the run ended"):
            how = self._process.at_exit(self._standing_exit)
        self._end(how)

    def disown(self) -> None:
        self._measurement.disown()
        self._storage.writer = None

    @property
    def _standing_exit(self) -> Ending | None:
        """The last exit, unless a step has followed it: an exit can be caught, and training go on."""
        steps, how = self._last_exit or (None, None)
        return how if steps == self.loop.steps_begun else None

    def _note_exit(self, how: Ending) -> None:
        self._last_exit = self.loop.steps_begun, how

    def _exit_called(self, how: Ending) -> None:
        if threading.get_ident() in (threading.main_thread().ident, self.loop.thread):
            self._note_exit(how)  # in any other thread it ends only that thread

    def _ending_by(self, error: BaseException | None) -> Ending:
        """A `sys.exit(0)` in a signal handler is a failure, which its exception does not show."""
        if is_failure(error):
            return Ending(True)
        last_exit = self._standing_exit if type(error) is SystemExit else None
        return last_exit or Ending(False)

    def _end(self, how: Ending) -> None:
        if not self.is_open:
            return
        if how.assumption and self._run.rank_info.rank == 0:
            self.problems.warn(how.assumption)
        rest = Cleanup()  # run from the last to the first, and each even if another raises or is interrupted
        rest.add(self._attempt, "printing the summary", self._print_summary)
        rest.add(self._attempt, "flushing the last figures", lambda: self._flush(how.failed))
        rest.add(self._attempt, "taking the last figures", lambda: self._freeze(how.failed))
        rest.add(self._attempt, "reading the profile", self._measurement.explainer.wait_for_profile)
        rest.add(self._attempt, "undoing patches", self._measurement.stop)
        rest.add(self._attempt, "removing hooks", self.closing.run)
        rest.add(open_cores.discard, self)
        rest.run()

    def _attempt(self, doing: str, action: Callable[[], object]) -> None:
        with self.problems.guard(doing):
            action()

    def _freeze(self, failed: bool) -> None:
        if self._storage.writer:
            self._storage.writer.catch_up_with_leader()
        self._final = replace(self.details(), closed=True, finished=not failed)

    def _flush(self, failed: bool) -> None:
        workers = [self._storage.writer.worker] if self._storage.writer else []
        try:
            if self._exporters:
                workers += self._exporters.workers
                self._exporters.stop_serving(linger=not failed)
        finally:
            finish_all(workers, _CLOSING_SECONDS)

    def _print_summary(self) -> None:
        if self._prints_summary and self._run.rank_info.rank == 0:
            print_report(self.report())
