"""Marks the autograd nodes whose backward is counted by a user's formula or a graph's replay, not op by op."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from mfu_meter.flops.counting.count import Count
from mfu_meter.flops.counting.dataflow import tensors_of
from mfu_meter.flops.counting.node_marks import NodeMarks
from mfu_meter.torch_glue import private


@dataclass(eq=False)
class BackwardOverride:
    """Stands for the ops that some autograd nodes run."""

    count: Count | None = None  # added once for each pass. None for a graph, whose replay gives it later.
    passes: set[int] = field(default_factory=set)  # the backward passes that have run its nodes
    watched: Count = field(default_factory=Count)  # the ops that its nodes really ran, in case a replay fails


class _Waiting(NamedTuple):
    """An op's override, and the tensors of which one is about to get the op's node as its `grad_fn`."""

    override: BackwardOverride
    results: list[Tensor]


class NewNodes:
    """Made before a call, to find afterwards the nodes that the call made."""

    def __init__(self, inputs: object) -> None:
        self._older = set(_nodes_of(inputs))
        self._first = private.next_node_number()

    def behind(self, outputs: object) -> set[Any]:
        """The new nodes that a gradient of `outputs` would pass through."""
        numbers = range(self._first, private.next_node_number())
        found, pending = set(), _nodes_of(outputs)
        while pending:
            node = pending.pop()
            if node not in found and node not in self._older and private.node_number(node) in numbers:
                found.add(node)
                pending += [source for source, _ in node.next_functions if source is not None]
        return found


class BackwardOverrides:
    """The overrides of one counter, used by the same threads as it. Other counters do not see its marks."""

    def __init__(self) -> None:
        self._marks: NodeMarks[list[BackwardOverride]] = NodeMarks()
        self._all: list[BackwardOverride] = []
        self._waiting: list[_Waiting] = []

    @property
    def any(self) -> bool:
        return bool(self._all or self._waiting)

    @property
    def await_formulas(self) -> bool:
        """Whether some formula's backward has not been reached."""
        return any(override.count is not None and not override.passes for override in self._all)

    def add(self, override: BackwardOverride, nodes: Iterable[Any]) -> None:
        self._all.append(override)
        for node in nodes:
            self._marks.setdefault(node, []).append(override)

    def add_once_recorded(self, override: BackwardOverride, result: object) -> None:
        """For an op whose node is made in C++. Its result gets that node only after the mode has returned."""
        self._waiting.append(_Waiting(override, []))
        self.note_result(result)

    def note_result(self, result: object) -> None:
        for _, results in self._waiting:
            results += tensors_of(result)

    def mark_waiting(self) -> None:
        """Call before each op: by then, autograd has given the last op's result its node."""
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for override, results in waiting:
                if nodes := _nodes_of(results):
                    self.add(override, nodes[:1])
                elif private.in_function_forward():  # a C++ Function, which may return a later result
                    self._waiting.append(_Waiting(override, results))

    def on_running_node(self) -> BackwardOverride | None:
        """The override of the node whose backward is running. This also notes that the pass has reached it."""
        node = private.running_node() if self._all else None
        overrides = [] if node is None else self._marks.get(node) or []
        for override in overrides:
            override.passes.add(private.backward_number())
        return overrides[0] if overrides else None

    def total(self) -> Count:
        self._waiting.clear()
        total = Count()
        for override in self._all:
            for _ in override.passes:
                total.add(override.count or Count())
        return total


def _nodes_of(value: object) -> list[Any]:
    return [tensor.grad_fn for tensor in tensors_of(value) if tensor.grad_fn is not None]
