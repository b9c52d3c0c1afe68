"""`MFUCallback`: the way in for Lightning."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mfu_meter.adapters.lightning_loops import wrap_loops
from mfu_meter.adapters.trainers import Birth, logged_figures, run_folder_in
from mfu_meter.base.files import replace_file
from mfu_meter.core.exit_status import is_failure
from mfu_meter.core.live import Core
from mfu_meter.core.support import is_on
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options
from mfu_meter.snapshot import Details
from mfu_meter.stored.formats import decode, encode

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from typing_extensions import Unpack
else:
    try:
        from lightning.pytorch import Callback
    except ModuleNotFoundError:
        try:
            from pytorch_lightning import Callback
        except ModuleNotFoundError:
            raise ModuleNotFoundError("MFUCallback needs Lightning: pip install lightning") from None

_BAR_SECONDS = 0.5
_EAGER_BAR_STEPS = 10  # until the first MFU is known, the bar is offered one after each of these steps


class MFUCallback(Callback):
    """Meters each `Trainer.fit`. It takes the options of docs/options.md.

    MFU shows in the progress bar. The Trainer's loggers get `mfu`, `tflops_per_second`,
    `tokens_per_second` and `goodput`. Its state goes into checkpoints, so goodput covers restarts.
    """

    _steps_are_wrapped = True

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = read_options(options)
        self._birth = Birth()
        self._meter = Meter._of(None)
        self._core: Core | None = None  # during a fit
        self._state: dict[str, Any] = {}  # loaded before a fit
        # `ddp_spawn` trains a copy of this callback in another process, which leaves its figures here.
        self._handover = Path(tempfile.gettempdir(), f"mfu_meter-{secrets.token_hex(12)}.json")
        weakref.finalize(self, _remove, self._handover, os.getpid())
        self._bar_due = 0.0
        self._eager_bar_steps = self._log_every = 0
        self._epoch_loop: Any = None

    @property
    def meter(self) -> Meter:
        """The meter of the current fit, or of the last one."""
        if self._core is None and os.getpid() == self._birth.pid:
            with suppress(OSError, ValueError):
                handed = json.loads(self._handover.read_bytes())
                self._meter = Meter._of(None, decode(Details, handed["details"]), handed["state"])
                self._birth.take()
                self._handover.unlink()
        return self._meter

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or not is_on(self._options):
            return
        self._close(failed=True)
        created_at = self._birth.take()
        wants_folder = not (getattr(trainer, "fast_dev_run", False) or trainer.barebones)
        core = self._core = Core(
            [pl_module],
            self._options,
            created_at=None if os.path.exists(self._handover) else created_at,
            late_folder=run_folder_in(trainer.default_root_dir) if wants_folder else None,
        )
        self._meter = Meter._of(core)
        self._bar_due, self._eager_bar_steps = 0.0, _EAGER_BAR_STEPS
        self._steps_are_wrapped = wrap_loops(core, trainer)
        if self._state:
            self.load_state_dict(self._state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_loop = getattr(trainer.fit_loop, "epoch_loop", None)
        logs_here = trainer.loggers and trainer.is_global_zero
        self._log_every = trainer.log_every_n_steps if logs_here else 0  # type: ignore[attr-defined]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._core is not None and not self._steps_are_wrapped:
            self._core.recorder.begin_step(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        core = self._core
        if core is None:
            return
        if not self._steps_are_wrapped:
            core.recorder.end_step()
        try:
            # The count by which Lightning times its own logging. No public attribute has it.
            if self._log_every and not (self._epoch_loop._batches_that_stepped + 1) % self._log_every:
                self._log(core, trainer)
        except Exception as error:
            core.problems.failed("logging to Lightning", error)
        if (core.recorder.last_step_at or 0) >= self._bar_due:
            with core.problems.guard("showing MFU in the progress bar"):
                self._show(core, trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._core and not (checkpoint.get("callbacks") or {}).get(self.state_key):
            self._core.load_state_dict(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(failed=is_failure(exception))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._state = {}
        if stage == "fit":
            self._close(failed=False)

    def state_dict(self) -> dict[str, Any]:
        return self._state or self.meter.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = {} if self._core else state_dict
        if self._core:
            self._core.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_core": None, "_epoch_loop": None}

    def _log(self, core: Core, trainer: Trainer) -> None:
        if not trainer.fit_loop._should_accumulate():
            figures = logged_figures(core)
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=self._epoch_loop._batches_that_stepped)

    def _show(self, core: Core, trainer: Trainer) -> None:
        is_shown = trainer.progress_bar_callback is not None and trainer.is_global_zero
        mfu = core.recorder.glance()[0].mfu if is_shown else None
        if mfu is not None:
            trainer.progress_bar_metrics["mfu"] = mfu
        self._eager_bar_steps -= 1
        if mfu is not None or self._eager_bar_steps <= 0:
            self._bar_due = (core.recorder.last_step_at or 0) + _BAR_SECONDS

    def _close(self, *, failed: bool) -> None:
        core, self._core, self._epoch_loop = self._core, None, None
        if core is None:
            return
        core.close(failed=failed)
        if core.run.rank_info.rank == 0 and os.getpid() != self._birth.pid == os.getppid():
            with core.problems.guard("handing the last figures to the parent process"):
                handed = {"details": encode(core.details()).decode(), "state": core.state_dict()}
                replace_file(self._handover, json.dumps(handed).encode())


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()
