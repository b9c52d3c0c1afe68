"""What can be read off a batch without touching its data: its arrays, their names and their shapes."""

import dataclasses
from collections import UserDict
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Size, Tensor

# The shape of each array, in order. Adapters may add plain tags.
Signature = tuple[Hashable, ...]
# A value's key or attribute name, and the value. A named tuple would be slower to make, on every step.
Leaf = tuple[object, Any]

# These limits bound what reading a batch can cost a steady step, whatever object the batch is.
_DEEPEST = 5  # levels of containers
_DEEPEST_SAVED = _DEEPEST + 2  # a checkpoint, or a call's (args, kwargs), has containers around its contents
_MOST_ITEMS = 4096  # looked at in one batch, arrays or not, which takes about 3 ms
_MOST_SAVED_ITEMS = 2**18  # in what is saved or traced, which is no steady step's cost
# A container inside a batch that is longer than `_LONG`, and has no array among its first `_FEW` items, is taken
# for metadata such as a vocabulary, and skipped.
_LONG = 256
_FEW = 8
_PLAIN = (str, bytes, int, float, type(None))
_PLAIN_TENSORS, _shape = frozenset({Tensor}), attrgetter("shape")


def signature_of(batch: Any) -> Signature:
    """The shapes in a batch, as a key. This runs on every step, so flat batches take a short cut."""
    kind = type(batch)
    items = (batch,) if kind is Tensor else batch if kind is list or kind is tuple else None
    if kind is dict:
        items = batch.values()
    elif items is None and isinstance(batch, UserDict):  # a tokenizer's output
        items = batch.data.values()
    if items is not None and len(items) <= _MOST_ITEMS and _PLAIN_TENSORS.issuperset(map(type, items)):
        try:
            return tuple(map(_shape, items))
        except RuntimeError:  # a nested tensor has none
            pass
    return tuple([shape_of(leaf) for _, leaf in leaves_of(batch)])


def sizes_in(signature: Signature) -> list[tuple[int, ...]]:
    return [tuple(shape) for shape in signature if isinstance(shape, Size)]


def resized(signature: Signature, old: Signature, new: Signature) -> Signature:
    """With each of its sizes changed as that size changes from `old` to `new`."""
    changes = dict(zip(chain(*sizes_in(old)), chain(*sizes_in(new)), strict=False))
    return tuple(Size(changes.get(size, size) for size in shape) for shape in sizes_in(signature))


def device_of(batch: Any) -> torch.device | None:
    devices = [leaf.device for _, leaf in leaves_of(batch) if isinstance(leaf, Tensor)]
    return max(devices, key=lambda device: device.type != "cpu", default=None)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in arrays_and_modules_in(value) if isinstance(leaf, Tensor)]


def arrays_and_modules_in(value: Any) -> list[Any]:
    found: list[Leaf] = []
    _walk(None, value, _DEEPEST_SAVED, (), _MOST_SAVED_ITEMS, found)
    return [leaf for _, leaf in found if not isinstance(leaf, list | tuple)]


def shape_of(leaf: Any) -> Size:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return leaf.values().shape
    return Size(leaf.shape) if hasattr(leaf, "shape") else Size([len(leaf)])


def leaves_of(batch: Any) -> list[Leaf]:
    """Arrays, and lists of plain values such as strings."""
    found: list[Leaf] = []
    _walk(None, batch, _DEEPEST, (), _MOST_ITEMS, found)
    return [leaf for leaf in found if not isinstance(leaf[1], torch.nn.Module)]


def _walk(
    name: object, value: Any, depth: int, inside: tuple[int, ...], budget: int, found: list[Leaf]
) -> int:
    """Adds to `found`, and returns how many items it looked at, which is at most `budget` or 1.

    `inside` holds the ids of the containers around `value`, so that one which contains itself ends the walk.
    """
    if isinstance(value, Tensor | torch.nn.Module) or hasattr(type(value), "__array_interface__"):
        found.append((name, value))
        return 1
    if depth == 0 or isinstance(value, (*_PLAIN, type)) or id(value) in inside:
        return 1
    is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if is_list and value and all(isinstance(item, str | bytes | int | float) for item in value[:_FEW]):
        found.append((name, value))
        return 1
    is_long = bool(inside) and (is_list or isinstance(value, Mapping)) and len(value) > _LONG
    spent, inside, found_before = 1, (*inside, id(value)), len(found)
    for index, (child_name, child) in enumerate(_children(name, value)):
        if spent >= budget or (is_long and index == _FEW and len(found) == found_before):
            break
        # Half of what is left, so that no metadata can use up the share of the arrays that follow it.
        spent += _walk(child_name, child, depth - 1, inside, (budget - spent) // 2, found)
    return spent


def _children(name: object, value: Any) -> Iterable[Leaf]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple):
        return ((name, item) for item in value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    slots = ((slot, getattr(value, slot, None)) for slot in getattr(type(value), "__slots__", ()))
    return chain(getattr(value, "__dict__", {}).items(), slots)
