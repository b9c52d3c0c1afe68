"""Saves and restores a run: its state in the user's checkpoints, and its folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mfu_meter.base.problems import Problems
from mfu_meter.base.versioned_json import Unreadable
from mfu_meter.core.exit_status import in_signal_handler
from mfu_meter.core.measurement import ENDING_PATIENCE_SECONDS, Measurement
from mfu_meter.goodput.run import Run
from mfu_meter.run_dir.writer import RunDirWriter
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import state_as_dict, state_from_dict
from mfu_meter.timing.phases import CHECKPOINT

_SAVING_PATIENCE_SECONDS = 120  # a save waits for the device anyway, and its state should hold every step
_NO_STATE = "the checkpoint holds no meter state, so nothing is known of the time before it."


class Storage:
    """`late_folder` names the folder from the run's name, which a resume may still change until the first step."""

    def __init__(
        self,
        run: Run,
        measurement: Measurement,
        details: Callable[[], Details],
        problems: Problems,
        late_folder: Callable[[str], Path] | None,
    ) -> None:
        self.writer: RunDirWriter | None = None
        self._run = run
        self._measurement = measurement
        self._details = details
        self._problems = problems
        self._late_folder = late_folder

    def open_folder(self, path: Path) -> None:
        with self._problems.guard("opening run_dir"):
            self.writer = RunDirWriter(path, self._run, self._details, self._problems)

    def resolve_resume(self) -> None:
        """No checkpoint is still to come, so decide which run this is."""
        self._run.resolve_resume()
        if self.writer is None and self._late_folder is not None:
            self.open_folder(self._late_folder(self._run.name))
        self._write_soon()

    def state_dict(self, *, is_open: bool) -> dict[str, Any]:
        self._wait_for_device()
        details, recorder = self._details(), self._measurement.recorder
        state = state_as_dict(self._run.state(details.reading, details.taken_at))
        if is_open and self._run.is_resolved:  # before that, a loader may only be asking for its keys
            if recorder.loop.phase != CHECKPOINT:  # whose end will tell whether the save worked
                recorder.checkpoints.state_taken(recorder.log.now(), recorder.loop.steps_begun)
            self._write_soon()
        return state

    def load_state_dict(self, data: object) -> bool:
        """Whether it could be used."""
        if data is None or data == {}:
            self._problems.warn(_NO_STATE)
            return False
        try:
            state = state_from_dict(data)
        except Unreadable as reason:
            self._problems.count(f"the checkpoint's meter state {reason}; it is ignored.", key="state")
            return False
        self._wait_for_device()
        self._run.awaits_ledger |= self.writer is None and self._late_folder is not None
        self._run.load(state, self._measurement.log.read())
        return True

    def start_over(self) -> None:
        self._wait_for_device()
        self._run.start_over(self._measurement.log.read())

    def checkpoint_saved(self) -> None:
        with self._problems.guard("noting a checkpoint"):
            self._run.checkpoint_saved(self._measurement.log.read())
            self._write_soon()

    def _wait_for_device(self) -> None:
        patience_seconds = ENDING_PATIENCE_SECONDS if in_signal_handler() else _SAVING_PATIENCE_SECONDS
        if not self._measurement.catch_up(patience_seconds):
            self._problems.warn(
                "the device has not finished its steps, so the meter's state leaves them out."
            )

    def _write_soon(self) -> None:
        if self.writer:
            self.writer.worker.nudge()
