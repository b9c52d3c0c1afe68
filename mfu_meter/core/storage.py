"""Saves and restores a run: its state in the user's checkpoints, and its folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mfu_meter.base.background import within
from mfu_meter.base.problems import Problems
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.core.exit_status import in_signal_handler
from mfu_meter.core.measurement import ENDING_PATIENCE_SECONDS, Measurement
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
        self.when_resolved: Callable[[], object] = lambda: None
        self._run, self._measurement, self._details = run, measurement, details
        self._problems, self._late_folder = problems, late_folder
        self._loop, self._now = measurement.recorder.loop, measurement.recorder.log.now
        self._state_step: int | None = None  # after which the state was taken, while no save has followed
        self._checkpoint_before: float | None = None  # the time of the last one before that
        measurement.recorder.after_checkpoint = self._after_checkpoint

    @property
    def awaits_save(self) -> bool:
        """Whether the meter's state was taken since the last step, and has not been seen to be saved."""
        return self._state_step == self._loop.steps_begun

    def open_folder(self, path: Path) -> None:
        with self._problems.guard("opening run_dir"):
            self.writer = RunDirWriter(path, self._run, self._details, self._problems)

    def resolve_resume(self) -> None:
        """No checkpoint is still to come, so decide which run this is."""
        with self._problems.guard("working out what the run continues"):
            self._run.resolve_resume()
            if self.writer is None and (folder_of := self._late_folder):
                self._run.skip_finished_names(
                    lambda name: within(_READ_SECONDS, Folder(folder_of(name)).read_ledger)
                )
                self.open_folder(folder_of(self._run.name))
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
            self._run.load(state, self._measurement.read())
            self.resolve_resume()

    def start_over(self) -> None:
        """Training goes back to where this meter found it, so the steps so far are `lost`. It is no restart."""
        with self._problems.guard("booking the steps so far as lost"):
            self._wait_for_device()
            self._run.start_over(self._measurement.read())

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
