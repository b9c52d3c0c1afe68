"""Tells a `torch.save` that is a checkpoint from one of a loss curve, a batch or some predictions."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mfu_meter.flops.batches import arrays_and_modules_in


def holds_weights(saved: object, trained: Iterable[Sequence[Tensor]]) -> bool:
    """Whether it holds the weights of one trained model, going by the sizes of its tensors."""
    sizes: list[int] = []
    for leaf in arrays_and_modules_in(saved):
        sizes += _sizes(leaf.parameters() if isinstance(leaf, nn.Module) else [leaf])
    return bool(sizes) and any(_cover(sizes, weights) for weights in trained)


def _cover(sizes: list[int], weights: Sequence[Tensor]) -> bool:
    """Over half of the weights, by number or by size, is enough: some scripts leave out an embedding."""
    wanted = _sizes(weights)
    if not any(len(weight.shape) > 1 for weight in weights if not is_lazy(weight)):
        return 2 * sum(sizes) > sum(wanted)  # FSDP and ZeRO keep flat shards, and save other shapes
    found = list((Counter(sizes) & Counter(wanted)).elements())
    is_flattened = sum(wanted) in sizes
    return is_flattened or 2 * len(found) > len(wanted) or 2 * sum(found) > sum(wanted)


def _sizes(arrays: Iterable[Tensor]) -> list[int]:
    return [
        0 if is_lazy(each) or getattr(each, "is_nested", False) else math.prod(each.shape) for each in arrays
    ]
