"""Which rank this process is, and a name for its job that all ranks arrive at without a collective."""

import itertools
import os
import re
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import distributed

from mfu_meter.base.background import within
from mfu_meter.base.files import digest
from mfu_meter.base.text import as_text
from mfu_meter.torch_glue import private

_STORE_SECONDS = 10  # a live store answers at once; torch's own timeout for a dead one is many minutes
_FIRST_SPECIAL_STEP = 2**31  # Slurm numbers a job's batch, extern and interactive steps just under 2**32
# Slurm's default job names, which say nothing about the run. The script's name is used in their place.
_GENERIC_JOB_NAMES = frozenset(
    {"", "bash", "sh", "zsh", "interactive", "sbatch", "wrap", "python", "python3"}
)
_meters_in_job = itertools.count()  # so that each meter of a sweep gets a launch of its own


@dataclass(frozen=True)
class RankInfo:
    rank: int
    local_rank: int
    world_size: int
    launch: str  # the same on all ranks, and new each time the job starts
    default_run: str  # the run's name, unless the user gives one
    is_final: bool  # False until the process group exists
    spare_ports: int = 0  # how many more to try after its own, if `local_rank` is only a guess


def detect_rank(earlier: RankInfo | None = None) -> RankInfo:
    """Read the rank from the process group, or else from the launcher's variables.

    Call it again with the `earlier` result at the first step, in case the group was made after the meter.
    """
    if earlier is not None and (earlier.is_final or not _has_group()):
        return earlier
    rank, world_size = _rank_and_size()
    if world_size == 1:
        launch = earlier.launch if earlier else secrets.token_hex(8)
    else:
        launch = (_has_group() and within(_STORE_SECONDS, _launch_from_store)) or _launch_from_environment()
    # Ranks that were spawned by hand have no variable for it, and are nearly always on one host.
    local_rank = _number("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK") if world_size > 1 else 0
    local_rank = rank if local_rank is None else local_rank
    return RankInfo(rank, local_rank, world_size, launch, _default_run(launch), _has_group())


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _rank_and_size() -> tuple[int, int]:
    if _has_group():
        return distributed.get_rank(), distributed.get_world_size()
    # A batch script's own shell has SLURM_NTASKS too, but it is one process, and has no step.
    slurm_tasks = ("SLURM_STEP_NUM_TASKS",) if _is_batch_shell() else ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    for rank, size in (
        (_number("RANK"), _number("WORLD_SIZE")),
        (_number("SLURM_PROCID"), _number(*slurm_tasks)),
        (_number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")),
    ):
        if rank is not None:
            return rank, max(size or 1, rank + 1)
    return 0, 1


def _is_batch_shell() -> bool:
    return "SLURM_SUBMIT_DIR" in os.environ and "SLURM_STEP_ID" not in os.environ


def _number(*names: str) -> int | None:
    texts = (os.environ.get(name, "").strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _launch_from_store() -> str:
    """A random id, shared through the group's store. The first rank to ask sets it, so none waits."""
    key = f"mfu_meter/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meters_in_job)}"
    return str(private.default_store().compare_set(key, "", secrets.token_hex(8)).decode())


def _launch_from_environment() -> str:
    """A hash of what the launcher tells all ranks alike, for when there is no store."""
    names = "SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT"
    facts = [os.environ.get(name) for name in (*names.split(), "MASTER_ADDR", "MASTER_PORT")]
    if "TORCHELASTIC_RUN_ID" in os.environ and _number("LOCAL_WORLD_SIZE") == _number("WORLD_SIZE"):
        facts.append(str(os.getppid()))  # one torchrun started them all
    return digest(repr(facts), 16)


def _default_run(launch: str) -> str:
    script = "run"
    with suppress(IndexError, ValueError):
        path = Path(sys.argv[0])
        stem = path.parent.name if path.name == "__main__.py" else path.stem
        script = as_text(stem) if re.match(r"\w", stem) else script
    if job := os.environ.get("SLURM_JOB_ID"):  # stays the same when the job is requeued
        name, step = os.environ.get("SLURM_JOB_NAME", ""), _number("SLURM_STEP_ID")
        name = script if name in _GENERIC_JOB_NAMES else as_text(name)
        return f"{name}-{job}.{step}" if step and step < _FIRST_SPECIAL_STEP else f"{name}-{job}"
    return f"{script}-{launch[:6]}"
