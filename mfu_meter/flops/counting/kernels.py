"""Shows counters each matmul in the process, through a Python kernel on every op that has a formula.

The kernels sit at the dispatch key `BackendSelect`, below autograd, autocast, tensor subclasses and dispatch modes.
No other op reaches Python, and torch computes exactly as it does without them.

Adding a kernel is safe at any time. Removing one is not: a thread that is just entering that op would fail. So the
kernels stay, and only pass calls on, while another thread may be multiplying.
"""

import os
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import Any, Protocol

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.threads import frames_by_thread, frames_from
from mfu_meter.flops.counting import sensitive_ops
from mfu_meter.flops.formulas.registry import names_with_formulas
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import Shared
from mfu_meter.torch_glue.private import backward_number, own_ops


class Listener(Protocol):
    """It is told of every thread's ops, and raises nothing."""

    def saw_kernel(self, op: Any, keys: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None: ...

    def saw_function(self, function: type) -> None:
        """An `autograd.Function` is about to run."""


# Adding and removing the kernels takes about as long as passing this many calls on. So they wait that long for use.
_MOST_IDLE_CALLS = 256

ops: set[Any] = set()  # that have a kernel now
_installed = Cleanup()
_threads: set[int] = set()  # that have called a kernel, outside backward passes
_idle_calls = 0  # since the last listener was added
_has_added_for_mode: list[bool] = []
_removed: list[object] = []  # the last kernels, which a thread that waits for the GIL may still be inside


def remove_if_unused() -> None:
    """Unless another thread has multiplied, or is in a module's call or a backward pass and so may be about to."""
    global _idle_calls
    _idle_calls, busy = 0, (private.MODULE_CALL_CODE, private.ENGINE_CODE)
    if not ops or listeners.users or backward_number() != -1:
        return
    others = {thread: frame for thread, frame in frames_by_thread().items() if thread != get_ident()}
    _threads.intersection_update({*others, get_ident()})
    is_busy = any(each.f_code in busy for frame in others.values() for each in frames_from(frame))
    if not is_busy and _threads.isdisjoint(others):
        listeners.if_unused(_installed.run)


def _release() -> None:
    """The last meter has closed. If the kernels must stay, the next matmul tries again."""
    global _idle_calls
    remove_if_unused()
    _idle_calls = _MOST_IDLE_CALLS
    if not ops:
        _threads.clear()


def _note_idle_call() -> None:
    global _idle_calls
    _idle_calls += 1
    if _idle_calls > _MOST_IDLE_CALLS and backward_number() == -1:
        remove_if_unused()


def _install(until: Cleanup) -> None:
    global _idle_calls
    _idle_calls = 0
    if ops:
        return
    _installed.run()  # what an install that was interrupted has left
    kernels = {op: _kernel_for(op) for name in names_with_formulas() for op in private.overloads_of(name)}
    _installed.add(ops.clear)
    private.add_kernels(_installed, kernels, private.BELOW_MODES, _removed)
    events.function_nodes.use(_installed, _node_made)
    ops.update(kernels)


def add_for_mode() -> None:
    """For a listener that is a dispatch mode too. These kernels go when the others do."""
    if ops and not _has_added_for_mode:
        _installed.add(_has_added_for_mode.clear)
        sensitive_ops.add_kernels(_installed, _removed)
        _has_added_for_mode.append(True)


@cache
def _kernel_for(op: Any) -> Callable[..., Any]:
    redispatch, below = private.redispatcher(op)
    is_composite = private.composite_kernel(op, explicit=False) is not None

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() not in _threads and backward_number() == -1:
            _threads.add(get_ident())
        users = listeners.users
        if not users:
            result = redispatch(keys & below, *args, **kwargs)
            _note_idle_call()
            return result
        if own_ops.are_running or (is_composite and not private.has_own_kernel(op, args)):
            return redispatch(keys & below, *args, **kwargs)
        try:
            own_ops.are_running = True  # a convolution may call another, or a matmul
            result = redispatch(keys & below, *args, **kwargs)
            for listener in users:
                listener.saw_kernel(op, keys, args, kwargs, result)
            own_ops.are_running = False
        except BaseException:  # not `finally`, whose own first line a Ctrl-C could cut off
            own_ops.are_running = False
            raise
        return result

    return private.never_compiled(kernel)


@private.never_compiled
def _node_made(node: Any, caller: object) -> None:
    if function := private.function_of(node):
        for listener in listeners.users:
            listener.saw_function(function)


# The kernels are added for the first listener, and outlast the last one.
listeners = Shared(_install)
meters = Shared(lambda until: until.add(_release))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)
