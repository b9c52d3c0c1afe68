"""Reads how much of attention a mask lets through. That waits for the device, so only a counted step may."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfu_meter.flops.formulas.registry import is_readable
from mfu_meter.torch_glue import private

_CHUNK = 2**22  # elements that are looked at in one go, so that reading takes no memory to speak of
# An additive mask hides a pair with -inf, the dtype's least value, or BERT's -10,000, which bf16 rounds up.
_HIDDEN = -9000
_LARGEST_BLOCK = 2**24  # flex attention without a block mask makes one larger block


class Opening(NamedTuple):
    """Shares are of all (query, key) pairs."""

    share: float
    is_causal: bool  # no query sees a later key
    running_share: float = 1  # that the kernel computes


def read_mask(mask: Tensor, queries: int, keys: int, *, is_causal: bool = False) -> Opening | None:
    """`mask` is boolean or additive, and broadcasts to [..., queries, keys]. `is_causal` applies besides it."""
    return _safely(partial(_read_mask, mask, queries, keys, is_causal)) if is_readable(mask) else None


def read_block_mask(
    blocks: private.FlexBlocks, buffers: Sequence[Any], queries: int, keys: int, known: dict[object, Any]
) -> Opening | None:
    """Flex attention's. Layers share one, so what has been read in a step is kept in `known`."""
    if blocks.rows > _LARGEST_BLOCK:
        return Opening(1, False)
    if not all(is_readable(each) for each in (*blocks, *buffers) if isinstance(each, Tensor)):
        return None
    key = blocks.partial_counts.data_ptr(), blocks.partial_counts.shape, queries, keys
    if key not in known or known[key][1]() is None:  # once the tensor is gone, another may get its address
        opening = _safely(partial(_read_blocks, blocks, buffers, queries, keys))
        known[key] = opening, weakref.ref(blocks.partial_counts)
    found: Opening | None = known[key][0]
    return found


def _safely(read: Callable[[], Opening]) -> Opening | None:
    """Without a gradient. A `with` block would leave gradients off after a Ctrl-C at its end."""
    had_gradients, opening = torch.is_grad_enabled(), None
    try:
        torch.set_grad_enabled(False)
        with suppress(Exception):  # the device is out of memory, say, or a mask function cannot be called so
            opening = private.without_modes(read)
        torch.set_grad_enabled(had_gradients)
    except BaseException:
        torch.set_grad_enabled(had_gradients)
        raise
    return opening


def _read_mask(mask: Tensor, queries: int, keys: int, is_causal: bool) -> Opening:
    mask = torch.atleast_2d(mask.detach())
    # Heads or rows that share their values are read once.
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-2])]
    mask = mask.expand(*mask.shape[:-2], queries, keys)
    rows = max(_CHUNK * queries // mask.numel(), 1)
    open_pairs = later_pairs = torch.zeros((), dtype=torch.int64, device=mask.device)
    for start in range(0, queries, rows):
        chunk = mask[..., start : start + rows, :]
        is_open = chunk if chunk.dtype == torch.bool else chunk > _HIDDEN
        open_pairs = open_pairs + is_open.count_nonzero()
        later_pairs = later_pairs + is_open.triu(start + 1).count_nonzero()
    later = int(later_pairs)
    return Opening((int(open_pairs) - later * is_causal) / mask.numel(), is_causal or not later)


class _Blocks(NamedTuple):
    """Each field has one entry for each block."""

    sample: Tensor
    head: Tensor
    first_query: Tensor
    first_key: Tensor


def _read_blocks(blocks: private.FlexBlocks, buffers: Sequence[Any], queries: int, keys: int) -> Opening:
    """A full block is open throughout. In a partial one the mask function decides, as it does for the kernel."""

    def listed(counts: Tensor, columns: Tensor) -> _Blocks:
        is_listed = torch.arange(columns.size(-1), device=columns.device) < counts.unsqueeze(-1)
        sample, head, row, _ = is_listed.nonzero(as_tuple=True)
        return _Blocks(sample, head, row * blocks.rows, columns[is_listed].long() * blocks.columns)

    def area(found: _Blocks) -> int:
        heights = (queries - found.first_query).clamp(0, blocks.rows)
        return int((heights * (keys - found.first_key).clamp(0, blocks.columns)).sum())

    def lets_through(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        return blocks.mask_function(sample, head, query, key, *buffers)

    over_keys = torch.vmap(lets_through, (None, None, None, 0))
    over_blocks = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))
    partial_blocks = listed(blocks.partial_counts, blocks.partial_columns)
    running, open_pairs, later_pairs = area(partial_blocks), 0, 0
    if blocks.full_counts is not None and blocks.full_columns is not None:
        full = listed(blocks.full_counts, blocks.full_columns)
        open_pairs = area(full)
        running += open_pairs
        later_pairs = int(((full.first_key + blocks.columns).clamp(max=keys) - 1 > full.first_query).sum())
    height, width = min(blocks.rows, queries), min(blocks.columns, keys)
    at_once, device = max(_CHUNK // (height * width), 1), blocks.partial_counts.device
    for start in range(0, len(partial_blocks.sample), at_once):
        some = _Blocks(*(each[start : start + at_once] for each in partial_blocks))
        query = some.first_query[:, None] + torch.arange(height, device=device)
        key = some.first_key[:, None] + torch.arange(width, device=device)
        # The last blocks may overhang, and the mask function must not index past a sequence's end.
        is_open = over_blocks(some.sample, some.head, query.clamp(max=queries - 1), key.clamp(max=keys - 1))
        query, key = query[:, :, None], key[:, None, :]
        is_open = is_open & (query < queries) & (key < keys)
        open_pairs += int(is_open.count_nonzero())
        later_pairs += int((is_open & (key > query)).count_nonzero())
    pairs = blocks.partial_counts.shape[:2].numel() * queries * keys
    return Opening(open_pairs / pairs, not later_pairs, running / pairs)
