"""The bytes that one op must read from its device's memory, and write to it.

It is a lower bound: each element that the op needs is read once, and each that it changes is written once.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.flops.formulas import custom, operands
from mfu_meter.flops.formulas.registry import FORMULAS
from mfu_meter.torch_glue import private

# Collectives run beside the step's kernels and not in turn with them. The rest keep books.
_FREE_NAMESPACE = re.compile(r"_?(c10d\w*|dtensor|symm_mem|profiler|prim|streams|debug\w*)::")
# Flex attention has no schema. Its first arguments are the tensors that it reads, and the mask comes later.
_FLEX_OPERANDS = {"higher_order::flex_attention": 3, "higher_order::flex_attention_backward": 6}
# The gradients of indexing fill fresh zeros with these. Torch does that in place, except under a dispatch mode.
_IN_PLACE_IN_BACKWARD = frozenset(
    {"aten::index_put", "aten::index_add", "aten::scatter_add", "aten::scatter"}
)
_SPARSE = frozenset(
    {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}
)


class Moved(NamedTuple):
    device: torch.device
    bytes: int


class _Operand(NamedTuple):
    """What an op does with one of its arguments."""

    is_read: bool
    is_written: bool
    limit: operands.Limit | None = None


class _Plan(NamedTuple):
    """What follows from an op's schema."""

    names: Sequence[str]
    operands: Mapping[str, _Operand]
    results: int | None  # how many of the first count; None is all


class _Access(NamedTuple):
    tensor: Tensor
    most_elements: float = math.inf


def bytes_moved(
    op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Moved | None:
    """For an op that has just run, on real, fake or meta tensors. None if it moves nothing. It reads no values."""
    try:
        plan = _plan_of(op, name, name in _IN_PLACE_IN_BACKWARD and private.in_backward())
        if plan is None:
            return None
        reads, writes = _accesses(plan, name, dict(zip(plan.names, args, strict=False), **kwargs), result)
        if not writes:
            return None
        # Of a copy between the host and a device, only the device's side counts. Nor does a CPU scalar.
        tensors = [access.tensor for access in (*writes, *reads)]
        device = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device
        size = _bytes_of(reads, device) + _bytes_of(writes, device)
    except (
        Exception
    ):  # a size that depends on data, or a tensor with no memory to ask about: 0 is still a bound
        return None
    return Moved(device, size) if size else None


@cache
def _plan_of(op: Any, name: str, as_in_place: bool) -> _Plan | None:
    """None for an op that never moves anything, or of which nothing is known."""
    if name in _FLEX_OPERANDS:
        positions = [str(position) for position in range(_FLEX_OPERANDS[name])]
        return _Plan(positions, dict.fromkeys(positions, _Operand(True, False)), None)
    plain, names = operands.plain_name(name), private.argument_names(op)
    if not names or plain in operands.FREE or _FREE_NAMESPACE.match(name) or private.only_makes_views(op):
        return None
    written = {*private.written_arguments(op), *(["self"] if as_in_place else [])}
    unread = {*private.out_arguments(op), *operands.NOT_READ.get(plain, "").split(), *operands.WORKSPACES}
    limits = dict(operands.LIMITS.get(plain, {}))
    if "self" in written and plain in operands.IN_PLACE_LIMITS:
        limits["self"] = operands.IN_PLACE_LIMITS[plain]
        unread.update(["self"] if plain in operands.NOT_READ_IN_PLACE else [])
    written.discard(operands.NOT_WRITTEN.get(plain, ""))
    uses = {each: _Operand(each not in unread, each in written, limits.get(each)) for each in names}
    return _Plan(names, uses, 0 if as_in_place else operands.RESULTS.get(plain))


def _accesses(
    plan: _Plan, name: str, named: Mapping[str, Any], result: Any
) -> tuple[list[_Access], list[_Access]]:
    """What the op reads, and what it writes."""
    reads: list[_Access] = []
    writes: list[_Access] = []
    given: list[Tensor] = []
    for argument, value in named.items():
        if (tensors := _tensors_in(value)) and (operand := plan.operands.get(argument)):
            given += tensors
            most = operand.limit(named, result) if operand.limit else math.inf
            accesses = [_Access(tensor, most) for tensor in tensors]
            reads += accesses if operand.is_read else ()
            writes += accesses if operand.is_written else ()
    # A result that lies in an operand's memory is a view of it, or was booked as that operand.
    taken = set(map(_memory_of, given))
    made = [_Access(each) for each in _results(plan, named, result) if _memory_of(each) not in taken]
    if any(tensor.layout in _SPARSE for tensor in given):  # its values say what is touched of the others
        return [], made
    if not (name.startswith("aten::") or name in FORMULAS or name in custom.OPS):
        # Another library's op may only look rows up in a table or a cache, so no operand counts for more than
        # the largest result, or without one the largest input.
        changed = {id(access.tensor) for access in writes}
        inputs = [access for access in reads if id(access.tensor) not in changed]
        most = max((_elements(access.tensor) for access in made or inputs), default=0)
        reads, writes = ([_Access(access.tensor, most) for access in each] for each in (inputs, writes))
    return reads, writes + made


def _results(plan: _Plan, named: Mapping[str, Any], result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    # Some kernels return a gradient that was not asked for, and leave it unfilled.
    wanted = named.get("output_mask") or named.get("grad_input_mask")
    if wanted and len(wanted) == len(results):
        results = tuple(each for each, is_wanted in zip(results, wanted, strict=True) if is_wanted)
    return [tensor for tensor in _tensors_in(results[: plan.results]) if _elements(tensor)]


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _has_strides(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not _is_wrapper(tensor)


def _is_wrapper(tensor: Tensor) -> bool:
    """Its shape need not be what this device holds, as with DTensor."""
    return type(tensor) is not Tensor and private.dispatches_itself(type(tensor))


def _memory_of(tensor: Tensor) -> object:
    """The same for tensors that share their memory. An address would be 0 for all meta tensors."""
    return tensor.untyped_storage() if _has_strides(tensor) else id(tensor)


def _elements(tensor: Tensor) -> int:
    """0 where only an op could tell."""
    if tensor.layout in _SPARSE or _is_wrapper(tensor):
        return 0
    if not isinstance(elements := tensor.numel(), int):
        raise TypeError("a size is symbolic")
    return elements


def _bytes_of(accesses: Iterable[_Access], device: torch.device) -> int:
    """Memory counts once, however many of the operands cover it."""
    total = 0
    by_storage: dict[object, dict[tuple[int, int], int]] = {}  # bytes, by where a view begins and ends
    for tensor, most_elements in accesses:
        if tensor.device != device or not (elements := _elements(tensor)):
            continue
        width = tensor.element_size()
        if not _has_strides(tensor):
            total += int(min(elements, most_elements)) * width
            continue
        distinct, span = (elements, elements) if tensor.is_contiguous() else _footprint(tensor)
        start = int(tensor.storage_offset()) * width
        views, place = by_storage.setdefault(tensor.untyped_storage(), {}), (start, start + span * width)
        views[place] = max(views.get(place, 0), int(min(distinct, most_elements)) * width)
    for views in by_storage.values():
        total += min(sum(views.values()), max(end for _, end in views) - min(views)[0])
    return total


def _footprint(tensor: Tensor) -> tuple[int, int]:
    """How many distinct elements a view has, and how many lie from its first to its last.

    A dimension of stride 0 adds none, and windows that overlap have no more than the stretch that they cover.
    """
    distinct, span, step = 1, 1, 0
    for stride, size in sorted(zip(map(int, tensor.stride()), tensor.shape, strict=True)):
        if stride and size > 1:
            span, step = span + (size - 1) * stride, math.gcd(step, stride)
            distinct = min(distinct * size, (span - 1) // step + 1)
    return distinct, span
