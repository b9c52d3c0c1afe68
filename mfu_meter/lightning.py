"""`MFUCallback`: the way in for Lightning."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mfu_meter.adapters import handover, lightning_private
from mfu_meter.adapters.lightning_loops import total_steps, wrap_loops, wrap_prediction
from mfu_meter.adapters.start_time import StartTime
from mfu_meter.adapters.trainers import run_folder_in
from mfu_meter.base.frameworks import LIGHTNING
from mfu_meter.core.core import Core
from mfu_meter.core.opening import open_core
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options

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
    if other := lightning_private.other_callback_class(Callback):
        Callback = type("Callback", (Callback, other), {})

_BAR_SECONDS = 0.5  # between updates of the progress bar's MFU, which is as fast as anyone can read it
_EAGER_BAR_STEPS = 10  # until the first MFU is known, the bar is offered one after each of these steps


class MFUCallback(Callback):
    """Meters each `Trainer.fit`. It takes the options of docs/options.md.

    MFU shows in the progress bar. The Trainer's loggers get the figures of `Meter.metrics`.
    Its state goes into checkpoints, so goodput covers restarts.
    With `no_grad="work"` it also meters each `Trainer.predict`.
    """

    _fit_core: Core | None = None  # only during a fit or a metered `predict`, and never in a pickle
    _stage = "fit"  # of that core
    _batches_to_log = 0  # before Lightning can next be due to log
    _steps_are_wrapped = True  # otherwise the batch hooks begin and end them
    _state_before_steps: dict[str, Any] | None = None  # which a `BatchSizeFinder` or the like goes back to

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = read_options(options)
        self._birth = StartTime()  # released pickles have it under this name
        self._meter = Meter._of(None)
        self._state: dict[str, Any] = {}  # loaded before a fit
        self._handover = handover.new_path(self)
        self._bar_due = 0.0
        self._eager_bar_steps = self._log_every = 0

    @property
    def meter(self) -> Meter:
        """The meter of the current fit or metered `predict`, or of the last one."""
        is_waiting_parent = self._fit_core is None and os.getpid() == self._birth.pid
        if is_waiting_parent and (left := handover.pick_up(self._handover)):
            self._meter = left
            self._birth.pop()
        return self._meter

    @property
    def _open_core(self) -> Core | None:
        """Its user may have closed the fit's meter."""
        return self._fit_core if self._fit_core and self._fit_core.is_open else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_prediction = stage == "predict" and self._options.no_grad == "work" and not self._open_core
        if stage != "fit" and not is_prediction:
            return
        self._close(RuntimeError())  # an earlier fit may have raised where that could not be seen
        if lightning_private.is_tuning(trainer):
            return  # its steps are undone, and its time is the first fit's startup
        self._stage = "predict" if is_prediction else "fit"
        created_at = self._birth.pop()
        wants_folder = not (is_prediction or getattr(trainer, "fast_dev_run", False) or trainer.barebones)
        core = self._fit_core = open_core(
            [pl_module],
            self._options,
            created_at=None if os.path.exists(self._handover) else created_at,  # a worker's fit has used it
            late_folder=run_folder_in(trainer.default_root_dir) if wants_folder else None,
        )
        if core is None:
            return
        self._meter, core.exit_status.may_end_early = Meter._of(core), True
        core.measurement.framework = LIGHTNING
        if is_prediction:
            wrap_prediction(core, trainer)
            return
        self._bar_due, self._eager_bar_steps = 0.0, _EAGER_BAR_STEPS
        self._state_before_steps, core.loop.trains = None, True
        self._steps_are_wrapped = wrap_loops(core, trainer)
        if self._state:
            self.load_state_dict(self._state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches_to_log = 0
        logs_here = self._open_core and trainer.loggers and trainer.is_global_zero
        self._log_every = trainer.log_every_n_steps if logs_here else 0  # type: ignore[attr-defined]
        self._expect_steps(trainer, has_ended=False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._steps_are_wrapped and self._fit_core:
            self._fit_core.recorder.begin_step(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (core := self._fit_core) is None:
            return
        if not self._steps_are_wrapped:
            core.recorder.end_step()
        self._batches_to_log -= 1
        if self._batches_to_log <= 0 and self._log_every:
            core.problems.attempt("logging to Lightning", self._log_if_due, core, trainer)
        now = core.loop.last_step_at
        if now is not None and now >= self._bar_due:
            core.problems.attempt("showing MFU in the progress bar", self._show, core, trainer, now)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._expect_steps(trainer, has_ended=True)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._fit_core and not (checkpoint.get("callbacks") or {}).get(self.state_key):
            # Lightning will not call `load_state_dict`, so the core would not warn of the missing state.
            self._fit_core.storage.load_state_dict(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._state = {}
        if stage == self._stage:
            self._close(None)

    def state_dict(self) -> dict[str, Any]:
        state = self._state or self.meter.state_dict()
        if (core := self._open_core) and not core.loop.steps_begun:
            self._state_before_steps = state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = {} if self._fit_core else state_dict
        if (core := self._open_core) and state_dict == self._state_before_steps:
            core.storage.start_over()  # that state is from before the core knew which run it continues
        elif self._fit_core:
            self._fit_core.storage.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_fit_core"}
        return {**state, "_log_every": 0}

    def _expect_steps(self, trainer: Trainer, *, has_ended: bool) -> None:
        """At the end, Lightning's count is final if it has reached the total."""
        if core := self._open_core:
            with core.problems.guard("reading the number of steps"):
                if (total := total_steps(trainer)) and not (has_ended and trainer.global_step < total):
                    core.measurement.expect_steps(total, trainer.global_step)

    def _log_if_due(self, core: Core, trainer: Trainer) -> None:
        step = lightning_private.logging_step(trainer)
        # That count rises by at most one with each batch, so it need not be read again any sooner.
        self._batches_to_log = -(step + 1) % self._log_every
        if not self._batches_to_log and not lightning_private.is_accumulating(trainer):
            figures = core.recent()
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=step)

    def _show(self, core: Core, trainer: Trainer, now: float) -> None:
        is_shown = trainer.progress_bar_callback is not None and trainer.is_global_zero
        mfu = core.recent().get("mfu") if is_shown else None
        if mfu is not None:
            trainer.progress_bar_metrics["mfu"] = mfu
        self._eager_bar_steps -= 1
        if mfu is not None or self._eager_bar_steps <= 0:
            self._bar_due = now + _BAR_SECONDS

    def _close(self, error: BaseException | None) -> None:
        if (core := self._fit_core) is None:
            return
        self._fit_core, self._log_every = None, 0
        core.close_after(error)
        # In a worker that the callback's maker has spawned.
        if os.getpid() != self._birth.pid == os.getppid():
            with core.problems.guard("handing the last figures to the parent process"):
                handover.leave(self._handover, core)
