"""Which rank this process is, of which launch, and a name for its run that all ranks arrive at."""

import os
from dataclasses import dataclass, replace

from torch import distributed

from mfu_meter.hardware import launch as launches
from mfu_meter.hardware import launcher
from mfu_meter.hardware.launcher import number
from mfu_meter.hardware.program import Program, detect_program, script_name, slurm_run_name

_MOST_RANKS_ON_A_HOST = 64
_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


@dataclass(frozen=True)
class RankInfo:
    rank: int
    local_rank: int
    world_size: int
    launch: str  # the same on all ranks, and new each time the job starts
    default_run: str  # the run's name, unless the user gives one
    is_final: bool  # False until the process group exists
    spare_ports: int = 0  # how many more to try after its own, if `local_rank` is only a guess
    program: Program | None = None
    launch_key: str | None = None  # if the launch is from the group's store


def detect_rank(earlier: RankInfo | None = None, *, uses_store: bool = True) -> RankInfo:
    """Read the rank from the process group, or else from the launcher's variables.

    Call it again with the `earlier` result at the first step, in case the group was made after the meter.
    """
    has_group = launches.has_group()
    if earlier is not None and (earlier.is_final or not has_group):
        return with_latest_launch(earlier)
    rank, world_size = _rank_and_size()
    key = launches.next_key() if has_group and uses_store and world_size > 1 else None
    if world_size == 1:
        launch = earlier.launch if earlier else launches.new_launch()
    elif key and (joined := launches.join(key, rank)):
        launch = joined
    else:
        launch, key = launches.from_environment(), None
    program, local_rank = detect_program(world_size), _local_rank(rank, world_size)
    spare_ports = min(world_size, _MOST_RANKS_ON_A_HOST) - 1 if local_rank is None else 0
    name = _default_run(launch, program, is_shared=key is not None)
    return RankInfo(rank, local_rank or 0, world_size, launch, name, has_group, spare_ports, program, key)


def with_latest_launch(info: RankInfo) -> RankInfo:
    """Only torchrun's store outlives a launch, so only there can a rank have joined the one before."""
    if info.launch_key is None or not launcher.is_under_torchrun():
        return info
    launch = launches.rejoin(info.launch_key, info.rank, info.launch)
    if launch == info.launch:
        return info
    return replace(info, launch=launch, default_run=_default_run(launch, info.program, is_shared=True))


def _rank_and_size() -> tuple[int, int]:
    if launches.has_group():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in (
        (number("RANK"), number("WORLD_SIZE")),
        (number("SLURM_PROCID"), launcher.slurm_tasks()),
        (number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_SIZE")),
    ):
        if rank is not None:
            return rank, max(size or 1, rank + 1)
    return 0, 1


def _local_rank(rank: int, world_size: int) -> int | None:
    """None if nothing says how many ranks share this host."""
    if world_size == 1:
        return 0
    if (local_rank := number("LOCAL_RANK")) is not None:
        return local_rank
    # These count only if that launcher started the ranks. All that one of its tasks starts inherit the task's.
    for local_rank, its_rank, its_size in (
        (number("SLURM_LOCALID"), number("SLURM_PROCID"), launcher.slurm_tasks()),
        (number(f"OMPI_COMM_WORLD_{name}") for name in ("LOCAL_RANK", "RANK", "SIZE")),
    ):
        if local_rank is not None and its_rank == rank and its_size in (None, world_size):
            return local_rank
    return rank if _is_on_one_host() else None


def _is_on_one_host() -> bool:
    if "SLURM_JOB_ID" in os.environ:
        return launcher.slurm_step() is None or number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == 1
    if "KUBERNETES_SERVICE_HOST" in os.environ and not launcher.worker_name():
        return False
    address = os.environ.get("MASTER_ADDR", "").strip()
    # With neither variable, the script has spawned its ranks and told them of each other.
    return address.startswith(_LOOPBACK) if address else "RANK" not in os.environ


def _default_run(launch: str, program: Program | None, *, is_shared: bool) -> str:
    if name := slurm_run_name(program):
        return launches.offer(launch, "name", name) if is_shared else name  # the ranks' commands may differ
    return f"{script_name()}-{launch[:6]}"
