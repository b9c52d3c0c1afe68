"""Marks the autograd nodes whose backward is priced by a formula or a graph, and not by its ops.

The mark is kept on the node itself. Its number would not do: on a GPU, a checkpoint's second forward makes
nodes on the device's thread, which numbers them from zero again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.counting.dataflow import tensors_of
from mfu_meter.torch_glue import private


@dataclass(eq=False)
class Claim:
    price: Count | None = None  # credited for each backward pass that runs its nodes
    passes: set[int] = field(default_factory=set)
    watched: Count = field(default_factory=Count)  # what its ops came to


class NewNodes:
    """Made before a call, to find afterwards the nodes that the call made."""

    def __init__(self, inputs: object) -> None:
        self._older = set(_nodes_of(inputs))
        self._first = private.next_node_number()

    def behind(self, outputs: object) -> set[Any]:
        numbers = range(self._first, private.next_node_number())
        found, pending = set(), _nodes_of(outputs)
        while pending:
            node = pending.pop()
            if node not in found and node not in self._older and private.node_number(node) in numbers:
                found.add(node)
                pending += [source for source, _ in node.next_functions if source is not None]
        return found


class Claims:
    """One step's."""

    def __init__(self) -> None:
        self._key = object()  # in `node.metadata`
        self._all: list[Claim] = []
        # An op's claim, and the results among which autograd is about to give its node to one.
        self._waiting: list[tuple[Claim, list[Tensor]]] = []

    def add(self, claim: Claim, nodes: Iterable[Any]) -> None:
        self._all.append(claim)
        for node in nodes:
            node.metadata.setdefault(self._key, []).append(claim)

    def add_once_recorded(self, claim: Claim, result: object) -> None:
        """For an op whose node is made in C++, which shows only after the op has returned."""
        self._waiting.append((claim, []))
        self.note_result(result)

    def note_result(self, result: object) -> None:
        for _, results in self._waiting:
            results += tensors_of(result)

    def settle(self) -> None:
        """Before each op."""
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for claim, results in waiting:
                if nodes := _nodes_of(results):
                    self.add(claim, nodes[:1])
                elif private.in_function_forward():  # a C++ Function, which may return a later result
                    self._waiting.append((claim, results))

    def on_running_node(self) -> Claim | None:
        node = private.running_node() if self._all else None
        claims: list[Claim] = [] if node is None else node.metadata.get(self._key, [])
        for claim in claims:
            claim.passes.add(private.backward_number())
        return claims[0] if claims else None

    def total(self) -> Count:
        self._waiting.clear()
        total = Count()
        for claim in self._all:
            for _ in claim.passes:
                total.add(claim.price or Count())
        return total


def _nodes_of(value: object) -> list[Any]:
    return [tensor.grad_fn for tensor in tensors_of(value) if tensor.grad_fn is not None]
