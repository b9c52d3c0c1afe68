"""The least time that ops can take on a device: for each, the longer of its compute and its transfer time."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch

from mfu_meter.base.work import Traffic


class OpCost(NamedTuple):
    """Equal ops are tallied under one of these."""

    device: torch.device
    module: Hashable  # a `ModuleKey` once the step has been added up, or None if modules were not followed
    bytes_moved: float
    precision: str | None = None  # None for an op that is no matmul, convolution or attention
    model_flops: float = 0
    running_flops: float = 0  # with recomputation, and without what a causal kernel skips
    is_loss: bool = False  # a softmax over classes, or a loss function


def traffic_of(
    ops: Iterable[tuple[OpCost, int]], peaks: Mapping[str, float], bytes_per_second: float | None
) -> Traffic:
    """`ops` pairs each cost with how often it ran. An op whose precision has no peak is held to its bytes alone."""
    moved = floor = computing = streaming = 0.0
    for op, times in ops:
        moved += times * op.bytes_moved
        if peaks and bytes_per_second:
            compute = op.running_flops / peaks.get(op.precision or "", math.inf)
            transfer = op.bytes_moved / bytes_per_second
            floor += times * max(compute, transfer)
            computing += times * compute
            streaming += times * transfer if op.precision else 0
    return Traffic(moved, floor, floor - computing, streaming)


def by_module(ops: Iterable[tuple[OpCost, int]]) -> dict[Hashable, list[tuple[OpCost, int]]]:
    groups = defaultdict(list)
    for op, times in ops:
        groups[op.module].append((op, times))
    return groups
