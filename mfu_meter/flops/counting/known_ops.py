"""Remembers each matmul's count by its shapes, so that a light count of it is one lookup."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.formulas.registry import OpFlops
from mfu_meter.hardware.precision import Kernel, precision_of
from mfu_meter.torch_glue import private

_MOST_OPS = 8192  # about 10 MB. A model has a few dozen for each shape of its batch.


class _Known(NamedTuple):
    one: Count
    # For fp32 on an accelerator: its precision, which a setting may change, and what that was asked with.
    tf32_check: tuple[str, torch.device, Kernel] | None


_by_attention: dict[str, dict[Hashable, _Known]] = {}


class KnownOps:
    """For any thread. All counters with the same option `attention` share what it knows."""

    def __init__(self, attention: str) -> None:
        self._known = _by_attention.setdefault(attention, {})

    def find(self, op: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, Count | None]:
        """The op's key, or None if it can have none, and its count if that is known."""
        if private.has_torch_function(args):  # a subclass or a mode of the user's would see its shapes read
            return private.without_function_modes(lambda: self.find(op, keys, args, kwargs))
        key = [id(op), keys.raw_repr(), *kwargs]  # the dispatch keys tell the backend and the layout
        for each in (*args, *kwargs.values()) if kwargs else args:
            kind = type(each)
            if (kind is Tensor or kind is nn.Parameter) and not each.is_nested:
                key += each.shape, each.dtype, each.get_device()
            elif kind is list and not any(isinstance(item, Tensor) for item in each):
                key.append(tuple(each))
            elif kind is list or isinstance(each, Tensor | torch.SymInt):
                return None, None
            else:
                key.append(each)
        known = self._known.get(hashable := tuple(key))
        if (
            known
            and known.tf32_check
            and known.tf32_check[0] != precision_of(torch.float32, *known.tf32_check[1:])
        ):
            known = None
        return hashable, known.one if known else None

    def add(self, key: Hashable, op_flops: OpFlops) -> None:
        if key is None:
            return
        if len(self._known) >= _MOST_OPS:
            self._known.clear()
        count, operand = Count.of(op_flops, None), op_flops.operand
        check = str(next(iter(count.ops)).precision), operand.device, op_flops.kernel
        self._known[key] = _Known(
            count, check if operand.dtype == torch.float32 and not operand.is_cpu else None
        )
