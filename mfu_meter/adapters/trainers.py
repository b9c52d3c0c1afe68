"""What the callbacks for Lightning and Hugging Face have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mfu_meter.base.files import file_name
from mfu_meter.core.live import Core
from mfu_meter.core.recorder import Recorder
from mfu_meter.core.scopes import PhaseScope
from mfu_meter.timing import clocks


class Birth:
    """When a callback was made, which is when its first run's wall time starts."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._at: float | None = clocks.system_time().wall()

    def backdate(self, at: float) -> None:
        self._at = at

    def take(self) -> float | None:
        # Not in a process that a queue started later, from a pickle.
        at, self._at = self._at, None
        return at if self.pid in (os.getpid(), os.getppid()) else None


def run_folder_in(output_folder: object) -> Callable[[str], Path] | None:
    """From a run's name to its default `run_dir`. None for an object store."""
    text = str(output_folder or "").removeprefix("file://")
    runs = Path(os.path.abspath(text), "mfu_runs")
    return (lambda run: runs / file_name(run)) if text and "://" not in text else None


def in_phase(recorder: Recorder, phase: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For `patch`: book a function's time to a phase."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with PhaseScope(recorder, phase):
                return original(*args, **kwargs)

        return timed

    return wrap


def logged_figures(core: Core) -> dict[str, float]:
    """For experiment loggers. Rates are one device's, over the recent window."""
    recent, step_seconds, wall_seconds = core.recorder.glance()
    figures = {
        "mfu": recent.mfu,
        "tflops_per_second": recent.flops_per_second and recent.flops_per_second / 1e12,
        "tokens_per_second": recent.tokens_per_second,
        "goodput": core.run.goodput(step_seconds, wall_seconds),
    }
    return {name: figure for name, figure in figures.items() if figure is not None}
