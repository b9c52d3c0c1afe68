"""The frozen records that say where a step's work and time go: by module, and from a profile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ROOT_NAME = "(model)"
OUTSIDE_NAME = "(outside)"


class ModuleKey(NamedTuple):
    """A row of the table of modules. Numbered siblings of one class share a row."""

    name: str  # folded, as in `blocks.*.mlp.up`
    kind: str  # the modules' class, or which part of `(outside)` this is


OUTSIDE = ModuleKey(OUTSIDE_NAME, "")
UPDATE = ModuleKey(OUTSIDE_NAME, "optimizer")  # from the last backward pass to the end of the update
# From the last autograd node to the end of backward, where DDP and FSDP wait for their collectives.
GRADIENT_SYNC = ModuleKey(OUTSIDE_NAME, "end of backward")
BETWEEN_STEPS = ModuleKey(OUTSIDE_NAME, "between steps")  # matmuls there that come with most steps
PIPELINE_BUBBLE = ModuleKey(OUTSIDE_NAME, "pipeline bubble")


@dataclass(frozen=True)
class ModuleRow:
    """One step's own figures for a `ModuleKey`, without its children's. What is unknown is None."""

    name: str
    kind: str
    model_flops: float | None = None
    bytes_moved: float | None = None
    floor_seconds: float | None = None  # the least time that its ops can take on this device
    forward_seconds: float | None = None
    backward_seconds: float | None = None
    is_compiled: bool = False  # it runs a compiled region, and its time covers the modules inside
    is_loss: bool = False  # its own work is mostly a loss, as in the model that `labels=` is given to

    @property
    def key(self) -> ModuleKey:
        return ModuleKey(self.name, self.kind)

    @property
    def seconds(self) -> float | None:
        return None if self.forward_seconds is None else self.forward_seconds + (self.backward_seconds or 0)


@dataclass(frozen=True)
class OptimizerKind:
    name: str  # its class
    can_fuse: bool  # it takes `fused=True`, and was not given that
    table_share: float  # of its weights, which are in embedding tables that have dense gradients


@dataclass(frozen=True)
class Profile:
    """What one rank's profiler trace shows. The four times after `total_seconds` add up to it."""

    total_seconds: float
    compute_seconds: float
    exposed_communication_seconds: float
    exposed_copy_seconds: float
    idle_seconds: float
    communication_seconds: float  # exposed or hidden
    verdict: str  # compute-bound, memory-bound, launch-bound or communication-bound
    # By matmul, attention, optimizer and other.
    kernel_seconds: dict[str, float] = field(default_factory=dict)
    has_device: bool = True  # False for a CPU's trace, whose host ops stand for kernels
    steps: int = 0  # that it covers; 0 if that is not known


# The fields of a row that add up.
AMOUNTS = ("model_flops", "bytes_moved", "floor_seconds", "forward_seconds", "backward_seconds")


def added(key: ModuleKey, rows: Sequence[ModuleRow]) -> ModuleRow:
    """One row for all of `rows`. An amount is unknown only if none of them knows it."""
    sums: dict[str, Any] = {name: _sum_of_known(getattr(row, name) for row in rows) for name in AMOUNTS}
    return ModuleRow(
        *key,
        **sums,
        is_compiled=any(row.is_compiled for row in rows),
        is_loss=all(row.is_loss for row in rows),
    )


def _sum_of_known(amounts: Iterable[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None
