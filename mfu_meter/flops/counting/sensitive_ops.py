"""Hides the counters' dispatch mode from the ops that torch computes in another way under any mode.

Each gets a kernel above autograd, at a dispatch key that is on only under a mode or for a tensor subclass. The
matmuls inside such an op are still counted, by the kernels of `kernels.py`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.counting.dataflow import tensors_of
from mfu_meter.torch_glue import mode_stack, private

# Under a mode these skip their short cuts, or lose autocast.
_DECOMPOSITIONS = r"linalg_(?!matmul|multi_dot|norm|vector_norm|vecdot)\w+"
# And these round their tangents differently.
_NORMS = r"(native|cudnn|miopen|_)\w*?(layer|batch|group)_norm(_legit|_with_update|_no_update)?"


def add_kernels(until: Cleanup, removed: list[object]) -> None:
    private.add_kernels(until, _kernels(), private.ABOVE_AUTOGRAD, removed)


@cache
def _kernels() -> dict[Any, Callable[..., Any]]:
    conditions: dict[str, Callable[..., bool]] = {
        **dict.fromkeys(private.aten_names(_DECOMPOSITIONS), lambda *args: True),
        **dict.fromkeys(private.aten_names(_NORMS), lambda *args: private.in_dual_level()),
        "matmul": _broadcasts_one_matrix,
    }
    return {
        op: _kernel_for(op, is_sensitive)
        for name, is_sensitive in conditions.items()
        for op in private.overloads_of(f"aten::{name}")
    }


def _kernel_for(op: Any, is_sensitive: Callable[..., bool]) -> Callable[..., Any]:
    usual = private.kernel_of(op, private.ABOVE_AUTOGRAD)

    def run_hidden(args: Any, kwargs: dict[str, Any]) -> Any:
        result = private.without_modes(lambda: op(*args, **kwargs), is_counted=True)
        for node in {each.grad_fn for each in tensors_of(result)} - {None}:
            node.register_prehook(_hide_from_node)  # type: ignore[union-attr]
        return result

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if mode_stack.has_only_counters() and private.without_function_modes(partial(is_sensitive, *args)):
            return private.without_function_modes(lambda: run_hidden(args, kwargs))
        return usual(keys, *args, **kwargs)

    return private.never_compiled(kernel)


def _broadcasts_one_matrix(left: Any, right: Any) -> bool:
    is_batched = left.dim() == right.dim() == 3 and not (left.is_nested or right.is_nested)
    return bool(is_batched and (left.size(0) == 1) != (right.size(0) == 1))


@private.never_compiled
def _hide_from_node(gradients: object) -> None:
    """Torch puts the modes back once the node has run."""
    if mode_stack.has_only_counters():
        private.restack(lambda modes: [])
