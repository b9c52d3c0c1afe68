"""The moments inside torch that a meter listens for: backward, updates, compiles, fetches and saves."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import _getframe
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import Shared, Tap, Wrap, patch
from mfu_meter.torch_glue.private import is_compiling

backward = Tap(*private.BACKWARD)
fetch = Tap(*private.FETCH)  # of one batch from a DataLoader
loader_start = Tap(torch.utils.data.DataLoader, "__iter__")  # which may start worker processes
save = Tap(torch, "save")
# Its users are the captures of CUDA graphs that are under way, on any thread.
open_captures = Shared(lambda until: None)
# Another thread than the training thread holds it to ask the device, which would break a capture that began meanwhile.
asking_device = threading.Lock()
_ASKING_SECONDS = 1


def keep_others_from_asking(until: Cleanup) -> None:
    """For a capture. A question that is under way takes under a millisecond."""
    if asking_device.acquire(timeout=_ASKING_SECONDS):
        until.add(asking_device.release)


@contextmanager
def may_ask_device() -> Iterator[bool]:
    may = asking_device.acquire(blocking=False)
    try:
        yield may and not open_captures.users
    finally:
        if may:
            asking_device.release()


@private.never_compiled
def announce_update(optimizer: object) -> None:
    """For one that torch's hooks do not tell of: it was compiled, or a CUDA graph has replayed it."""
    for listener in updates.users:
        listener(optimizer)


@private.never_compiled
def _after_optimizer_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_compiling():
        for listener in updates.users:
            listener(optimizer)


@private.never_compiled
def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_compiling():
        for listener in update_starts.users:
            listener(optimizer)


# Users are called with the optimizer before its step.
update_starts = Shared(
    lambda until: until.add(register_optimizer_step_pre_hook(_before_optimizer_step).remove)
)
# Users are called with the optimizer after its step, or with None after a compiled part of one.
updates = Shared(lambda until: until.add(register_optimizer_step_post_hook(_after_optimizer_step).remove))


def _watch_compiles(until: Cleanup) -> None:
    def announcing(compiling: bool) -> Wrap:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def announce(*args: Any, **kwargs: Any) -> Any:
                for listener in compiles.users:
                    listener(compiling)
                return original(*args, **kwargs)

            return private.never_compiled(announce)

        return wrap

    # Registered callbacks would be lost to `torch.compiler.reset()`, so their runner is wrapped instead.
    patch(until, *private.COMPILE_START, announcing(True))
    patch(until, *private.COMPILE_END, announcing(False))


# Users are called with True when a compile starts, and with False when it ends.
compiles = Shared(_watch_compiles)


def _announcing_nodes(original: Callable[..., None]) -> Callable[..., None]:
    def init(node: Any, *args: Any, **kwargs: Any) -> None:
        original(node, *args, **kwargs)
        for listener in function_nodes.users:
            listener(node, _getframe(1))

    return private.never_compiled(init)


# Users are called with the node of each `autograd.Function` as that is applied, and with the frame that applies it.
function_nodes = Shared(lambda until: patch(until, private.FUNCTION_NODE, "__init__", _announcing_nodes))
