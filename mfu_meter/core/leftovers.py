"""Finds the meters that were never closed and can see no more steps, as a sweep or a notebook leaves them.

They are closed as the next meter opens, and not as their model dies. That can happen inside the garbage
collector on any thread, and also just before a `sys.exit(1)`, which decides how the run ended.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn

from mfu_meter.options import Options

if TYPE_CHECKING:
    from mfu_meter.core.live import Core

# A full collection can take a second in a large process, so a few meters that hold nothing scarce may wait.
_FEWEST_WORTH_COLLECTING = 4
_collect_at = _FEWEST_WORTH_COLLECTING


def left_over(cores: Sequence[Core], models: list[nn.Module], options: Options) -> list[Core]:
    """Those of `cores` that must make way for a new meter on `models`."""
    global _collect_at
    live = [core for core in cores if not _is_left_over(core, models, options)]
    in_the_way = any(_compete(core.options, options) for core in live)
    if in_the_way or len(live) >= _collect_at:
        gc.collect()  # a model in a reference cycle is not dead until then
        live = [core for core in live if not _is_left_over(core, models, options)]
        _collect_at = max(2 * len(live), _FEWEST_WORTH_COLLECTING)
    elif not live:
        _collect_at = _FEWEST_WORTH_COLLECTING
    return [core for core in cores if core not in live]


def _is_left_over(core: Core, models: list[nn.Module], options: Options) -> bool:
    is_same_cell = hasattr(sys, "ps1") and core.options == options
    if is_same_cell and (core.models.include_any_of(models) or not core.models.are_alive):
        return True  # a notebook's cell that is run again must get its port and its folder back
    return core.is_left_over(models)


def _compete(one: Options, other: Options) -> bool:
    return bool((one.port and one.port == other.port) or (one.run_dir and one.run_dir == other.run_dir))
