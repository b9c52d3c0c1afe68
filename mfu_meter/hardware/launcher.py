"""Reads the variables that launchers set, and tells a process's own from those that it has only inherited."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_FIRST_SPECIAL_STEP = 2**31  # Slurm numbers a job's batch, extern and interactive steps just under 2**32
_SHELLS = frozenset({"bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh", "fish"})


def number(*names: str) -> int | None:
    """From the first of these variables that holds one."""
    texts = (os.environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def worker_name() -> str | None:
    """Such as `SpawnProcess-2`, if `multiprocessing` has started this process."""
    process = sys.modules.get("multiprocessing.process")
    return str(process.current_process().name) if process and process.parent_process() else None


def is_pool_worker() -> bool:
    """Of a `multiprocessing.Pool`, which kills its workers as its `with` block ends."""
    return "PoolWorker-" in (worker_name() or "")


def slurm_step() -> int | None:
    """The number of the `srun` that this process is under."""
    step = number("SLURM_STEP_ID")
    return step if step is not None and step < _FIRST_SPECIAL_STEP else None


def slurm_tasks() -> int | None:
    """Those of this `srun`. A batch script's own shell has SLURM_NTASKS too, but it is one process."""
    is_batch_shell = "SLURM_SUBMIT_DIR" in os.environ and slurm_step() is None
    return number("SLURM_STEP_NUM_TASKS", *(() if is_batch_shell else ("SLURM_NTASKS",)))


def has_slurm_step_to_itself() -> bool:
    """False in a batch script, and under an `srun` of a shell: either may start any number of programs."""
    if slurm_step() is None:
        return "SLURM_PROCID" in os.environ and (slurm_tasks() or 1) > 1
    with suppress(OSError):
        return Path(f"/proc/{number('SLURM_TASK_PID')}/exe").readlink().name not in _SHELLS
    return True
