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
    args: Sequence[Any]
    named: dict[str, Any]  # by the schema's names; arguments left at their default are absent
    result: Any
    halve_causal: bool

    def get(self, *names: str) -> Any:
        return next((self.named[name] for name in names if self.named.get(name) is not None), None)


@dataclass(frozen=True)
class OpFlops:
    flops: float
    operand: Tensor  # gives the device and the dtype
    kernel: Kernel = "matmul"
    recomputed: float = 0
    ragged: bool = False  # the cost was read from values, not from shapes alone
    guessed: bool = False  # ... or would have been, had they been readable
    backward: bool = False


Formula = Callable[[Call], OpFlops]
FORMULAS: dict[str, Formula] = {}


def register_formula(*names: str) -> Callable[[Formula], Formula]:
    """Register a formula. A bare name is in aten."""

    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names})
        return formula

    return register


def values_of(tensor: Tensor | None) -> list[int] | None:
    """Reading them waits for the device, which only a counted step may do, and no CUDA graph's capture."""
    if tensor is None or tensor.is_meta or isinstance(tensor, FakeTensor):
        return None
    return None if tensor.is_cuda and torch.cuda.is_current_stream_capturing() else tensor.tolist()
