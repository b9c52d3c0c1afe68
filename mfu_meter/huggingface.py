"""`MFUTrainerCallback`: the way in for the Hugging Face Trainer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from mfu_meter.adapters.trainers import Birth, in_phase, logged_figures, run_folder_in
from mfu_meter.core.exit_status import is_failure
from mfu_meter.core.live import Core
from mfu_meter.core.support import is_on
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options
from mfu_meter.timing.phases import CHECKPOINT, DATA_WAIT, EVAL
from mfu_meter.torch_glue.patches import Wrap, patch

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError:
    raise ModuleNotFoundError("MFUTrainerCallback needs: pip install transformers accelerate") from None

if TYPE_CHECKING:
    from typing_extensions import Unpack

# In `trainer_state.json`. Under the class's own name, a resume could swap the user's callback for a new one.
_STATE_KEY = "mfu_meter"


class MFUTrainerCallback(TrainerCallback):
    """Meters each `Trainer.train`. It takes the options of docs/options.md.

    The training logs get `mfu`, `tflops_per_second`, `tokens_per_second` and `goodput`. Its state goes
    into checkpoints, so goodput covers `resume_from_checkpoint`.
    """

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = read_options(options)
        self._birth = Birth()
        self._core: Core | None = None
        self.meter = Meter._of(None)  # of the current `train`, or of the last one

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not is_on(self._options):
            return
        self._close(failed=True)  # `auto_find_batch_size` starts over after an error
        core = self._core = Core(
            [], self._options, created_at=self._birth.take(), late_folder=run_folder_in(args.output_dir)
        )
        self.meter = Meter._of(core)
        with core.problems.guard("hooking into the Trainer"):
            trainer = _calling_trainer()
            self._wrap_what_has_no_hook(core, trainer)
            core.models.add(trainer.model_wrapped)
        if state.global_step:
            with core.problems.guard("loading the meter's state"):
                core.load_state_dict(state.stateful_callbacks.get(_STATE_KEY))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(failed=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_core": None}

    def _wrap_what_has_no_hook(self, core: Core, trainer: Any) -> None:
        recorder = core.recorder

        def beginning(original: Callable[..., Any]) -> Callable[..., Any]:
            def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                recorder.begin_step(inputs)
                return original(model, inputs, *args, **kwargs)

            return training_step

        def ending(original: Callable[..., Any]) -> Callable[..., Any]:
            def on_step_end(*args: Any, **kwargs: Any) -> Any:
                recorder.end_step()  # before any callback, wherever this one is in the list
                return original(*args, **kwargs)

            return on_step_end

        def closing_on_error(original: Callable[..., Any]) -> Callable[..., Any]:
            def guarded(*args: Any, **kwargs: Any) -> Any:
                try:
                    return original(*args, **kwargs)
                except BaseException as error:  # no hook tells of it
                    self._close(failed=is_failure(error))
                    raise

            return guarded

        def saving(original: Callable[..., Any]) -> Callable[..., Any]:
            def save(*args: Any, **kwargs: Any) -> Any:
                with core.problems.guard("saving the meter's state"):
                    trainer.state.stateful_callbacks[_STATE_KEY] = core.state_dict()
                return original(*args, **kwargs)

            return in_phase(recorder, CHECKPOINT)(save)

        def logging(original: Callable[..., Any]) -> Callable[..., Any]:
            def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
                with core.problems.guard("logging to the Trainer"):
                    if "loss" in logs or "train_runtime" in logs:
                        logs.update({**logged_figures(core), **logs})
                return original(logs, *args, **kwargs)

            return log

        wraps: list[tuple[Any, str, Wrap]] = [
            (trainer, "training_step", beginning),
            (trainer.callback_handler, "on_substep_end", ending),
            (trainer.callback_handler, "on_step_end", ending),
            (trainer, "get_batch_samples", in_phase(recorder, DATA_WAIT)),
            (trainer, "evaluate", in_phase(recorder, EVAL)),
            (trainer, "predict", in_phase(recorder, EVAL)),
            (trainer, "log", logging),
            (trainer, "_save_checkpoint", saving),
            # `train` has begun already. Early releases of version 5 have no method for an epoch.
            (trainer, "_run_epoch" if hasattr(trainer, "_run_epoch") else "training_step", closing_on_error),
        ]
        for owner, name, wrap in wraps:
            with core.problems.guard(f"wrapping the Trainer's {name}"):
                patch(core.closing, owner, name, wrap)

    def _close(self, *, failed: bool) -> None:
        core, self._core = self._core, None
        if core:
            core.close(failed=failed)


def _calling_trainer() -> Trainer:
    """No hook is given the Trainer or the batch, and hooks on a compiled model do not run."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and isinstance(found := frame.f_locals.get("self"), Trainer):
            return found
        frame = frame.f_back
    raise LookupError("the callback was not called by a transformers.Trainer")
