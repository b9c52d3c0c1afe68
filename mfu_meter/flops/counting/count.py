"""What watching some ops has found: their work by device and module, and why it may be wrong."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from mfu_meter.base.work import Work, total


@dataclass
class Count:
    works: dict[torch.device, Work] = field(default_factory=dict)
    uncounted: set[str] = field(default_factory=set)  # the names of ops that may hide matmuls
    doubts: set[str] = field(default_factory=set)  # sentences on why the figure is an estimate
    depends_on_data: bool = False
    batch_replicas: int = 1
    # From a replay: what is better counted in the real run, and whether that is being computed again.
    guesses: list[tuple[Count, bool]] = field(default_factory=list)

    def add_work(self, device: torch.device, work: Work) -> None:
        self.works[device] = total([self.works[device], work]) if device in self.works else work

    def add(self, other: Count, *, as_recomputed: bool = False) -> None:
        for device, work in other.works.items():
            self.add_work(device, work.as_checkpointed() if as_recomputed else work)
        self.uncounted |= other.uncounted
        self.doubts |= other.doubts
        self.guesses += [(guess, again or as_recomputed) for guess, again in other.guesses]
        self.depends_on_data |= other.depends_on_data
        self.batch_replicas = max(self.batch_replicas, other.batch_replicas)

    @property
    def devices(self) -> set[torch.device]:
        """Where the FLOPs ran. What a host does beside its accelerator is not the accelerator's work."""
        devices = {device for device, work in self.works.items() if work.flops or work.recomputed_flops}
        return {device for device in devices if device.type != "cpu"} or devices

    @property
    def work(self) -> Work:
        devices = self.devices
        return total(work for device, work in self.works.items() if device in devices)
