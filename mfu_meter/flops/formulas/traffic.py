"""The bytes that one op must read from its device's memory, and write to it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.torch_glue import private


class Moved(NamedTuple):
    device: torch.device
    bytes: int


def bytes_moved(
    op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Moved | None:
    """For an op that has just run, on real, fake or meta tensors. None if it moves nothing. It reads no values."""
    if getattr(op, "is_view", False):
        return None
    leaves = private.tree_leaves((args, kwargs, result))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return Moved(tensors[-1].device, sum(tensor.nbytes for tensor in tensors)) if tensors else None
