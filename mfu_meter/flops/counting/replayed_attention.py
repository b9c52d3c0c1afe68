"""Attention inside a compiled graph, whose FLOPs depend on lengths or on a mask that fake tensors do not hold.

The values come from the real run, if that shows the op. Inductor's flex attention and CUDA graphs show none. For
those the formula is run again with the graph's real inputs, since a mask is mostly one of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.flops.formulas.registry import Call, Formula, OpFlops, is_readable
from mfu_meter.torch_glue import private


@dataclass(frozen=True)
class _Input:
    """Stands for the graph's argument at this position."""

    position: int


class Guess(NamedTuple):
    """One attention call of a replay."""

    op_flops: OpFlops
    module: Hashable
    formula: Formula
    call: Call  # with an `_Input` for each tensor that is an argument of the graph
    is_recomputed: bool = False


def may_hold_mask(value: object) -> bool:
    """Such an argument of a graph is kept until the step has been added up. Activations would be too large."""
    return isinstance(value, Tensor) and not value.is_floating_point() and not value.is_complex()


class GraphMasks:
    """Picks the arguments of one step's compiled graphs that may be masks.

    One that an earlier graph returned is copied. Under `reduce-overhead` torch records another CUDA graph for each
    pattern of such results that are still alive, so none may be kept for longer than the program keeps it.
    """

    def __init__(self) -> None:
        # By the storage of each such result, and then by the view.
        self._copies: dict[int, dict[Hashable, Tensor]] = {}

    def note_results(self, results: object) -> None:
        for each in filter(_is_plain_mask, private.tree_leaves(results)):
            self._copies[private.storage_id(each)] = {}

    def among(self, args: Sequence[Any]) -> dict[int, Tensor]:
        """By position. In a CUDA graph's capture there are none, since nothing can be read then."""
        masks = {index: each for index, each in enumerate(args) if may_hold_mask(each) and is_readable(each)}
        return {index: self._to_keep(each) for index, each in masks.items()}

    def _to_keep(self, mask: Tensor) -> Tensor:
        copies = self._copies.get(private.storage_id(mask)) if _is_plain_mask(mask) else None
        if copies is None:
            return mask
        view = mask.storage_offset(), mask.shape, mask.stride(), mask.dtype
        if view not in copies:
            copies[view] = mask.clone()
        return copies[view]


def _is_plain_mask(value: object) -> bool:
    return type(value) is Tensor and value.is_cuda and value.layout == torch.strided and may_hold_mask(value)


class FakeInputs:
    """Knows a replay's arguments again, also as the copies that backward is given."""

    def __init__(self, arguments: Sequence[Any] = ()) -> None:
        self._positions = {
            _identity(each): _Input(position)
            for position, each in enumerate(arguments)
            if type(each) is private.FakeTensor and may_hold_mask(each)
        }

    def guess(self, op_flops: OpFlops, module: Hashable, formula: Formula, call: Call) -> Guess:
        def stand_in(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return (may_hold_mask(value) and self._positions.get(_identity(value))) or value.detach()

        args, named = private.tree_map(stand_in, (tuple(call.args), call.named))
        op_flops = replace(op_flops, operand=op_flops.operand.detach())
        return Guess(op_flops, module, formula, Call(args, named, None, call.attention, reads_masks=True))


class RealRuns:
    """What the attention ops inside one step's compiled graphs really came to."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, list[dict[str, Any]]] = defaultdict(list)
        self._turns: dict[Hashable, Iterator[dict[str, Any]]] = {}

    def add(self, op_flops: OpFlops) -> None:
        amounts = ("flops", "recomputed", "running", "masked_out", "guessed")
        self._seen[op_flops.values_key].append({name: getattr(op_flops, name) for name in amounts})

    def settle(self, guess: Guess, inputs: Mapping[int, Tensor], known_masks: dict[object, Any]) -> OpFlops:
        """Guesses take the real calls of their shapes in turn. `inputs` are the graph's, by position."""
        key = guess.op_flops.values_key
        if key in self._seen:
            turns = self._turns.setdefault((key, guess.is_recomputed), cycle(self._seen[key]))
            return replace(guess.op_flops, **next(turns))
        if not inputs:
            return guess.op_flops
        args, named = private.tree_map(
            lambda value: inputs[value.position] if isinstance(value, _Input) else value,
            (guess.call.args, guess.call.named),
        )
        op_flops = guess.formula(replace(guess.call, args=args, named=named, known_masks=known_masks))
        return replace(op_flops, bytes_moved=guess.op_flops.bytes_moved)


def _identity(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage(), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
