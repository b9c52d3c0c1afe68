"""All that can be read off a step or a call without counting it, in the form that a cost model takes."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from mfu_meter.flops.batches import Signature, sizes_in
from mfu_meter.flops.call_shapes import ModelCall
from mfu_meter.flops.estimating.polynomial import Point


class Key(NamedTuple):
    form: Hashable  # what must be equal for two keys' sizes to be comparable
    sizes: Point
    fingerprint: int
    # For an estimate: the rows of the batch, a measure of each row's size, and how much of that is input.
    rows: int = 1
    row_size: float = 1
    row_input: float = 1
    largest: Point = ()  # the largest tensor's shape, if there are others beside it
    state: Hashable = None  # of the models and the formulas, which is in the form too
    shows_limits: bool = False  # as a transformers cache does, so no window or crop can hide at other sizes


def key_of_step(signature: Signature, fingerprint: int, state: Hashable) -> Key:
    shapes = sizes_in(signature)
    largest = max(shapes, key=math.prod, default=())
    rows = max(largest[0], 1) if largest else 1
    row_size = max(sum(map(math.prod, shapes)), 1) / rows
    form, sizes = (state, *map(len, shapes)), tuple(size for shape in shapes for size in shape)
    return Key(form, sizes, fingerprint, rows, row_size, row_size, largest if len(shapes) > 1 else (), state)


def key_of_gap(before: Signature, after: Signature, was_broken: bool) -> Key:
    """Between two steps. Its work may be on either's batch, and is likeliest to be on the later one."""
    earlier, later = key_of_step(before or after, 0, None), key_of_step(after, int(was_broken), None)
    return later._replace(
        form=(later.form, earlier.form), sizes=later.sizes + earlier.sizes, largest=later.sizes
    )


def key_of_call(call: ModelCall, fingerprint: int) -> Key:
    form, sizes, cached_keys = call.shape
    rows = max(sizes[0], 1)
    row_size, row_input = max(sum(sizes[1:]), 1), (call.tokens or rows) / rows
    return Key(
        (form, len(sizes)),
        sizes,
        fingerprint,
        rows,
        row_size,
        row_input,
        shows_limits=cached_keys is not None,
    )
