"""The table of formulas by op name, what a formula is given, and what it returns."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mfu_meter.flops.formulas.pairs import FULL
from mfu_meter.hardware.precision import Kernel
from mfu_meter.torch_glue.private import FakeTensor

# Hub kernels put a hash of their build into the namespace.
_FLASH_NAMESPACE = re.compile(r"^\w*flash_attn\w*::")
_EAGER_DEVICES = ("cpu", "cuda", "xpu", "mps")  # on a lazy one, reading a value cuts the graph in two


class UnknownSignature(Exception):
    """Another library's kernel has arguments that its formula does not know. It is then reported as uncounted."""


@dataclass(frozen=True)
class Call:
    """An op that has just run."""

    args: Sequence[Any]
    named: dict[str, Any]  # by the schema's names; arguments left at their default are absent
    result: Any
    attention: str = FULL  # the option
    reads_masks: bool = False
    known_masks: dict[object, Any] = field(default_factory=dict)  # those that the step has read so far

    def get(self, *names: str) -> Any:
        """The first of these arguments that was given, or None. Backends name the same argument differently."""
        return next((self.named[name] for name in names if self.named.get(name) is not None), None)


@dataclass(frozen=True)
class OpFlops:
    """What a formula returns."""

    flops: float  # model FLOPs, at 2 for each multiply-add
    operand: Tensor  # gives the device and the dtype
    kernel: Kernel = "matmul"  # picks the TF32 setting that applies
    recomputed: float = 0  # FLOPs besides those, which repeat the forward's
    ragged: bool = False  # the FLOPs depend on values, such as document lengths, and not on shapes alone
    guessed: bool = False  # those values could not be read
    running: float | None = None  # what the kernel computes, unless that is `flops` and `recomputed`
    masked_out: float = 0  # the part of `flops` that `attention="masked"` leaves out
    # For attention that reads lengths or a mask: the same for a real call as for its replay on fake tensors.
    values_key: Hashable = None
    has_window: bool = False
    precision: str | None = None  # where the operand's dtype does not tell
    bytes_moved: float = 0  # the counter fills this in

    @property
    def running_flops(self) -> float:
        return self.flops + self.recomputed if self.running is None else self.running


Formula = Callable[[Call], OpFlops]
FORMULAS: dict[str, Formula] = {}


def register_formula(*names: str) -> Callable[[Formula], Formula]:
    """A decorator that registers a formula for every overload of these ops. A bare name is in aten."""

    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names})
        return formula

    return register


@cache
def known_as(name: str) -> str:
    """The name under which the tables list an op."""
    return _FLASH_NAMESPACE.sub("flash_attn::", name)


def names_with_formulas() -> set[str]:
    """Also under the other namespaces that are loaded."""
    flash = [name.partition("::")[2] for name in FORMULAS if _FLASH_NAMESPACE.match(name)]
    spaces = [space for space in torch.ops if _FLASH_NAMESPACE.match(f"{space}::")]
    return {*FORMULAS, *(f"{space}::{name}" for space in spaces for name in flash)}


@dataclass
class _Reads:
    # It rises when a formula wants a tensor's values, whose result then holds for that call alone.
    total: int = 0


reads = _Reads()


def is_readable(tensor: Tensor) -> bool:
    """Reading waits for the device. A counted step may do that, but it would break a CUDA graph's capture."""
    reads.total += 1
    if isinstance(tensor, FakeTensor) or tensor.device.type not in _EAGER_DEVICES:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def values_of(tensor: Tensor | None) -> list[int] | None:
    """A small tensor's values, or None where they cannot be read."""
    return tensor.tolist() if tensor is not None and is_readable(tensor) else None
