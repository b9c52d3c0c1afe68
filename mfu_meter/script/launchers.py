"""Follows a script through the launchers of Lightning and Hydra. It imports neither."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from mfu_meter.adapters import lightning_private


def meter_lightning_ranks(launcher: ModuleType) -> None:
    """Lightning starts the other ranks by running the script again."""
    plain = getattr(launcher, lightning_private.LAUNCH_COMMAND, None)
    with_hydra = getattr(launcher, lightning_private.HYDRA_LAUNCH_COMMAND, None)

    def hydra_command(*args: Any, **kwargs: Any) -> tuple[list[str], str]:
        command, folder = with_hydra(*args, **kwargs)  # type: ignore[misc]
        return _metered(command), folder

    if plain is not None:
        setattr(launcher, lightning_private.LAUNCH_COMMAND, lambda: _metered(plain()))
    if with_hydra is not None:
        setattr(launcher, lightning_private.HYDRA_LAUNCH_COMMAND, hydra_command)


def follow_hydra_jobs(utils: ModuleType, config_ended: Callable[[bool], None]) -> None:
    """`config_ended` is told of each config of a multirun, with whether it failed."""
    original = getattr(utils, "run_job", None)

    def run_job(*args: Any, **kwargs: Any) -> Any:
        job = original(*args, **kwargs)  # type: ignore[misc]
        if kwargs.get("job_dir_key") == "hydra.sweep.dir":
            config_ended(getattr(getattr(job, "status", None), "name", None) == "FAILED")
        return job

    if original is not None:
        vars(utils)["run_job"] = functools.wraps(original)(run_job)


def _metered(command: Sequence[str]) -> list[str]:
    python, *rest = command
    return [python, *rest] if rest[:2] == ["-m", "mfu_meter"] else [python, "-m", "mfu_meter", "run", *rest]
