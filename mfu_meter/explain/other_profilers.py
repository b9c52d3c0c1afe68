"""Finds a profiler that is already in use. A process has room for one, and a second can crash it."""

import gc
import os
from collections.abc import Iterator
from typing import Any

import torch

from mfu_meter.torch_glue import private_profiler

TORCH_PROFILER = "another torch profiler"

# The tools that take the device's tracing interface, by a variable that each sets for its target.
_TOOLS = {
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "NV_NSIGHT_INJECTION_PORT_BASE": "Nsight Compute",
    "CUDA_INJECTION64_PATH": "a CUDA tool",
    "ROCP_TOOL_LIBRARIES": "a ROCm profiler",
    "KINETO_USE_DAEMON": "Kineto's on-demand tracing",
}


def profiler_in_use() -> str | None:
    """Its name, for a message. This looks through every Python object, which takes tens of milliseconds."""
    for variable, tool in _TOOLS.items():
        if os.environ.get(variable):
            return f"{tool} ({variable} is set)"
    # Torch has no flag for a profiler that is warming up, so only its object gives it away.
    is_prepared = any(
        getattr(each, "entered", False) and each.kineto_results is None
        for each in _instances(torch.autograd.profiler.profile)
    )
    # One with a schedule may record again at any step. One that `gc.freeze` has frozen cannot be looked at.
    may_resume = private_profiler.may_have_open_profiler() and (
        gc.get_freeze_count() > 0
        or any(getattr(each, "record_steps", False) for each in _instances(torch.profiler.profile))
    )
    return TORCH_PROFILER if private_profiler.is_profiling() or is_prepared or may_resume else None


def _instances(base: type) -> list[Any]:
    classes = tuple(_with_subclasses(base))
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _with_subclasses(base: type[Any]) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)
