"""Tells a `torch.save` that is a checkpoint from one of a loss curve, a batch or some predictions."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mfu_meter.batches import arrays_and_modules_in

# Tied weights are saved once, and some scripts leave part of the model out.
_LEAST_SHARE = 0.5


def holds_weights(saved: object, trained: Iterable[Sequence[Tensor]]) -> bool:
    """Whether it is large enough, in tensors and in elements, to hold the weights of one trained model."""
    sizes: list[int] = []
    for leaf in arrays_and_modules_in(saved):
        sizes += _sizes(leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
    return bool(sizes) and any(
        len(sizes) >= _LEAST_SHARE * len(weights) and sum(sizes) >= _LEAST_SHARE * sum(_sizes(weights))
        for weights in trained
    )


def _sizes(arrays: Iterable[Tensor]) -> list[int]:
    return [
        0 if is_lazy(each) or getattr(each, "is_nested", False) else math.prod(each.shape) for each in arrays
    ]
