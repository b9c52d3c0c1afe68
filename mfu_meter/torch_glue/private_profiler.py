"""The private parts of torch's profiler that a capture leans on. The rules of private.py hold here too."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from mfu_meter.torch_glue.lookup import find, find_or_empty
from mfu_meter.torch_glue.private import Result, Target

# Every profiler of torch's passes one of these as it begins. The first also begins a schedule's warm-up.
_profiler = find_or_empty("torch.autograd.profiler")
PROFILER_PREPARE = Target(_profiler, "_prepare_profiler")
PROFILER_STARTS = (
    Target(_profiler, "_run_on_profiler_start"),
    Target(find_or_empty("torch.autograd.profiler_legacy"), "_enable_profiler_legacy"),
)
PROFILER_STOP = Target(_profiler, "_run_on_profiler_stop")
_profiler_bindings = find_or_empty("torch._C:_autograd")
# What a capture first uses once it is under way, when a failure would be the user's or leave it recording.
NEEDED_TO_PROFILE = (
    "torch._C:_autograd._clear_callbacks",
    "torch._C:_autograd._enable_record_function",
    "torch:ops.profiler._record_function_exit._RecordFunction",
)


class ProfilerCalls(NamedTuple):
    """The built-in calls that work torch's profiler, for `call_atomically`. They pass no `PROFILER_*` wrapper."""

    prepare: Callable[[], object]
    enable: Callable[[], object]
    disable: Callable[[], Any]  # what it returns has `save(path)`


def profiler_calls(device_type: str | None) -> ProfilerCalls:
    """For the host's ops, and for the kernels of this type of device."""
    settings = _profiler.profile(use_device=device_type, use_kineto=True)
    arguments = settings.config(), settings.kineto_activities
    return ProfilerCalls(
        partial(_profiler_bindings._prepare_profiler, *arguments),
        partial(_profiler_bindings._enable_profiler, *arguments),
        _profiler_bindings._disable_profiler,
    )


def profiler_flag_switch(on: bool) -> Callable[[], object]:
    """The built-in call that sets the flag under which compiled code labels its graphs and kernels."""
    return partial(setattr, _profiler, "_is_profiler_enabled", on)


def is_profiling() -> bool:
    """Whether some profiler is recording. It is False during a schedule's warm-up."""
    return bool(_profiler._is_profiler_enabled or is_profiling_here())


def is_profiling_here() -> bool:
    """Whether one records this thread."""
    return bool(_profiler_bindings._profiler_enabled())


def may_have_open_profiler() -> bool:
    """True from when a `torch.profiler.profile` is made until the `with` block of one ends."""
    return "ProfilerStep" in _profiler.KinetoStepTracker._step_dict


def clear_op_observers() -> None:
    """Remove every callback that a profiler has put on this thread's ops, or on all threads'."""
    _profiler_bindings._clear_callbacks()


def without_op_observers(action: Callable[[], Result]) -> Result:
    """Run `action` unseen by any profiler. They see this thread again afterwards, even after a Ctrl-C."""
    switch = _profiler_bindings._enable_record_function
    try:
        switch(False)
        result = action()
        switch(True)
    except BaseException:
        switch(True)
        raise
    return result


def collective_launches() -> list[Target]:
    """The methods that `torch.distributed`'s functions call. Each release adds some, so they go by signature."""
    group = find("torch.distributed:ProcessGroup", object)
    return [
        Target(group, name)
        for name in vars(group)
        if re.search(r"\) -> \S*\bWork$", getattr(group, name).__doc__ or "", re.MULTILINE)
    ]


def end_range(label: torch.profiler.record_function) -> None:
    """End an open `record_function` now. Its own exit then does nothing."""
    if label.record is not None:
        torch.ops.profiler._record_function_exit._RecordFunction(label.record)
