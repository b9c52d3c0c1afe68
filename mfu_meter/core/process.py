"""The one owner of what a process knows of its meters. It imports no torch, so `mfu-meter run` can ask it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from mfu_meter.base.signals import signals
from mfu_meter.options import Options

if TYPE_CHECKING:
    from torch import nn

    from mfu_meter.core.core import Core

# A full collection can take a second in a large process, so a few meters that hold nothing scarce may wait.
_FEWEST_WORTH_COLLECTING = 4


class OpenCores:
    """A core is open exactly while it is in here."""

    def __init__(self) -> None:
        self.has_had_any = False
        self.has_had_a_run = False  # which has taken the time since the process began
        self._cores: dict[Core, None] = {}  # oldest first
        self._before_next: list[Callable[[], object]] = []
        self._inherited: list[Core] = []
        self._collect_at = _FEWEST_WORTH_COLLECTING

    def __contains__(self, core: object) -> bool:
        return core in self._cores

    def __len__(self) -> int:
        return len(self._cores)

    def add(self, core: Core) -> None:
        self._cores[core] = None

    def discard(self, core: Core) -> None:
        self._cores.pop(core, None)
        if not self._cores:
            signals.release()

    def newest_first(self) -> list[Core]:
        return list(self._cores)[::-1]

    def before_next_opens(self, action: Callable[[], object]) -> None:
        """`mfu-meter run` stands down this way, for a script that has a meter of its own."""
        self._before_next.append(action)

    def make_way_for(self, models: list[nn.Module], options: Options) -> None:
        """Close the cores that can see no more steps, as a sweep or a notebook leaves them.

        This is done as the next one opens, and not as a model dies. That can happen inside the garbage
        collector on any thread, and also just before a `sys.exit(1)`, which decides how the run ended.
        """
        self.has_had_any = True
        while self._before_next:
            self._before_next.pop()()
        cores = list(self._cores)
        live = [core for core in cores if not _is_left_over(core, models, options)]
        if any(_compete(core.options, options) for core in live) or len(live) >= self._collect_at:
            gc.collect()  # a model in a reference cycle is not dead until then
            live = [core for core in live if not _is_left_over(core, models, options)]
            self._collect_at = max(2 * len(live), _FEWEST_WORTH_COLLECTING)
        elif not live:
            self._collect_at = _FEWEST_WORTH_COLLECTING
        for core in cores:
            if core not in live:
                core.close_as_left_over()

    def disown_all(self) -> None:
        """In a forked child. It keeps its parent's cores for good, since CUDA aborts a child that frees an event."""
        self.has_had_any = self.has_had_a_run = False
        self._before_next.clear()
        signals.release()
        for core in self.newest_first():
            self._inherited.append(core)
            self.discard(core)
            core.disown()


def _is_left_over(core: Core, models: list[nn.Module], options: Options) -> bool:
    is_same_cell = hasattr(sys, "ps1") and core.options == options
    if is_same_cell and (core.models.include_any_of(models) or not core.models.are_alive):
        return True  # a notebook's cell that is run again must get its port and its folder back
    return core.is_left_over(models)


def _compete(one: Options, other: Options) -> bool:
    return bool((one.port and one.port == other.port) or (one.run_dir and one.run_dir == other.run_dir))


open_cores = OpenCores()
