"""Lets a counted step call `Tensor`'s own constructor for a subclass, as making a `CausalBias` does.

That constructor cannot give the subclass's type to a tensor that a dispatch mode has returned, and raises. So it
runs without the counter. Dynamo knows it by its identity, and must find it unchanged in traces and in guards.
"""

from collections.abc import Callable
from functools import partial
from sys import _getframe
from typing import Any

from torch import Tensor

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import patch


class _Constructor:
    """Stands for `Tensor.__new__`, and hands out the original unless that would raise."""

    def __init__(self, only_counters: Callable[[], bool], original: Callable[..., Any]) -> None:
        self._only_counters, self._original = only_counters, original

    @private.never_compiled
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        # A guard looks it up from C++, under some frame whose code does not name it.
        code = _getframe(1).f_code
        is_for_a_call = owner is not Tensor or "__new__" in (*code.co_names, *code.co_consts)
        return self if is_for_a_call and self._only_counters() else self._original

    @private.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return private.without_modes(partial(self._original, *args, **kwargs))


def allow_constructor(until: Cleanup, only_counters: Callable[[], bool]) -> None:
    """`only_counters` tells whether this thread has modes, and none of the user's."""
    patched = Cleanup()

    def follow(is_compiling: bool) -> None:
        patched.run()
        if not is_compiling:
            patch(patched, Tensor, "__new__", partial(_Constructor, only_counters))

    until.add(patched.run)
    events.compiles.use(until, follow)
    follow(False)
