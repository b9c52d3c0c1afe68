"""What watching some ops has found: their work by device, the cost of each, and why it may be wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mfu_meter.base.work import Work, total
from mfu_meter.flops.roofline import OpCost


@dataclass
class Count:
    works: dict[torch.device, Work] = field(default_factory=dict)
    ops: Counter[OpCost] = field(default_factory=Counter)  # also those without FLOPs
    assumes_fusion: bool = False  # some ops were in a compiled graph, and only its matmuls' bytes are kept
    op_names: set[str] = field(default_factory=set)
    uncounted: set[str] = field(default_factory=set)  # the names of ops that may hide matmuls
    doubts: set[str] = field(default_factory=set)  # sentences on why the figure is an estimate
    depends_on_data: bool = False
    repeats_forward: bool = False  # a Function's backward does, as a fused loss may
    batch_replicas: int = 1
    # From a replay: what is better counted in the real run, and whether that is being computed again.
    guesses: list[tuple[Count, bool]] = field(default_factory=list)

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
        self.guesses += [(guess, again or as_recomputed) for guess, again in other.guesses]
        self.repeats_forward |= other.repeats_forward
        self.depends_on_data |= other.depends_on_data
        self.batch_replicas = max(self.batch_replicas, other.batch_replicas)

    def relabelled(self, label: Callable[[Any], Hashable]) -> Count:
        """A copy in which each op's module is `label(module)`."""
        ops: Counter[OpCost] = Counter()
        for op, times in self.ops.items():
            ops[op._replace(module=label(op.module))] += times
        guesses = [(guess.relabelled(label), again) for guess, again in self.guesses]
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
