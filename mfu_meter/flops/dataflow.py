"""Follows what each tensor inside an `autograd.Function` was computed from, as far as the dispatcher shows it.

A tensor's origins are the bits of an int: three kinds of origin, and then one bit for each tensor that came
into the forward from outside. They are kept by storage, so that views and in-place ops need no rules.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from mfu_meter import internals

GRADIENT = 1  # a gradient that backward was given
PRODUCT = 2  # the result of a matmul
UNWRITTEN = 4  # memory that no op has filled, so a raw kernel may have

_ALLOCATES = re.compile(r"aten::((new_)?(empty|zeros)(_like|_strided)?|lift_fresh)")
_OVERWRITES = frozenset({"aten::copy_", "aten::fill_", "aten::zero_"})
_COPIES = frozenset({"aten::clone", "aten::_to_copy", "aten::copy_", "aten::to", "aten::contiguous"})


class Op(NamedTuple):
    """An op that has just run."""

    name: str
    reads: list[Tensor]
    writes: list[Tensor]
    overwrites: bool  # what it writes does not depend on what was there
    allocates: bool
    computes: bool  # it does more than allocate, view or copy


def op_of(op: Any, name: str, args: Any, kwargs: dict[str, Any], result: object) -> Op:
    if _ALLOCATES.fullmatch(name):
        return Op(name, [], tensors_of(result), True, True, False)
    if getattr(op, "is_view", False):
        return Op(name, [], [], False, False, False)
    if name.startswith("c10d::"):  # no schema says so, but these write their first argument
        return Op(name, tensors_of(args), tensors_of(args[:1]), False, False, False)
    names, written = _arguments(op)
    named: dict[Any, Any] = {**dict(zip(names or range(len(args)), args, strict=False)), **kwargs}
    overwrites = not written or "out" in written or name in _OVERWRITES
    reads = tensors_of([value for key, value in named.items() if not (overwrites and key in written)])
    writes = tensors_of([result, *(named.get(key) for key in written)])
    return Op(name, reads, writes, overwrites, False, name not in _COPIES)


@cache
def _arguments(op: Any) -> tuple[list[str], list[str]]:
    return internals.argument_names(op), internals.written_arguments(op)


def tensors_of(value: object) -> list[Tensor]:
    return [leaf for leaf in internals.tree_leaves(value) if isinstance(leaf, Tensor)]


class Origins:
    """Of the tensors in one call of a Function, forward and backward. It keeps none of them alive."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._next_bit = UNWRITTEN << 1

    def of(self, *tensors: Tensor) -> int:
        """A tensor that was never seen has none."""
        return reduce(or_, (self._by_storage.get(each, 0) for x in tensors for each in _storages(x)), 0)

    def name_inputs(self, tensors: list[Tensor]) -> None:
        for storage in (each for tensor in tensors for each in _storages(tensor)):
            if storage not in self._by_storage:
                self._by_storage[storage], self._next_bit = self._next_bit, self._next_bit << 1

    def mark(self, tensor: Tensor, origins: int) -> None:
        for storage in _storages(tensor):
            self._by_storage[storage] = self._by_storage.get(storage, 0) | origins

    def follow(self, op: Op, more: int) -> None:
        origins = self.of(*op.reads) | more
        for tensor in op.writes:
            for storage in _storages(tensor):
                kept = self._by_storage.get(storage, 0)
                if op.overwrites:  # the rest of a buffer keeps what it held
                    kept &= 0 if tensor.numel() * tensor.element_size() >= storage.nbytes() else ~UNWRITTEN
                self._by_storage[storage] = kept | origins


def can_follow(tensor: Tensor) -> bool:
    """Not a sparse tensor, nor a subclass that does not say what it wraps."""
    is_opaque = internals.dispatches_itself(type(tensor)) and not internals.is_wrapper_tensor(tensor)
    return not is_opaque and any(True for _ in _storages(tensor))


def _storages(tensor: Tensor) -> Iterator[Any]:
    if internals.is_wrapper_tensor(tensor):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _storages(inner)
    else:
        with suppress(RuntimeError):  # it has none
            yield tensor.untyped_storage()
