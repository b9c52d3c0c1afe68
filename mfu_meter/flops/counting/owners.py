"""Says which module a counted op belongs to. It reads the Python stack, and so needs no hook on any module."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mfu_meter.base.breakdown import OUTSIDE, UPDATE, ModuleKey
from mfu_meter.flops.counting.dataflow import ByIdentity, tensors_of
from mfu_meter.flops.counting.node_marks import NodeMarks
from mfu_meter.flops.module_names import ModuleNames
from mfu_meter.torch_glue import private


class Owners:
    """A forward op belongs to `current()`, and a backward op to the owner of the op that made its node.

    The same threads use it as use its counter. The nodes of a forward pass are all from one thread, so their numbers
    tell them apart. Those made during a backward pass may be from a device's thread, and are marked instead.
    """

    def __init__(self) -> None:
        self._by_number: dict[int, Hashable] = {}
        # On torch 2.9, the node of an `autograd.Function` has no `metadata` yet as it is made.
        self._by_function: ByIdentity[Hashable] = ByIdentity()
        self._marks: NodeMarks[Hashable] = NodeMarks()
        # The results of the last op, which get their node only once the counter has returned.
        self._unmarked: tuple[list[Tensor], Hashable] | None = None
        self._nodes_touched, self._last_number = 0, -1
        self._in_backward: Hashable = None  # the owner of the latest backward op

    @property
    def has_lost_track(self) -> bool:
        """The backward pass is too long to look at each node, so its ops' owners are unknown."""
        return self._nodes_touched > private.MOST_TOUCHED_NODES

    def running_node(self) -> Any:
        """None outside a backward pass, and once it `has_lost_track`."""
        node = None if self.has_lost_track else private.running_node()
        if (
            node is not None
            and not hasattr(node, "variable")
            and private.node_number(node) != self._last_number
        ):
            self._last_number, self._nodes_touched = private.node_number(node), self._nodes_touched + 1
        return node

    def current(self) -> Hashable:
        """The module whose forward is running, or None."""
        return None

    def outside(self) -> Hashable:
        """For an op that runs in no module and no backward pass."""
        return None

    def of_op(self, result: object = None) -> Hashable:
        """For an op that has just run. Autograd made its node, if it has one, just before."""
        owner, node = self.current(), self.running_node()
        if not private.in_backward():
            owner = owner or self.outside()
            self._by_number.setdefault(private.next_node_number() - 1, owner)
            return owner
        if owner is None and node is not None:
            # A leaf's node has no op. It runs straight after the node that gave it its gradient.
            is_leaf = hasattr(node, "variable")
            marked = self._in_backward if is_leaf else self._by_function.get(node) or self._marks.get(node)
            owner = marked or self._by_number.get(private.node_number(node))
        self._in_backward = owner
        if torch.is_grad_enabled():
            self._unmarked = tensors_of(result), owner
        return owner

    def note_node(self, node: Any) -> None:
        """An `autograd.Function`'s node, whose forward may go on to call other modules."""
        self._by_function.set(node, self.of_op())

    def mark_waiting(self) -> None:
        """Call before each op, and once the step is over."""
        if self._unmarked is not None:
            (results, owner), self._unmarked = self._unmarked, None
            for result in results:
                # Asking a view for its node can make a new one.
                node: Any = result.grad_fn if private.view_base(result) is None else None
                if node is not None:
                    self._marks.setdefault(node, owner)


@dataclass(eq=False)
class _Gap:
    """The ops from one module or backward pass to the next. They are the optimizer's if an update is among them."""

    key: ModuleKey = OUTSIDE


class StepOwners(Owners):
    """For a real step. `key_of` gives an owner's row once the step is over."""

    def __init__(self, names: ModuleNames) -> None:
        super().__init__()
        self.names = names
        self._gap = _Gap()

    def current(self) -> Hashable:
        key = self.names.innermost()
        if key is not None or private.in_backward():
            self.close_gap()
        return key

    def outside(self) -> Hashable:
        return self._gap

    def close_gap(self) -> None:
        self._gap = _Gap()

    def note_update(self, optimizer: object = None) -> None:
        self._gap.key = UPDATE

    def key_of(self, owner: Hashable) -> ModuleKey:
        if isinstance(owner, _Gap):
            return owner.key
        return owner if isinstance(owner, ModuleKey) and not self.has_lost_track else OUTSIDE
