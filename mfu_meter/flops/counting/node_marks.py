"""Keeps a value on some autograd nodes, for as long as they live."""

from typing import Any, Generic, TypeVar

from mfu_meter.torch_glue import private

Value = TypeVar("Value")


class NodeMarks(Generic[Value]):
    """A mark is in its node's `metadata`. Its number would not do: on a GPU, a checkpoint's second forward makes
    nodes on the device's thread, which numbers them from zero again.
    """

    def __init__(self) -> None:
        self._key = object()
        # No other node is asked for its `metadata`, which that would create. Such small blocks, left between the
        # large gradients of a backward pass, keep the heap from being reused.
        self._numbers: set[int] = set()

    def setdefault(self, node: Any, value: Value) -> Value:
        self._numbers.add(private.node_number(node))
        return node.metadata.setdefault(self._key, value)  # type: ignore[no-any-return]

    def get(self, node: Any) -> Value | None:
        return node.metadata.get(self._key) if private.node_number(node) in self._numbers else None
