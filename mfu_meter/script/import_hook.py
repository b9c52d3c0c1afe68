"""Calls back once a module has been imported, so that nothing is imported before the script wants it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder on `sys.meta_path` that finds nothing itself. It wraps the loader that the other finders give."""

    def __init__(self, callbacks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._callbacks = callbacks
        self._finding: set[str] = set()
        for name in callbacks.keys() & sys.modules.keys():
            callbacks.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # a loader of this module alone
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                if callback := self._callbacks.pop(name, None):
                    callback(module)

            loader.exec_module = execute_and_tell
        return spec
