"""Runs an op from inside a dispatch mode exactly as it would have run without one.

A mode is not neutral by itself. Torch switches off autocast and lazy conjugation while the mode runs,
which changes any kernel that calls other ops, and a few gradients take another formula under any mode.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor

from mfu_meter.torch_glue import private

# Kernels that call ops which autocast casts, so autocast must be on inside them. Each maps to the op that Python
# calls to reach it: if autocast has a rule for that op, it has cast already and would be off inside.
_CALLS_OTHER_OPS = {
    "aten::_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention": "aten::_native_multi_head_attention",
    "aten::_trilinear": "aten::bilinear",
}
# Ops whose backward takes another formula under any mode, which differs in its last bits. The mode is taken off
# while their nodes run, which loses no matmul. Each maps to the position of the argument that is affected.
_MODE_SENSITIVE_GRADIENTS = {
    "aten::prod": 0,
    "aten::cumprod": 0,
    "aten::masked_fill": 2,
    "aten::masked_fill_": 2,
}


class Passthrough:
    """Runs one counter's ops, on whichever thread they come. The dispatcher's keys are put back after each."""

    def __init__(self, mode: private.TorchDispatchMode) -> None:
        self.failure: Exception | None = None
        self._mode = mode
        self._hide_mode = private.never_compiled(lambda gradients: private.hide_mode(mode))
        # By thread: the autocast keys that are on in the op that it is running, which the ops inside inherit.
        self._autocast: dict[int, frozenset[Any] | None] = {}
        self._mode_sensitive_result: Tensor | None = None

    @property
    def awaits_op(self) -> bool:
        """It has something to do once the last op has got its node."""
        return self._mode_sensitive_result is not None

    def run(self, op: Any, name: str, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`kernel` is `op` itself, or what implements it."""
        outer = self._autocast.get(thread := get_ident())
        restore_keys: Callable[[], object] | None = None
        try:
            self._hide_from_backward()
            autocast: frozenset[Any] = frozenset()
            if autocast_op := _CALLS_OTHER_OPS.get(name) or private.composite_name(op):
                enabled = private.autocast_keys_on_entry() if outer is None else outer
                autocast = frozenset(key for key in enabled if not private.has_kernel(autocast_op, key))
            restore_keys, self._autocast[thread] = private.enable_keys(autocast), autocast
        except Exception as error:  # torch's internals have moved, and the op must run all the same
            self.failure = error.with_traceback(None)
        try:
            result = kernel(*args, **kwargs)
        finally:
            if restore_keys is not None:
                restore_keys()
            self._autocast[thread] = outer
        # Autograd gives it its node once this call has returned.
        if name in _MODE_SENSITIVE_GRADIENTS and getattr(
            args[_MODE_SENSITIVE_GRADIENTS[name]], "requires_grad", False
        ):
            self._mode_sensitive_result = result
        return result

    def run_watched(
        self, op: Any, name: str, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Like `run`, but the mode sees the ops that `kernel` calls. Torch pops a mode while it handles an op."""
        try:
            private.show_mode(self._mode)
            result = self.run(op, name, kernel, args, kwargs)
            private.hide_mode(self._mode)
        except BaseException:
            private.hide_mode(self._mode)
            raise
        return result

    def _hide_from_backward(self) -> None:
        """If the last op's gradient is sensitive to modes, have its node run without this one."""
        result, self._mode_sensitive_result = self._mode_sensitive_result, None
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(self._hide_mode)
