"""Wraps the functions of the CUDA extensions that have formulas, so that a counter is told of their calls."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.formulas import custom
from mfu_meter.flops.formulas.extensions import EXTENSIONS
from mfu_meter.flops.formulas.registry import Formula
from mfu_meter.torch_glue.patches import Shared, patch
from mfu_meter.torch_glue.private import is_compiling, never_compiled

_patches = Cleanup()
_wrapped: set[str] = set()  # the names of modules
# Held for a meter's whole life: wrapping for one step only would make compiled callers compile again.
extensions_watched = Shared(lambda until: until.add(_patches.run))


def wrap_imported() -> None:
    """As a count begins. Their callers look each function up in its module at every call."""
    for module_name, formulas in EXTENSIONS.items():
        module = sys.modules.get(module_name)
        if module is None or module_name in _wrapped or not extensions_watched.users:
            continue
        _patches.add(_wrapped.discard, module_name)
        _wrapped.add(module_name)
        for name, formula in formulas.items():
            if hasattr(module, name):
                patch(_patches, module, name, partial(_counted, f"{module_name}::{name}", formula))


def _counted(name: str, formula: Formula, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        run = original
        for counter in [] if is_compiling() or not custom.watching.users else custom.counters_here():
            run = partial(counter.run_extension, name, formula, run)
        return run(*args, **kwargs)

    return never_compiled(call, nor_callees=False)
