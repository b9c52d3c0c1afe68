"""Tells which ops and Triton kernels that have no formula may hold matmuls, so that the meter can name them."""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.formulas.registry import known_as
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import patch

# Torch's own, and libraries that name their ops as it does.
_TORCH_NAMESPACE = re.compile(
    r"_?(aten|symm_mem|mkldnn|mkl|c10d\w*|profiler|prims?|fsdp|dtensor|inductor\w*|streams|rngprims|debug\w*"
    r"|quantized_decomposed|torchvision|torchaudio|torch_scatter)"
)
# Libraries whose ops say in their names whether they multiply, in words of their own.
_PLAINLY_NAMED = re.compile(r"bitsandbytes|te_(softmax|attention|kv_cache|moe)")
_HARMLESS_OPS = frozenset({"flash_attn::fwd_combine", "flash_attn::get_scheduler_metadata"})
_HARMLESS_HIGHER_ORDER = re.compile(r".*(rng_state|print|autograd_function_apply|wrap\w*|hints_wrapper)")
_MATMUL_IN_ATEN = re.compile(
    r"(^|_)((add|hsp|s|sspadd)?mm|linear|conv)(_|$)|matmul|attention|conv(\dd|olution)|^quantized_(lstm|gru|rnn)"
)
# Ops that are named after a matmul or a convolution, and only prepare for it.
_ONLY_REARRANGES = re.compile(r"reorder|_search$|(flatten|quantize)_weight|_prepack$")
_MATMUL_IN_NAME = re.compile(
    r"attn|attention|linear|dense|matmul|gemm|conv(?!ert)|mlp|expert|moe", re.IGNORECASE
)


@cache
def is_suspect(name: str) -> bool:
    """Torch's own ops are suspect only if named like a matmul. Other libraries' are unless known to be harmless."""
    namespace, _, op = name.partition("::")
    if _TORCH_NAMESPACE.fullmatch(namespace):
        return bool(_MATMUL_IN_ATEN.search(op)) and not _ONLY_REARRANGES.search(op)
    if namespace == "higher_order":
        return op.startswith("triton") or not _HARMLESS_HIGHER_ORDER.fullmatch(op)
    if _PLAINLY_NAMED.fullmatch(namespace):
        return bool(re.search(r"gem[mv]|matmul|linear|attn|(^|_)mm$", op))
    return known_as(name) not in _HARMLESS_OPS


def hiding_matmuls(name: str, args: object, kwargs: dict[str, Any]) -> str | None:
    """What to call an op that has no formula, if there may be matmuls inside it."""
    if not is_suspect(name):
        return None
    if name.startswith(private.TRITON_OP):
        return triton_suspect(private.triton_kernel_of(kwargs))
    leaves = private.tree_leaves((args, kwargs))
    return name if any(isinstance(leaf, torch.Tensor) and leaf.dim() > 1 for leaf in leaves) else None


def sounds_like_matmul(name: str) -> bool:
    return bool(_MATMUL_IN_NAME.search(name))


def watch_triton(until: Cleanup, launched: Callable[[object], None]) -> None:
    """Report each launch of a hand-written Triton kernel, since those bypass the dispatcher."""
    kernel_class = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:  # the keywords are the kernel's own
            launched(kernel)
            return original(kernel, *args, **kwargs)

        return private.never_compiled(run, nor_callees=False)

    if hasattr(kernel_class, "run"):
        patch(until, kernel_class, "run", wrap)


def triton_suspect(kernel: Any) -> str | None:
    """What to call a kernel, if it or a helper of its calls `tl.dot`."""
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):  # an autotuner or a heuristic around it
        kernel = kernel.fn
    return f"{getattr(kernel, '__name__', 'kernel')} (Triton)" if _multiplies(kernel, set()) else None


def _multiplies(kernel: Any, seen: set[str]) -> bool:
    """Goes by the calls in the kernel's source. `seen` holds the names that have been followed already."""
    called = set(re.findall(r"(\w+)\(", str(getattr(kernel, "src", "")))) - seen
    seen |= called
    scope = getattr(getattr(kernel, "fn", None), "__globals__", {})
    helpers = (scope[name] for name in called if type(scope.get(name)) is type(kernel))
    return not called.isdisjoint(("dot", "dot_scaled")) or any(_multiplies(inner, seen) for inner in helpers)
