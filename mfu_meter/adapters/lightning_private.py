"""Every part of Lightning that the meter leans on and that Lightning does not promise to keep.

It imports no Lightning at first, since `lightning.pytorch` and `pytorch_lightning` each have classes of their own,
and a trainer shows which of them is in use.
"""

from importlib import import_module, metadata
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER_MODULES = tuple(f"{package}.trainer.trainer" for package in _PACKAGES)
# These start the other ranks by running the script again, with the command that these functions of theirs give.
LAUNCHER_MODULES = tuple(
    f"{package}.strategies.launchers.subprocess_script"
    for package in (*_PACKAGES, "lightning.fabric", "lightning_fabric")
)
LAUNCH_COMMAND = "_basic_subprocess_cmd"
HYDRA_LAUNCH_COMMAND = "_hydra_subprocess_cmd"  # which gives the working directory too


def logging_step(trainer: Any) -> int:
    """The count by which Lightning times its own logging, and labels what it logs."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def other_callback_class(known: type) -> type | None:
    """`pytorch_lightning`'s, if that is installed too and is older than 2.6, and so refuses any other callback."""
    try:
        release = tuple(map(int, metadata.version("pytorch-lightning").split(".")[:2]))
        other = import_module("pytorch_lightning").Callback if (2, 0) <= release < (2, 6) else known
    except Exception:  # then the program cannot be using it
        return None
    return None if other is known else other


def is_tuning(trainer: Any) -> bool:
    """Whether a `Tuner` has started the Trainer, and will stop it once its search is over."""
    return any(getattr(callback, "_early_exit", False) is True for callback in trainer.callbacks)


def step_loops(trainer: Any) -> list[type]:
    """The classes whose `run` is one training step. It is given the loop first, and the step's keywords last."""
    loop = trainer.fit_loop.epoch_loop
    return [type(loop.automatic_optimization), type(loop.manual_optimization)]


def validation_loop(trainer: Any) -> type:
    """The class whose `run` is a whole validation."""
    return type(trainer.fit_loop.epoch_loop.val_loop)


def combined_loader(trainer: Any) -> Any:
    """The class through which every batch is fetched. Its `__next__` gives the batch first, and then two indices."""
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return import_module(f"{package}.utilities.combined_loader").CombinedLoader
