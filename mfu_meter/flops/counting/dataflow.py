"""Follows what each tensor inside an `autograd.Function` was computed from, as far as the dispatcher shows it.

A tensor's origins are the bits of an int: the four kinds below, then one bit for each tensor that came into the
forward from outside, and one for each matmul in it. An op's results get the origins of all that it read. Origins
are kept by storage, so that views and in-place ops need no rules of their own.
"""

import re
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mfu_meter.torch_glue import private

Value = TypeVar("Value")

GRADIENT = 1  # a gradient that backward was given
PRODUCT = 2  # the result of a matmul
RAW = 4  # memory that was handed out unfilled and that no op has filled, so a raw kernel must have
NEW_IN_BACKWARD = 8  # memory that backward allocated, even as zeros: a raw kernel may put a gradient there

_ALLOCATES = re.compile(r"aten::((new_)?(empty|zeros)(_like|_strided)?|lift_fresh)")
_OVERWRITES = frozenset({"aten::copy_", "aten::fill_", "aten::zero_"})
_COPIES = frozenset({"aten::clone", "aten::_to_copy", "aten::copy_"})


class ByIdentity(Generic[Value]):
    """A map that keeps no key alive. `WeakKeyDictionary` has callbacks, in which Python would drop a Ctrl-C."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def set(self, key: object, value: Value) -> None:
        self._entries[id(key)] = weakref.ref(key), value


class Op(NamedTuple):
    """An op that has just run."""

    name: str
    reads: list[Tensor]
    writes: list[Tensor]
    overwrites: bool  # what it writes does not depend on what was there
    allocates: bool
    computes: bool  # it does more than allocate, view or copy
    in_place: bool = False

    @property
    def leaves_unfilled(self) -> bool:
        """Whether the result's values come from outside the dispatcher, as with `empty`.

        `lift_fresh` brings in both NumPy's arrays and Python's constants. Only a matrix is taken for an array.
        """
        return (
            self.allocates
            and "zeros" not in self.name
            and ("lift" not in self.name or self.writes[0].dim() > 1)
        )


def op_of(op: Any, name: str, args: Any, kwargs: dict[str, Any], result: object) -> Op:
    """What an op read and wrote, going by its schema."""
    if _ALLOCATES.fullmatch(name):
        return Op(name, [], tensors_of(result), overwrites=True, allocates=True, computes=False)
    if getattr(op, "is_view", False):
        # `contiguous`, `reshape` and `to` are declared as views, and yet may copy. Only the storage tells.
        sources = tensors_of(args[:1])
        own = set(map(id, storages_of(*sources)))
        copies = [each for each in tensors_of(result) if own.isdisjoint(map(id, storages_of(each)))]
        return Op(name, sources if copies else [], copies, overwrites=True, allocates=False, computes=False)
    if name.startswith("c10d::"):  # no schema says so, but collectives write their first argument
        reads, writes = tensors_of(args[1:]), tensors_of(args[:1])
        overwrites = bool(reads) or "recv" in name
        return Op(name, reads, writes, overwrites, allocates=False, computes=False, in_place=True)
    names, written, draws = _arguments(op)
    named: dict[Any, Any] = {**dict(zip(names or range(len(args)), args, strict=False)), **kwargs}
    overwrites = not written or "out" in written or name in _OVERWRITES or draws
    reads = tensors_of([value for key, value in named.items() if not (overwrites and key in written)])
    writes = tensors_of([result, *(named.get(key) for key in written)])
    computes = name not in _COPIES
    return Op(name, reads, writes, overwrites, allocates=False, computes=computes, in_place=bool(written))


@cache
def _arguments(op: Any) -> tuple[Sequence[str], list[str], bool]:
    """The names of the op's arguments, the names of those that it writes, and whether it draws at random."""
    draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return private.argument_names(op), private.written_arguments(op), draws


def tensors_of(value: object) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, Tensor)]


class Origins:
    """The origins of the tensors in one call of a Function, forward and backward. It keeps none alive."""

    def __init__(self) -> None:
        self._by_storage: ByIdentity[int] = ByIdentity()
        self._last_bit = NEW_IN_BACKWARD

    def new_bit(self) -> int:
        self._last_bit <<= 1
        return self._last_bit

    def of(self, *tensors: Tensor) -> int:
        """The union of their origins. A tensor that was never seen has none."""
        origins = 0
        for storage in storages_of(*tensors):
            origins |= self._by_storage.get(storage) or 0
        return origins

    def name_inputs(self, tensors: list[Tensor]) -> None:
        """Give a bit of its own to each tensor that has not been seen before."""
        for storage in storages_of(*tensors):
            if self._by_storage.get(storage) is None:
                self._by_storage.set(storage, self.new_bit())

    def mark(self, tensor: Tensor, origins: int) -> None:
        for storage in storages_of(tensor):
            self._by_storage.set(storage, (self._by_storage.get(storage) or 0) | origins)

    def follow(self, op: Op, more: int) -> None:
        """Pass the origins of what `op` read, and `more`, on to what it wrote."""
        origins = self.of(*op.reads) | more | (RAW if op.leaves_unfilled else 0)
        for tensor in op.writes:
            for storage in storages_of(tensor):
                kept = self._by_storage.get(storage) or 0
                if op.overwrites:  # if only a slice is written, the rest of the storage keeps its origins
                    is_whole = tensor.numel() * tensor.element_size() >= storage.nbytes()
                    kept &= 0 if is_whole else ~(RAW | NEW_IN_BACKWARD)
                self._by_storage.set(storage, kept | origins)


def can_follow(tensor: Tensor) -> bool:
    """Whether its storage can be found. Not for a sparse tensor, or a subclass that hides what it wraps."""
    is_opaque = private.dispatches_itself(type(tensor)) and not private.is_wrapper_tensor(tensor)
    return not is_opaque and bool(storages_of(tensor))


def storages_of(*tensors: Tensor) -> list[Any]:
    found = []
    for tensor in tensors:
        if private.is_wrapper_tensor(tensor):
            inner, _ = private.flatten_wrapper(tensor)
            found += storages_of(*tensors_of(inner))
        else:
            with suppress(RuntimeError):  # a sparse tensor has no storage
                found.append(tensor.untyped_storage())
    return found
