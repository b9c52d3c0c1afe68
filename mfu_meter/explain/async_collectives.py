"""Keeps collectives that may outlive a capture out of it.

Gloo notes a collective's end in the recording that saw it begin. If that has been freed, the process crashes.
DDP's collectives end with backward, and blocking ones before they return, so those are still recorded.
"""

from collections.abc import Callable
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private, private_profiler
from mfu_meter.torch_glue.patches import patch


def hide_async_collectives(until: Cleanup) -> None:
    for target in private_profiler.collective_launches():
        patch(until, *target, _unobserved_unless_blocking)


def _unobserved_unless_blocking(original: Callable[..., Any]) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        # A send or a receive has no options, and may be waited for at any time.
        if any(getattr(each, "asyncOp", True) is False for each in (*args, *kwargs.values())):
            return original(*args, **kwargs)
        return private_profiler.without_op_observers(lambda: original(*args, **kwargs))

    return private.never_compiled(launch)
