"""What the callbacks for Lightning and Hugging Face have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from typing import Any

from mfu_meter.base.files import file_name
from mfu_meter.core.core import Core
from mfu_meter.core.scopes import Scope
from mfu_meter.flops.overrides import NO_OVERRIDES
from mfu_meter.timing.phases import DATA_WAIT
from mfu_meter.timing.step import FORWARD_ONLY
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import Wrap


def run_folder_in(output_folder: object) -> Callable[[str], Path] | None:
    """From a run's name to its default `run_dir`. None for an object store."""
    text = str(output_folder or "").removeprefix("file://")
    runs = Path(os.path.abspath(text), "mfu_runs")
    return (lambda run: runs / file_name(run)) if text and "://" not in text else None


def in_phase(core: Core, phase: str) -> Wrap:
    """For `patch`: book a function's time to a phase."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with Scope(core, phase):
                return original(*args, **kwargs)

        return timed

    return wrap


def as_step(core: Core, *, position: int, name: str) -> Wrap:
    """For `patch`: each call is a step of inference. Its batch is the argument at `position`, or else `name`."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def step(*args: Any, **kwargs: Any) -> Any:
            batch = args[position] if len(args) > position else kwargs.get(name)
            if core.loop.in_step or not core.recorder.begin_step(batch, NO_OVERRIDES, FORWARD_ONLY):
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                core.recorder.abandon_step()
                raise
            core.recorder.end_step()
            return result

        return step

    return wrap


def time_fetches(core: Core) -> None:
    """Book every DataLoader's fetches as `data_wait`, until the core closes."""

    def left(call: object, has_raised: bool) -> None:
        if get_ident() == core.loop.thread and core.loop.phase == DATA_WAIT:
            core.recorder.leave(DATA_WAIT)

    with core.problems.guard("watching fetches"):
        for tap in (events.loader_start, events.fetch):
            tap.listen(core.closing, lambda call: core.recorder.enter(DATA_WAIT), left)
