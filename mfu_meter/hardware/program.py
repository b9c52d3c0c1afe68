"""Tells apart the programs of one Slurm job, Hydra sweep or pool, as a requeue would again, and names their runs."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mfu_meter.base.files import digest
from mfu_meter.base.text import as_text
from mfu_meter.hardware import launcher

# Slurm's default job names, which say nothing about the run. The script's name is used in their place.
_GENERIC_JOB_NAMES = frozenset(
    {"", "bash", "sh", "zsh", "interactive", "sbatch", "wrap", "python", "python3"}
)
# Options that differ between the attempts or the ranks of one program, with any prefix, as in `+trainer.resume=1`.
_PASSING_OPTION = re.compile(
    r"[-+][-+\w.]*?resum|[\w.]*resum[\w.]*="
    r"|[-+\w.]*?(ckpt.path|(local|node|machine).rank|master.(addr|port)|dist.url)(=|$)"
)
# What `mfu-meter run` has told: how many tasks this pool's worker has begun, and which forked child this is.
_pool_tasks = 0
_forks: list[int] = []


class Program(NamedTuple):
    series: str  # a digest of the Slurm job and its attempt, or else of the Hydra sweep or the pool
    digest: str  # of the command, and of the config, the worker or the task within it
    has_step_to_itself: bool  # so Slurm's ids are enough to name it


class _HydraJob(NamedTuple):
    sweep: str
    config: list[str]


def note_next_task() -> None:
    """In a pool's worker. A task that follows a failed one is no restart of it."""
    global _pool_tasks
    _pool_tasks += 1


def note_forked(number: int) -> None:
    """In a child, with its place among its parent's. One of `os.fork` has no name to tell it from the others."""
    _forks.append(number)


def detect_program(world_size: int) -> Program | None:
    """None outside Slurm jobs, Hydra sweeps and pools."""
    job, hydra = os.environ.get("SLURM_JOB_ID"), _hydra_job()
    worker = (launcher.worker_name() or _forks) if world_size == 1 else None
    task = f"{worker}/{_pool_tasks}" if worker and _pool_tasks else None
    if job:
        series = f"{job}/{launcher.number('SLURM_RESTART_COUNT') or 0}"
    elif hydra:
        series = hydra.sweep
    elif task:
        series = str(os.getppid())
    else:
        return None
    part = hydra.config if hydra else task or worker or None
    # PWD is the folder that the shell was in, wherever the script has moved since.
    facts = [os.environ.get("PWD"), *_command(world_size), part]
    return Program(
        digest(series, 16), digest(repr(facts), 16), not part and launcher.has_slurm_step_to_itself()
    )


def slurm_run_name(program: Program | None) -> str | None:
    job = os.environ.get("SLURM_JOB_ID")  # stays the same when the job is requeued
    if not (job and program):
        return None
    if (task := array_task()) is not None:  # whose own id `squeue` does not show
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}"
    name, step = os.environ.get("SLURM_JOB_NAME", ""), launcher.slurm_step()
    name = script_name() if name in _GENERIC_JOB_NAMES else as_text(name)
    name = f"{name}-{job}.{step}" if step else f"{name}-{job}"
    return name if program.has_step_to_itself else f"{name}-{program.digest[:6]}"


def array_task() -> int | None:
    return launcher.number("SLURM_ARRAY_TASK_ID")


def command_digest(world_size: int) -> str:
    return digest(repr([os.environ.get("PWD"), *_command(world_size)]), 16)


def script_name() -> str:
    with suppress(IndexError, ValueError):
        path = Path(sys.argv[0])
        stem = path.parent.name if path.name == "__main__.py" else path.stem
        if re.match(r"\w", stem):
            return as_text(stem)
    return "run"


def _command(world_size: int) -> Iterator[str]:
    """The script and its arguments, without those that say where to resume from or which rank this is."""
    is_by_hand = "RANK" in os.environ and not (launcher.is_under_torchrun() or launcher.worker_name())
    awaits_value = False
    for word in map(str, sys.argv):
        is_value, awaits_value = awaits_value and not word.startswith("-"), False
        if _PASSING_OPTION.match(word):
            awaits_value = "=" not in word
        elif not is_value:
            # A loop that starts ranks may give each its number, as in `--gpu 1` or `--device=cuda:1`.
            found = re.fullmatch(r"(.*[=:])?(\d{1,6})", word) if is_by_hand and world_size > 1 else None
            yield (found[1] or "") if found and int(found[2]) < world_size else word


def _hydra_job() -> _HydraJob | None:
    """The config of a multirun that is being run."""
    module = sys.modules.get("hydra.core.hydra_config")
    with suppress(Exception):  # outside a job, or in a single run, Hydra raises for these
        if module is not None:
            hydra = module.HydraConfig.get()
            return _HydraJob(str(hydra.sweep.dir), [str(hydra.job.num), *hydra.overrides.task])
    return None
