"""Puts a counter on torch's stack of dispatch modes and takes it off, wherever the user's `with` blocks are.

A step begins and ends in hooks, so a counter is not nested with those blocks. Two kinds of them assume that
it is, and each is answered by a rule:

- A dispatch mode pops whatever is on top as it exits. So a counter goes in below all others.
- The dispatcher calls modes only while two thread-local dispatch keys are on, so they must be on exactly while
  there is a mode. `torch.inference_mode` and compiled calls save the keys and put them back as they exit. So
  keys that are on only for a counter are turned off while such a block enters or exits, and then on again.

A block can thus never leave the keys on without a mode, which would abort the next op. One that is unknown
here can leave them off under a counter. Training is not harmed by that, and matmuls are still counted.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.threads import frames_from
from mfu_meter.torch_glue import events, private, tensor_subclasses
from mfu_meter.torch_glue.patches import Shared, Wrap, patch


@dataclass
class _Entry:
    """A counter that is on a thread's stack, or has only just left it.

    Any thread may stop it, but only its own can take it off the stack.
    """

    thread: int
    # Not empty exactly while it is on the stack. A set, because `set.add` is a built-in, and so can run in one
    # go with the push, where no interrupt can come between them.
    pushed: set[bool] = field(default_factory=set)
    is_stopped: bool = False  # its step is over


_entries: dict[Any, _Entry] = {}
_this_thread = threading.local()


def can_change() -> bool:
    """Whether a push or pop would last. After a backward pass or an op, torch puts the stack back as it was."""
    return not private.in_backward() and all(code.co_name != "__torch_dispatch__" for code in _callers())


def install(until: Cleanup, counter: private.TorchDispatchMode) -> None:
    """Put `counter` at the bottom of this thread's stack, until `until` is run."""
    remove_stopped()
    until.add(_stop, counter)
    entry = _entries[counter] = _Entry(threading.get_ident())
    _torch_patches.add(counter)
    if not hasattr(_this_thread, "end"):
        _this_thread.end = _ThreadEnd()
    private.restack(lambda modes: [counter, *modes], then=partial(entry.pushed.add, True))


@private.never_compiled
def remove_stopped() -> None:
    """Take off this thread's counters whose steps are over, as far as that can be done here.

    The others stay, paused, until the thread's next backward pass, count or `close`, or until it ends.
    """
    for counter, entry in _own_entries():
        if entry.is_stopped and entry.pushed and private.is_active(counter) and can_change():
            private.restack(partial(_without, counter), then=entry.pushed.clear)
    _release(_callers())


def forget_other_threads() -> None:
    """In a forked child, which counts nothing for its parent."""
    for counter, entry in tuple(_entries.items()):
        entry.is_stopped = True
        if entry.thread != threading.get_ident():
            _forget(counter)
    remove_stopped()


def _stop(counter: object) -> None:
    if entry := _entries.get(counter):
        entry.is_stopped = True
        _restore_keys()
    remove_stopped()


def _without(counter: object, modes: list[Any]) -> list[Any]:
    return [mode for mode in modes if mode is not counter]


def _release(callers: Iterator[CodeType]) -> None:
    """Forget the counters that are off the stack, which undoes the patches once none is left.

    Inside a compiled call that has to wait, in case this torch saves the call's keys in some new way.
    """
    gone = [counter for counter, entry in _own_entries() if entry.is_stopped and not entry.pushed]
    if gone and not any(
        code.co_filename.replace("\\", "/").endswith(private.DYNAMO_FILE) for code in callers
    ):
        for counter in gone:
            _forget(counter)


def _forget(counter: object) -> None:
    _torch_patches.remove(counter)
    _entries.pop(counter, None)


def _own_entries() -> list[tuple[Any, _Entry]]:
    thread = threading.get_ident()
    return [(counter, entry) for counter, entry in tuple(_entries.items()) if entry.thread == thread]


def _callers(frame: FrameType | None = None) -> Iterator[CodeType]:
    return (each.f_code for each in frames_from(frame or _getframe(1)))


def has_only_counters() -> bool:
    modes = private.modes()
    return bool(modes) and len(_entries_among(modes)) == len(modes)


def _entries_among(modes: list[Any]) -> list[_Entry]:
    """By id, since a user's mode may be unhashable, as a dataclass is."""
    ids = list(map(id, modes))
    return [entry for counter, entry in tuple(_entries.items()) if id(counter) in ids]


def _restore_keys() -> None:
    """Turn the keys on again if an unknown block has left them off under a counter."""
    if not private.mode_keys_are_on() and _entries_among(private.modes()):
        private.set_mode_keys(True)


def _with_keys_hidden(action: Callable[[], object], done: list[bool]) -> None:
    """Run `action` with the keys as they would be without counters. `done` gets an item once it has run."""
    off, as_before = [], []
    if has_only_counters():
        off = private.mode_key_switches(False)
        as_before = private.mode_key_switches(private.mode_keys_are_on())
    private.call_atomically(*off, action, partial(done.append, True), *as_before)


def _hiding_keys(guard: private.KeyGuard, name: str) -> Wrap:
    """Wrap the method `name` of a block that saves the keys, so that it does not see a counter's.

    After a Ctrl-C in the wrapper, a block that is open is exited. Otherwise it would put its saved keys back at
    some later time, when it is freed.
    """
    leave = getattr(guard.owner, guard.exit)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def enter_or_exit(*args: Any, **kwargs: Any) -> None:
            done: list[bool] = []
            try:
                _with_keys_hidden(partial(original, *args, **kwargs), done)
            except (KeyboardInterrupt, SystemExit):
                is_open = not done if name == guard.exit else bool(done) or name == "__enter__"
                if is_open:
                    _with_keys_hidden(partial(leave, args[0], None, None, None) if args else leave, [])
                raise

        return private.never_compiled(enter_or_exit)

    return wrap


def _with_keys_on(enter: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the `__enter__` of the user's modes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        _restore_keys()  # torch turns them on for the first mode only, and the user's is not the first
        return enter(*args, **kwargs)

    return private.never_compiled(call)


def _matching_keys(edge: Callable[..., Any]) -> Callable[..., Any]:
    """Set the keys right as a compiled call ends. One that began before the patches has put back stale keys."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if private.mode_keys_are_on() != (has_modes := bool(private.modes())):
            private.set_mode_keys(has_modes)
        if outside := _getframe(1).f_back:
            _release(_callers(outside))
        return edge(*args, **kwargs)

    return private.never_compiled(call)


def _patch_torch(until: Cleanup) -> None:
    for guard in private.key_guards():
        for name in (*guard.entries, guard.exit):
            patch(until, guard.owner, name, _hiding_keys(guard, name))
    patch(until, *private.MODE_ENTRY, _with_keys_on)
    patch(until, *private.compiled_call_edge(), _matching_keys)
    with suppress(AttributeError):  # the meter has warned of it already
        events.backward.listen(until, _before_backward, _after_backward)
    with suppress(AttributeError):  # the same
        tensor_subclasses.allow_constructor(until, has_only_counters)


@private.never_compiled
def _before_backward(call: object) -> None:
    _restore_keys()


@private.never_compiled
def _after_backward(call: object, has_raised: bool) -> None:
    remove_stopped()


_torch_patches = Shared(_patch_torch)


class _ThreadEnd:
    """Kept in a thread-local, so that it is freed as its thread ends, and then pops the thread's counters.

    Otherwise torch frees them itself after Python has left the thread, which can deadlock.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and threading.get_ident() == self._thread:
            for counter, entry in _own_entries():
                entry.is_stopped = True
                private.restack(partial(_without, counter))
                _forget(counter)
