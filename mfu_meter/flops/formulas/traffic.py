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
from mfu_meter.flops.formulas.registry import FORMULAS, known_as
from mfu_meter.torch_glue import private

# Collectives run beside the step's kernels and not in turn with them. The rest keep books.
_FREE_NAMESPACE = re.compile(r"_?(c10d\w*|dtensor|symm_mem|profiler|prim|streams|debug\w*)::")
# Flex attention has no schema. Its first arguments are the tensors that it reads, and the mask comes later.
_FLEX_OPERANDS = {"higher_order::flex_attention": 3, "higher_order::flex_attention_backward": 6}
# The gradients of indexing fill fresh zeros with these. Torch does that in place, except under a dispatch mode.
_IN_PLACE_IN_BACKWARD = frozenset(
    {"aten::index_put", "aten::index_add", "aten::scatter_add", "aten::scatter"}
)
_CPU = torch.device("cpu")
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


class _Region(NamedTuple):
    """Where a tensor's elements lie, and how many bytes of that count."""

    memory: object  # the same for tensors that share their storage; an address would be 0 for all on meta
    device: torch.device
    start: int
    end: int
    bytes: int
    width: int  # of one element

    def at_most(self, elements: float) -> "_Region":
        most = elements * self.width
        return self if self.bytes <= most else self._replace(bytes=int(most))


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
        devices = [region.device for region in writes + reads]
        device = next((each for each in devices if each != _CPU), _CPU)
        size = _bytes_of(reads, device) + _bytes_of(writes, device)
    except Exception:  # a size that depends on data, or a tensor with no memory: 0 is still a bound
        return None
    return Moved(device, size) if size else None


def bytes_of_adding(term: Tensor) -> int:
    """To a sum of its own size, which is read and written."""
    return 3 * _region_of(term).bytes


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
) -> tuple[list[_Region], list[_Region]]:
    """What the op reads, and what it writes."""
    reads: list[_Region] = []
    writes: list[_Region] = []
    given, has_sparse = set(), False
    for argument, value in named.items():
        if (tensors := _tensors_in(value)) and (operand := plan.operands.get(argument)):
            for tensor in tensors:
                region = _region_of(tensor)
                given.add(region.memory)
                has_sparse = has_sparse or tensor.layout in _SPARSE
                if operand.limit:
                    region = region.at_most(operand.limit(named, result))
                if operand.is_read:
                    reads.append(region)
                if operand.is_written:
                    writes.append(region)
    # A result that lies in an operand's memory is a view of it, or was booked as that operand.
    results = map(_region_of, _results(plan, named, result))
    made = [region for region in results if region.bytes and region.memory not in given]
    if has_sparse:  # its values say what is touched of the other operands
        return [], made
    if not (name.startswith("aten::") or known_as(name) in FORMULAS or name in custom.OPS):
        # Another library's op may only look rows up in a table or a cache, so no operand counts for more than
        # the largest result, or without one the largest input.
        inputs = [region for region in reads if region not in writes]
        most = max((region.bytes // region.width for region in made or inputs), default=0)
        reads, writes = ([region.at_most(most) for region in each] for each in (inputs, writes))
    return reads, writes + made


def _results(plan: _Plan, named: Mapping[str, Any], result: Any) -> list[Tensor]:
    if not isinstance(result, tuple):
        return [] if plan.results == 0 else _tensors_in(result)
    # Some kernels return a gradient that was not asked for, and leave it unfilled.
    wanted = named.get("output_mask") or named.get("grad_input_mask")
    if wanted and len(wanted) == len(result):
        result = [each for each, is_wanted in zip(result, wanted, strict=True) if is_wanted]
    return _tensors_in(result[: plan.results])


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _region_of(tensor: Tensor) -> _Region:
    kind, layout, width = type(tensor), tensor.layout, tensor.element_size()
    # Only an op could tell what a sparse tensor stores, or what part of a DTensor is on this device.
    if layout in _SPARSE or (kind is not Tensor and private.dispatches_itself(kind)):
        return _Region(id(tensor), tensor.device, 0, 0, 0, width)
    if not isinstance(elements := tensor.numel(), int):
        raise TypeError("a size is symbolic")
    if layout is not torch.strided or tensor.is_nested:
        return _Region(id(tensor), tensor.device, 0, elements * width, elements * width, width)
    distinct, span = (elements, elements) if tensor.is_contiguous() else _footprint(tensor)
    start = int(tensor.storage_offset()) * width
    return _Region(
        private.storage_id(tensor), tensor.device, start, start + span * width, distinct * width, width
    )


def _bytes_of(regions: Iterable[_Region], device: torch.device) -> int:
    """Memory counts once, however many of the operands cover it."""
    by_memory: dict[object, list[_Region]] = {}
    for region in regions:
        if region.bytes and region.device == device:
            by_memory.setdefault(region.memory, []).append(region)
    return sum(each[0].bytes if len(each) == 1 else _shared_bytes(each) for each in by_memory.values())


def _shared_bytes(regions: Sequence[_Region]) -> int:
    """Of views of one storage. Those that begin and end together are taken to be the same elements."""
    distinct = {(region.start, region.end): region.bytes for region in regions}
    return min(sum(distinct.values()), max(end for _, end in distinct) - min(distinct)[0])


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
