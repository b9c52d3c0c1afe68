"""What the callbacks for Lightning and Hugging Face have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mfu_meter.base.files import file_name
from mfu_meter.core.interface import Core
from mfu_meter.core.scopes import PhaseScope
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
            with PhaseScope(core, phase):
                return original(*args, **kwargs)

        return timed

    return wrap
