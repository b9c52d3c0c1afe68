"""Patches `sys.exit`, `exit` and `quit`, since an exit handler cannot see the status that they were given."""

import _sitebuiltins
import sys
from collections.abc import Callable
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.core.exit_status import Ending, ending_here
from mfu_meter.torch_glue.patches import Shared, patch


def _tell(status: object) -> None:
    ending = ending_here("the script exited") if status in (None, 0) else Ending(True)
    for listener in exits.users:
        listener(ending)


def _telling_of_sys_exit(original: Callable[..., Any]) -> Callable[..., Any]:
    def exit(status: object = None, /) -> Any:
        _tell(status)
        return original(status)

    return exit


def _telling_of_quit(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: object, code: object = None) -> Any:
        _tell(code)
        return original(self, code)

    return call


def _watch_exits(until: Cleanup) -> None:
    patch(until, sys, "exit", _telling_of_sys_exit)
    patch(until, _sitebuiltins.Quitter, "__call__", _telling_of_quit)


# Its listeners are called with an `Ending` at each `sys.exit`, `exit` and `quit`.
exits = Shared(_watch_exits)
