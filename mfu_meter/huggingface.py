"""`MFUTrainerCallback`: the way in for the Hugging Face Trainer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from mfu_meter.adapters import huggingface_loop
from mfu_meter.adapters.start_time import StartTime
from mfu_meter.adapters.trainers import run_folder_in
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.frameworks import HUGGING_FACE
from mfu_meter.core.core import Core
from mfu_meter.core.opening import open_core
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options
from mfu_meter.torch_glue.patches import Shared, patch

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError:
    raise ModuleNotFoundError("MFUTrainerCallback needs: pip install transformers accelerate") from None

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MFUTrainerCallback(TrainerCallback):
    """Meters each `Trainer.train`. It takes the options of docs/options.md.

    The training logs get the figures of `Meter.metrics`. Its state goes
    into checkpoints, so goodput covers `resume_from_checkpoint`. With `no_grad="work"` it also meters each
    `Trainer.predict`. The failed tries of `auto_find_batch_size` are lost work of the same run.
    """

    _train_core: Core | None = None  # only during a `train` or a metered `predict`, and never in a pickle
    _search: object = None  # the call of `train` which that core meters, if it has `auto_find_batch_size`

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = read_options(options)
        self._birth = StartTime()  # released pickles have it under this name
        self.meter = Meter._of(None)  # of the current one of those, or of the last
        self._await_predictions()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        search = huggingface_loop.batch_size_search(args)
        if (core := self._train_core) and search is not None and search is self._search:
            with core.problems.guard("following auto_find_batch_size"):
                huggingface_loop.begin_next_try(core, huggingface_loop.calling_instance_of(Trainer))
                core.measurement.expect_steps(state.max_steps, state.global_step)
            return
        self._close(RuntimeError())  # an earlier `train` may have raised where that could not be seen
        core = self._train_core = open_core(
            [], self._options, created_at=self._birth.pop(), late_folder=run_folder_in(args.output_dir)
        )
        if core is None:
            return
        self.meter, self._search, core.exit_status.may_end_early = Meter._of(core), search, True
        core.measurement.framework = HUGGING_FACE
        with core.problems.guard("hooking into the Trainer"):
            huggingface_loop.wrap_trainer(core, huggingface_loop.calling_instance_of(Trainer), self._close)
            core.measurement.expect_steps(state.max_steps, state.global_step)
        if state.global_step:
            with core.problems.guard("loading the meter's state"):
                core.storage.load_state_dict(huggingface_loop.saved_state(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if core := self._train_core:
            with core.problems.guard("reading the number of steps"):
                if state.global_step >= state.max_steps:
                    core.measurement.expect_steps(state.max_steps, state.global_step)
        self._close(None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_train_core", "_search")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._await_predictions()

    def _await_predictions(self) -> None:
        """No hook comes before a prediction's first batch, so the Trainer's class is patched while this lives."""
        if self._options.enabled and self._options.no_grad == "work":
            until = Cleanup()
            weakref.finalize(self, until.run)
            _predictions.use(until, until)

    @classmethod
    def _metering(cls, original: Callable[..., Any]) -> Callable[..., Any]:
        def predict(trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(original, trainer, *args, **kwargs)
            callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, cls)]
            return cls._predict(callbacks[0], trainer, run) if callbacks else run()

        return predict

    def _predict(self, trainer: Trainer, predict: Callable[[], Any]) -> Any:
        is_evaluation = self._train_core and self._train_core.is_open  # during training
        if is_evaluation or self._options.no_grad != "work":
            return predict()
        core = self._train_core = open_core([], self._options, created_at=self._birth.pop())
        try:
            if core is not None:
                self.meter = Meter._of(core)
                with core.problems.guard("hooking into the Trainer"):
                    huggingface_loop.wrap_prediction(core, trainer)
            result = predict()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)
        return result

    def _close(self, error: BaseException | None) -> None:
        core, self._train_core, self._search = self._train_core, None, None
        if core is not None:
            core.close_after(error)


_predictions = Shared(lambda until: patch(until, Trainer, "predict", MFUTrainerCallback._metering))  # noqa: SLF001
