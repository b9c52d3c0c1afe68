"""Hides the counter from Dynamo's guards, on a torch that would otherwise recompile in a counted step.

Torch 2.9 guards on the dispatcher's keys, which a mode changes. So the keys are off while Dynamo looks at
frames, and on inside graphs and backward passes. Of the eager ops between two graphs, only the matmuls are
then seen, by their kernels.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import patch


class HideModeFromGuards:
    """Switches the keys for one counter, on the threads that it watches, unless the user has a mode on too."""

    def __init__(self, counter: private.TorchDispatchMode) -> None:
        self._counter = counter
        self._is_hidden = False
        self._was_hidden: list[bool] = []  # before each backward pass that is running
        self._popped_in_thread: int | None = None  # where the counter is off the stack for a compile

    def install(self, until: Cleanup) -> None:
        patch(until, *private.compiled_call_edge(), self._wrap)
        events.backward.listen(until, self._before_backward, self._after_backward)
        events.compiles.use(until, self._compiling)

    def _wrap(self, set_callback: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(callback: Any) -> Any:
            prior = set_callback(callback)
            self._hide(callback is not None)
            return prior

        return private.never_compiled(wrapper, nor_callees=False)

    def _compiling(self, has_begun: bool) -> None:
        """Pop the counter for the length of a compile: under DDP, guards are built with the modes still on."""
        if has_begun and private.is_only_mode(self._counter):
            private.hide_mode(self._counter)
            self._popped_in_thread = get_ident()
        elif not has_begun and self._popped_in_thread == get_ident():
            private.show_mode(self._counter)
            private.set_mode_keys(not self._is_hidden)
            self._popped_in_thread = None

    @private.never_compiled
    def _before_backward(self, call: object) -> None:
        self._was_hidden.append(self._is_hidden)
        self._hide(False)

    @private.never_compiled
    def _after_backward(self, call: object, has_raised: bool) -> None:
        self._hide(bool(self._was_hidden and self._was_hidden.pop()))

    @private.never_compiled
    def _hide(self, hidden: bool) -> None:
        if not private.is_only_mode(self._counter):
            return
        private.set_mode_keys(not hidden)
        if not private.in_backward():
            self._is_hidden = hidden
