"""What watching some ops has found: their work by device, the cost of each, and why it may be wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch

from mfu_meter.base.work import Work, blend, total
from mfu_meter.flops.counting.replayed_attention import Guess
from mfu_meter.flops.formulas.registry import OpFlops
from mfu_meter.flops.roofline import OpCost
from mfu_meter.hardware.precision import passes_of, precision_of

GUESSED_ATTENTION = (
    "attention's lengths or its mask could not be read, so documents are taken to be equally long, and masks to "
    "hide nothing."
)


class Depth(IntEnum):
    """How closely a step or a call is watched."""

    NONE = 0
    LIGHT = 1  # only its matmuls reach Python
    OPS = 2  # every op does, through a dispatch mode, which also finds blind spots and repeated work
    BYTES = 3  # and each op's bytes and module are worked out


@dataclass(eq=False)
class Count:
    works: dict[torch.device, Work] = field(default_factory=dict)
    ops: Counter[OpCost] = field(default_factory=Counter)  # also those without FLOPs
    assumes_fusion: bool = False  # some ops were in a compiled graph, and only its matmuls' bytes are kept
    op_names: set[str] = field(default_factory=set)
    uncounted: set[str] = field(default_factory=set)  # the names of ops that may hide matmuls
    doubts: set[str] = field(default_factory=set)  # sentences on why the figure may be off by any amount
    caveats: set[str] = field(default_factory=set)  # and on why it is an estimate, whose error is known
    depends_on_data: bool = False
    repeats_forward: bool = False  # a Function's backward does, as a fused loss may
    needs_mode: bool = False  # some of the work is of a sort that a light count gets wrong
    functions: set[type] = field(default_factory=set)  # the `autograd.Function`s that ran, but for torch's
    batch_replicas: int = 1
    masked_out_flops: float = 0  # the model FLOPs that `attention="masked"` would leave out
    has_window: bool = False  # past which attention's work grows by another law
    guesses: list[Guess] = field(default_factory=list)  # from a replay, and not yet among the above

    @staticmethod
    def of(op_flops: OpFlops, module: Hashable) -> Count:
        cost, count = cost_of(op_flops, module), Count(depends_on_data=op_flops.ragged)
        count.doubts = {GUESSED_ATTENTION} if op_flops.guessed else set()
        count.masked_out_flops, count.has_window = op_flops.masked_out, op_flops.has_window
        count.add_work(
            cost.device, Work({str(cost.precision): cost.model_flops}, _as_int(op_flops.recomputed))
        )
        count.ops[cost] = 1
        return count

    def add_work(self, device: torch.device, work: Work) -> None:
        self.works[device] = total([self.works[device], work]) if device in self.works else work

    def add(self, other: Count, *, as_recomputed: bool = False) -> None:
        for device, work in other.works.items():
            self.add_work(device, work.as_checkpointed() if as_recomputed else work)
        for op, times in other.ops.items():
            self.ops[op._replace(model_flops=0) if as_recomputed else op] += times
        self.assumes_fusion |= other.assumes_fusion
        self.op_names |= other.op_names
        self.uncounted |= other.uncounted
        self.doubts |= other.doubts
        self.caveats |= other.caveats
        self.guesses += [
            each._replace(is_recomputed=True) if as_recomputed else each for each in other.guesses
        ]
        self.masked_out_flops += 0 if as_recomputed else other.masked_out_flops
        self.has_window |= other.has_window
        self.repeats_forward |= other.repeats_forward
        self.needs_mode |= other.needs_mode
        self.functions |= other.functions
        self.depends_on_data |= other.depends_on_data
        self.batch_replicas = max(self.batch_replicas, other.batch_replicas)

    def times(self, times: int) -> Count:
        return replace(
            self,
            works={device: blend([(times, work)]) for device, work in self.works.items()},
            ops=Counter({op: times * each for op, each in self.ops.items()}),
            masked_out_flops=times * self.masked_out_flops,
        )

    def relabelled(self, label: Callable[[Any], Hashable]) -> Count:
        """A copy in which each op's module is `label(module)`."""
        ops: Counter[OpCost] = Counter()
        for op, times in self.ops.items():
            ops[op._replace(module=label(op.module))] += times
        guesses = [each._replace(module=label(each.module)) for each in self.guesses]
        return replace(self, ops=ops, guesses=guesses)

    @property
    def devices(self) -> set[torch.device]:
        """Where the FLOPs ran. What a host does beside its accelerator is not the accelerator's work."""
        devices = {device for device, work in self.works.items() if work.flops or work.recomputed_flops}
        return {device for device in devices if device.type != "cpu"} or devices

    @property
    def work(self) -> Work:
        devices = self.devices
        return total(work for device, work in self.works.items() if device in devices)


def cost_of(op_flops: OpFlops, module: Hashable) -> OpCost:
    device, flops = op_flops.operand.device, _as_int(op_flops.flops)
    precision = op_flops.precision or precision_of(op_flops.operand.dtype, device, op_flops.kernel)
    running = _as_int(op_flops.running_flops) * passes_of(precision, op_flops.kernel)
    return OpCost(device, module, op_flops.bytes_moved, precision, flops, running)


def _as_int(flops: float) -> int:
    if not isinstance(flops, int | float):  # a SymInt, from a fake tensor
        raise TypeError("a size depends on the data")
    return round(flops)
