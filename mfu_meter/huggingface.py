"""`MFUTrainerCallback`: the way in for the Hugging Face Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mfu_meter.adapters import huggingface_loop
from mfu_meter.adapters.start_time import StartTime
from mfu_meter.adapters.trainers import run_folder_in
from mfu_meter.core.interface import Core
from mfu_meter.core.null import NullCore
from mfu_meter.core.opening import open_core
from mfu_meter.meter import Meter
from mfu_meter.options import Keywords, read_options

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError:
    raise ModuleNotFoundError("MFUTrainerCallback needs: pip install transformers accelerate") from None

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MFUTrainerCallback(TrainerCallback):
    """Meters each `Trainer.train`. It takes the options of docs/options.md.

    The training logs get `mfu`, `tflops_per_second`, `tokens_per_second` and `goodput`. Its state goes
    into checkpoints, so goodput covers `resume_from_checkpoint`.
    """

    _train_core: Core = NullCore()  # a live one only during a `train`, and never in a pickle

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = read_options(options)
        self._birth = StartTime()  # released pickles have it under this name
        self.meter = Meter._of(self._train_core)  # of the current `train`, or of the last one

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(failed=True)  # `auto_find_batch_size` starts over after an error
        core = self._train_core = open_core(
            [], self._options, created_at=self._birth.pop(), late_folder=run_folder_in(args.output_dir)
        )
        if not core.is_open:
            return
        self.meter = Meter._of(core)
        with core.problems.guard("hooking into the Trainer"):
            huggingface_loop.wrap_trainer(core, huggingface_loop.calling_instance_of(Trainer), self._close)
        if state.global_step:
            with core.problems.guard("loading the meter's state"):
                core.load_state_dict(huggingface_loop.saved_state(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(failed=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_train_core"}

    def _close(self, *, failed: bool) -> None:
        core, self._train_core = self._train_core, NullCore()
        core.close(failed=failed)
