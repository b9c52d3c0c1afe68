"""Tells when a script first uses a model for which no optimizer has been seen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import events
from mfu_meter.torch_glue.patches import Arguments, patch
from mfu_meter.torch_glue.private import is_compiling, never_compiled, tracing_state


def await_first_use(until: Cleanup, used: Callable[[nn.Module | None], None], *, must_train: bool) -> None:
    """Call `used` before the first call of a module with weights, and then run `until`, unless that comes first.

    If a backward pass shows that the call was missed, as one in eval mode or in compiled code is, it gets None.
    """
    unwrap = Cleanup()

    @never_compiled
    def fire(module: nn.Module | None) -> None:
        until.run()
        used(module)

    def firing(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and _is_use(module, must_train):
                fire(module)
            return original(module, *args, **kwargs)

        return never_compiled(call, nor_callees=False)

    def after_backward(call: Arguments, has_raised: bool) -> None:
        if not has_raised:
            fire(None)

    until.add(unwrap.run)
    events.compiles.use(until, lambda has_begun: unwrap.run())  # Dynamo must find torch's own `__call__`
    events.backward.listen(until, left=after_backward)
    patch(unwrap, nn.Module, "__call__", firing)


@never_compiled
def _is_use(module: nn.Module, must_train: bool) -> bool:
    try:
        if must_train and not (torch.is_grad_enabled() and module.training):
            return False
        return not tracing_state() and next(module.parameters(), None) is not None
    except Exception:  # a module that is not set up, whose own call will say so
        return False
