"""Users' own formulas, for ops and raw kernels whose work the meter cannot see."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import Shared, patch
from mfu_meter.torch_glue.private import is_compiling

UserFormula = Callable[[tuple[Any, ...], dict[str, Any], Any], float]


@dataclass(frozen=True)
class CustomFormula:
    """What `register_op` was given for one op or class."""

    name: str
    forward: UserFormula
    backward: UserFormula | None


# Process-wide, and never emptied: a formula holds for every meter from then on.
OPS: dict[str, CustomFormula] = {}
CLASSES: dict[type, CustomFormula] = {}
# Its users are the counters that are watching a step now.
watching = Shared(lambda until: None)
_patches = Cleanup()


def register_op(op: object, formula: UserFormula, *, backward: UserFormula | float | None = None) -> None:
    """Count an op by `formula(args, kwargs, result)`, which returns its forward FLOPs.

    `op` is a name such as `"mylib::fused"`, the op itself, or, for a raw kernel, the `autograd.Function`
    or `nn.Module` class that launches it. Whatever runs inside is then left to the formula.

    Give `backward` if the gradient runs in a kernel of its own: a second formula, over the same
    arguments, or a multiple of the forward cost. Without it, the backward's ops are counted as they are seen.
    """
    if not callable(formula):
        raise TypeError(f"formula={formula!r} is not a function; pass formula(args, kwargs, result) -> FLOPs")
    if isinstance(backward, Real):
        multiple = float(backward)

        def backward(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> float:
            return multiple * formula(args, kwargs, result)

    if backward is not None and not callable(backward):
        raise TypeError(f"backward={backward!r} is neither a formula nor a number; 2 means twice forward")
    if isinstance(op, type) and issubclass(op, torch.autograd.Function | torch.nn.Module):
        if classes_watched.users and op not in CLASSES:
            _watch(op)
        CLASSES[op] = CustomFormula(op.__qualname__, formula, backward)
    else:
        name = _name_of(op)
        OPS[name] = CustomFormula(name, formula, backward)


@private.never_compiled
def counters_here() -> list[Any]:
    """Those that see this thread's ops. Each open meter may have one."""
    return [counter for counter in watching.users if counter.is_here()]


def formulas_version() -> int:
    """A number that changes when a formula is registered."""
    return hash(tuple(map(id, (*OPS.values(), *CLASSES.values()))))


def _name_of(op: object) -> str:
    # Ops print as `mylib.fused[.overload]`, and custom-op definitions as `<CustomOpDef(mylib::fused)>`.
    text = str(op) if isinstance(op, str) or type(op).__module__.startswith("torch.") else ""
    match = re.fullmatch(r"(?:<\w+\(|torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.\w+|\)>)?", text.strip())
    if match is None:
        raise ValueError(
            f"op={op!r} names no op; write 'namespace::name' as in uncounted_ops, or pass an "
            "autograd.Function or nn.Module class"
        )
    return f"{match[1]}::{match[2]}"


def _watch(owner: type) -> None:
    """Patch the class's `forward`, so that in a counted step it runs through the counter."""
    is_function = issubclass(owner, torch.autograd.Function)
    separate_context = is_function and owner.setup_context is not torch.autograd.Function.setup_context  # type: ignore[attr-defined]
    skipped = 0 if separate_context else 1  # a formula is not given `ctx` or `self`

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            run = original
            for counter in [] if is_compiling() or not watching.users else counters_here():
                run = partial(counter.run_custom, CLASSES[owner], run, skipped, is_function)
            return run(*args, **kwargs)

        return private.never_compiled(forward, nor_callees=False)

    patch(_patches, owner, "forward", wrap, static=is_function)


def _watch_all(until: Cleanup) -> None:
    until.add(_patches.run)
    for owner in CLASSES:
        _watch(owner)


# Held for a meter's whole life: patching for one step only would make compiled callers compile again.
classes_watched = Shared(_watch_all)
