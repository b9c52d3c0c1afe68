"""The table of formulas by op name, what a formula is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mfu_meter.hardware.precision import Kernel
from mfu_meter.torch_glue.private import FakeTensor


@dataclass(frozen=True)
class Call:
    """An op that has just run."""

    args: Sequence[Any]
    named: dict[str, Any]  # by the schema's names; arguments left at their default are absent
    result: Any
    halve_causal: bool  # the option `attention="causal"`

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
    backward: bool = False  # it is attention's backward, and not its forward run again in a backward pass
    running_share: float = 1  # of `flops` and `recomputed`; less where a causal kernel skips what is counted
    bytes_moved: float = 0  # the counter fills this in


Formula = Callable[[Call], OpFlops]
FORMULAS: dict[str, Formula] = {}


def register_formula(*names: str) -> Callable[[Formula], Formula]:
    """A decorator that registers a formula for every overload of these ops. A bare name is in aten."""

    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names})
        return formula

    return register


def values_of(tensor: Tensor | None) -> list[int] | None:
    """A small tensor's values, or None where they cannot be read.

    Reading waits for the device. A counted step may do that, but it would break a CUDA graph's capture.
    """
    if tensor is None or tensor.is_meta or isinstance(tensor, FakeTensor):
        return None
    return None if tensor.is_cuda and torch.cuda.is_current_stream_capturing() else tensor.tolist()
