"""Undoing things in a way that a Ctrl-C at any line cannot leave half done."""

from _thread import RLock
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


class Cleanup:
    """A stack of things to undo. Unlike `ExitStack`, it forgets each only once that has been undone.

    Add an action before making the change that it undoes, and make it safe to call early or twice.
    """

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def add(self, action: Callable[..., object], *args: Any) -> None:
        self._actions.append(partial(action, *args))

    def run(self) -> None:
        """Newest first, and all of them even if one raises or is interrupted."""
        try:
            while self._actions:
                action = self._actions[-1]
                try:
                    action()
                except Exception:
                    self._forget(action)
                    raise
                self._forget(action)
        except BaseException:
            self.run()
            raise

    def _forget(self, action: object) -> None:
        if self._actions[-1:] == [action]:  # a signal handler may have run the stack meanwhile
            self._actions.pop()


def locked(lock: RLock, action: Callable[[], Result]) -> Result:
    """Run `action` under `lock`. A plain `with` never releases it if a Ctrl-C comes just as the block ends."""
    try:
        lock.acquire()
        result = action()
        lock.release()
    except BaseException:
        with suppress(RuntimeError):  # it was not held
            lock.release()
        raise
    return result
