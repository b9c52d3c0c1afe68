"""What torch knows of a process's collectives. Any thread may ask, also while another is stuck in one."""

import json
from contextlib import suppress
from typing import Any

import torch
from torch import distributed

from mfu_meter.base.hangs import Collective

_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # the flight recorders of gloo and of NCCL
_UNAVAILABLE = (AttributeError, RuntimeError, LookupError, TypeError, ValueError)


def started_by_group() -> dict[str, int]:
    """By the group's name, which is the same on all its ranks. Gloo counts sends and receives too."""
    counts: dict[str, int] = {}
    group: Any
    with suppress(*_UNAVAILABLE):
        for group in list(distributed.distributed_c10d._world.pg_names):
            with suppress(*_UNAVAILABLE):
                counts[group.group_name] = int(group._get_sequence_number_for_group())
    return counts


def recorded() -> tuple[list[Collective], Collective | None] | None:
    """The latest that have completed, and the first that has not. None if no flight recorder is on.

    A full recorder takes tens of milliseconds to read.
    """
    found = []
    for name in _RECORDERS:
        with suppress(*_UNAVAILABLE):
            found.append(
                _split(json.loads(getattr(torch._C._distributed_c10d, name)(True, False))["entries"])
            )
    return max(filter(any, found), key=lambda each: each[1] is not None, default=None)


def _split(entries: list[dict[str, Any]]) -> tuple[list[Collective], Collective | None]:
    """A group's collectives complete in order. The parts of a coalesced one may never be marked so themselves."""
    last_done = {each["pg_id"]: index for index, each in enumerate(entries) if each["retired"]}
    undone = (index for index, each in enumerate(entries) if index > last_done.get(each["pg_id"], -1))
    first, collectives = next(undone, len(entries)), list(map(_collective, entries))
    return collectives[:first], next(iter(collectives[first:]), None)


def _collective(entry: dict[str, Any]) -> Collective:
    name = (
        entry["profiling_name"]
        .partition(":")[2]
        .split()[0]
        .strip("_")
        .removesuffix("_base")
        .replace("_", "-")
    )
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    sizes = str(entry["input_sizes"])[:100] if name in ("all-reduce", "broadcast") else ""
    return Collective(entry["process_group"][0], number, name, sizes)
