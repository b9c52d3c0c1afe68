"""Tells a listener when any module's call begins and ends, without compiled code ever meeting a hook.

The hooks are torch's global ones. Hooks on the modules themselves would go into copies and pickles, and would turn
off `nn.TransformerEncoderLayer`'s fused path, whose results differ.
"""

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import Shared, patch

Hook = Callable[..., None]


def allow_global_hooks(until: Cleanup) -> None:
    _warning_silenced.use(until, object())


def hook_all_modules(until: Cleanup, before: Hook, after: Hook) -> None:
    """Take them off for as long as a compiled call runs: Dynamo would trace them, or see a guard fail."""
    allow_global_hooks(until)
    until.add(private.remove_global_hooks, (before, after))
    register_module_forward_pre_hook(before)
    register_module_forward_hook(after, always_call=True)  # a checkpoint ends its second forward by raising


def around_tracing(until: Cleanup, listener: Callable[[bool], None]) -> None:
    """Call `listener` with True before Dynamo traces, and with False after. An export does so with no compiled call."""
    _exports.use(until, listener)
    events.compiles.use(until, listener)


def _watch_exports(until: Cleanup) -> None:
    def announcing(original: Callable[..., Any]) -> Callable[..., Any]:
        def announce(*args: Any, **kwargs: Any) -> Any:
            try:
                for listener in _exports.users:
                    listener(True)
                return original(*args, **kwargs)
            finally:
                for listener in _exports.users:
                    listener(False)

        return announce

    for entry in private.export_entries():
        patch(until, *entry, announcing)


def running_compiled_call() -> FrameType | None:
    """The frame of the outermost call of a compiled function that is under way on this thread."""
    frame: FrameType | None = _getframe(1)
    found = None
    while frame is not None:
        found = frame if private.is_compiled_call(frame) else found
        frame = frame.f_back
    return found


def _announcing(original: Callable[..., Any]) -> Callable[..., Any]:
    def announce(callback: Any) -> Any:
        caller = _getframe(1)
        while not private.is_in_dynamo_file(caller) and caller.f_back is not None:
            caller = caller.f_back  # past other wrappers
        if private.is_compiled_call(caller):
            for listener in compiled_calls.users:
                listener(id(caller))
        return original(callback)

    return private.never_compiled(announce)


# Users are called as a compiled function's call begins, and again as it ends, with the id of its frame.
compiled_calls = Shared(lambda until: patch(until, *private.compiled_call_edge(), _announcing))
# A compiled module warns of any global hook, since that fires for both it and the module that it wraps.
_warning_silenced = Shared(lambda until: patch(until, *private.GLOBAL_HOOK_CHECK, lambda _: lambda: False))
_exports = Shared(_watch_exports)
