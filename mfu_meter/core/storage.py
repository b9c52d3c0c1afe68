"""Saves and restores a run: its state in the user's checkpoints, and its folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mfu_meter.base.background import within
from mfu_meter.base.problems import Problems
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.core.exit_status import in_signal_handler
from mfu_meter.core.measurement import ENDING_PATIENCE_SECONDS, Measurement
from mfu_meter.core.saves import SaveWatcher
from mfu_meter.core.training_state import TrainingState
from mfu_meter.goodput.run import Run
from mfu_meter.run_dir.folder import Folder
from mfu_meter.run_dir.writer import RunDirWriter
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import state_as_dict, state_from_dict
from mfu_meter.timing.phases import CHECKPOINT

_SAVING_PATIENCE_SECONDS = 120  # a save waits for the device anyway, and its state should hold every step
_READ_SECONDS = 1  # for which a run waits to hear whether its name is taken


class Storage:
    """`late_folder` names the folder from the run's name, which a resume may still change until the first step.

    Asking for the meter's state counts as a save, since many loops show no other sign of one. If a save then fails
    before the next step, the time of the last checkpoint goes back to what it was.
    """

    def __init__(
        self,
        run: Run,
        measurement: Measurement,
        details: Callable[[], Details],
        problems: Problems,
        late_folder: Callable[[str], Path] | None,
    ) -> None:
        self.writer: RunDirWriter | None = None
        self.is_new_launch = False  # and not the next trial of a sweep in this process
        self.when_resolved: Callable[[], object] = lambda: None
        self._run, self._measurement, self._details = run, measurement, details
        self._problems, self._late_folder = problems, late_folder
        self._loop, self._now = measurement.recorder.loop, measurement.recorder.log.now
        self._state_step: int | None = None  # after which the state was taken, while no save has followed
        self._checkpoint_before: float | None = None  # the time of the last one before that
        self._training = TrainingState(measurement.recorder.records.models)
        self._noted_step = 0  # the latest after which the weights were read
        recorder = measurement.recorder
        self.saves = SaveWatcher(recorder, lambda: run.rank_info.world_size, self._note_weights, problems)
        recorder.after_checkpoint, measurement.torch.before_first_update = (
            self._after_checkpoint,
            self._before_update,
        )

    @property
    def awaits_save(self) -> bool:
        """Whether the meter's state was taken since the last step, and has not been seen to be saved."""
        return self._state_step == self._loop.steps_begun

    def open_folder(self, path: Path) -> None:
        with self._problems.guard("opening run_dir"):
            self.writer = RunDirWriter(
                path, self._run, self._details, lambda: self._training.schedule, self._problems
            )

    def before_first_step(self) -> None:
        """No checkpoint is still to come, so decide which run this is."""
        run = self._run
        with self._problems.guard("working out what the run continues"):
            run.identity = replace(run.identity, model=self._training.shapes())
            if run.is_resolved:  # by the meter's state
                return
            run.awaits_evidence = True
            if self.writer and not self._loop.in_capture:
                run.restored(restored := self._training.read())
                self._resolve(restored.weights)
            else:
                self._resolve(None)
        if not run.needs_counts:
            self.settle()

    def settle(self) -> None:
        """No more evidence is to come."""
        if self._run.awaits_evidence:
            self._run.settle()
            self._write_soon()
            self.when_resolved()

    def state_dict(self) -> dict[str, Any]:
        with self._problems.guard("saving the meter's state"):
            self._wait_for_device()
            details, loop = self._details(), self._loop
            state = state_as_dict(self._run.state(details.reading, details.taken_at))
            if (
                loop.thread is not None and self._run.is_resolved
            ):  # before that, a loader may only want its keys
                if loop.phase != CHECKPOINT:  # whose end will tell whether the save worked
                    if not self.awaits_save:
                        self._checkpoint_before = loop.last_checkpoint_at
                    loop.last_checkpoint_at, self._state_step = self._now(), loop.steps_begun
                self._write_soon()
            return state
        return {}

    def load_state_dict(self, data: object) -> None:
        with self._problems.guard("loading the meter's state"):
            if data is None or data == {}:
                self._problems.warn(
                    "the checkpoint holds no meter state, so nothing is known of the time before it."
                )
                return
            try:
                state = state_from_dict(data)
            except Unreadable as reason:
                self._problems.count(f"the checkpoint's meter state {reason}; it is ignored.", key="state")
                return
            self._wait_for_device()
            self._run.awaits_ledger |= self.writer is None and self._late_folder is not None
            self._run.awaits_evidence = is_resume = not self._run.is_own(state)
            self._run.load(state, self._measurement.read())
            if is_resume:
                self._resolve(state.run_id)
        self.settle()

    def start_over(self) -> None:
        """Training goes back to where this meter found it, so the steps so far are `lost`. It is no restart."""
        with self._problems.guard("booking the steps so far as lost"):
            self._wait_for_device()
            self._run.start_over(self._measurement.read())

    def _resolve(self, sought: str | None) -> None:
        """`sought` is a text by which its ledger can be found in another folder."""
        run = self._run
        run.resolve_resume()
        if self.writer is None and (folder_of := self._late_folder):
            run.skip_finished_names(lambda name: within(_READ_SECONDS, Folder(folder_of(name)).read_ledger))
            if run.rank_info.program is None and run.has_default_name and self.is_new_launch:
                ledgers = Folder(folder_of(run.name)).beside_it(run.identity.command)
                run.retry_name(within(_READ_SECONDS, lambda: list(ledgers)) or ())
            self.open_folder(folder_of(run.name))
        if sought and (writer := self.writer) and run.rank_info.rank == 0 and not run.has_own_ledger:
            within(_READ_SECONDS, lambda: run.found_elsewhere(Folder(writer.path).related(sought)))

    def _before_update(self, optimizer: object) -> None:
        """The first one."""
        with self._problems.guard("reading the optimizer's count"):
            if self._measurement.options.run_dir or self._measurement.options.total_steps:
                self._training.follow(optimizer)
                self._run.restored(restored := self._training.read())
                if self._run.past.run_id is None:
                    self._measurement.note_restored(restored.updates)
        self.settle()

    def _note_weights(self) -> None:
        """They are being read, so a later launch may find them loaded. A save would wait for the device too."""
        if self._measurement.options.run_dir and self._noted_step != self._loop.steps_begun:
            self._noted_step = self._loop.steps_begun
            self._wait_for_device()
            self._run.note_point(self._training.read(), self._measurement.read())
            self._write_soon()

    def _after_checkpoint(self, has_raised: bool) -> None:
        if not has_raised:
            self._loop.last_checkpoint_at, self._state_step = self._now(), None
            with self._problems.guard("noting a checkpoint"):
                self._run.checkpoint_saved(self._measurement.read())
                self._write_soon()
        elif self.awaits_save:
            self._loop.last_checkpoint_at, self._state_step = self._checkpoint_before, None

    def _wait_for_device(self) -> None:
        patience_seconds = ENDING_PATIENCE_SECONDS if in_signal_handler() else _SAVING_PATIENCE_SECONDS
        if not self._measurement.catch_up(patience_seconds):
            self._problems.warn(
                "the device has not finished its steps, so the meter's state leaves them out."
            )

    def _write_soon(self) -> None:
        if self.writer:
            self.writer.worker.nudge()
