"""Wraps other libraries' functions for as long as a meter needs them, and then puts them back."""

import functools
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from mfu_meter.base.cleanup import Cleanup, locked
from mfu_meter.torch_glue.private import is_compiling, never_compiled

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_INHERITED = object()  # the owner had no attribute of its own, so undoing deletes ours
_lock = threading.RLock()  # meters in several threads share what is installed


class _Patch:
    """One replaced attribute: what was `installed`, and what lay `below` it. Touched only under `_lock`."""

    def __init__(self, owner: object, name: str, wrap: Wrap, static: bool) -> None:
        self._owner, self._name, self._wrap, self._static = owner, name, wrap, static
        self.installed: object = None

    def install(self) -> None:
        original = getattr(self._owner, self._name)
        self.below = vars(self._owner).get(self._name, _INHERITED)
        wrapper = functools.wraps(original)(self._wrap(original))
        if isinstance(self._owner, ModuleType):
            wrapper.__module__ = self._owner.__name__  # so that pickle still finds it by name
        self.installed = staticmethod(wrapper) if self._static else wrapper
        _patches[id(self.installed)] = self
        setattr(self._owner, self._name, self.installed)

    def undo(self) -> None:
        """Take this wrapper out, and install again those of ours that were put on top of it.

        If another library has wrapped it since, it stays in place, because removing it would remove theirs.
        """
        if id(self.installed) not in _patches:
            return
        above, top = [], _patches.get(id(vars(self._owner).get(self._name)))
        while top is not None and top is not self:
            above.append(top)
            top = _patches.get(id(top.below))
        if top is self and self.below is _INHERITED:
            delattr(self._owner, self._name)
        elif top is self:
            setattr(self._owner, self._name, self.below)
        del _patches[id(self.installed)]
        for each in reversed(above) if top else ():
            del _patches[id(each.installed)]
            each.install()


_patches: dict[int, _Patch] = {}  # by the id of what each has installed


def patch(until: Cleanup, owner: object, name: str, wrap: Wrap, *, static: bool = False) -> None:
    """Replace `owner.name` with `wrap(owner.name)` until `until` is run. Patches may be undone in any order.

    docs/internals/patches.md lists every patch, and a test fails for one that it does not name.
    """
    new = _Patch(owner, name, wrap, static)
    until.add(lambda: locked(_lock, new.undo))
    locked(_lock, new.install)


class Shared:
    """Something that is installed for its first user and undone after its last.

    Any thread may add or remove a user. `users` is replaced and never changed, so it is read without the lock.
    """

    def __init__(self, install: Callable[[Cleanup], object]) -> None:
        self._install = install
        self._cleanup = Cleanup()
        self.users: tuple[Any, ...] = ()

    def use(self, until: Cleanup, user: object) -> None:
        """Add `user` until `until` is run."""
        until.add(self.remove, user)
        self.add(user)

    def add(self, user: object) -> None:
        def add() -> None:
            if not self.users:
                self._cleanup.run()  # what an install that failed half way has left
                self._install(self._cleanup)
            self.users += (user,)

        locked(_lock, add)

    def remove(self, user: object) -> None:
        def remove() -> None:
            self.users = tuple(other for other in self.users if other is not user)
            if not self.users:
                self._cleanup.run()

        locked(_lock, remove)

    def if_unused(self, action: Callable[[], object]) -> None:
        """Run it while there is no user, and none can be added."""
        locked(_lock, lambda: None if self.users else action())


class Arguments(NamedTuple):
    """The arguments of a tapped function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@never_compiled
def _ignore(*told: object) -> None:
    pass


class Tap(Shared):
    """Tells listeners when a function is entered, and when it is left, with whether it raised.

    After an interrupt, a listener may be told of the leaving twice, or without the entering.
    """

    def __init__(self, owner: object, name: str) -> None:
        super().__init__(lambda until: patch(until, owner, name, self._wrap))

    def listen(
        self,
        until: Cleanup,
        entered: Callable[[Arguments], object] = _ignore,
        left: Callable[[Arguments, bool], object] = _ignore,
    ) -> None:
        self.use(until, (entered, left))

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            listeners, call = (
                self.users,
                tuple.__new__(Arguments, (args, kwargs)),
            )  # twice as fast as `Arguments(...)`
            try:
                try:
                    for entered, _ in listeners:
                        entered(call)
                    result = original(*args, **kwargs)
                except Exception:
                    for _, left in listeners:
                        left(call, True)
                    raise
                for _, left in listeners:
                    left(call, False)
            except (KeyboardInterrupt, SystemExit):  # which a signal's handler may raise at any line above
                for _, left in listeners:
                    left(call, True)
                raise
            return result

        return never_compiled(tapped, nor_callees=False)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held the old one does not exist in a forked child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
