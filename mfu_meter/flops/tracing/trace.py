"""`trace_flops`: FLOPs ahead of a run and module by module, from fvcore's tracer."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import CheckpointFunction

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import describe, log
from mfu_meter.flops.batches import tensors_in
from mfu_meter.flops.formulas import blind_spots, custom
from mfu_meter.flops.formulas.dense import FlopCountAnalysis
from mfu_meter.flops.tracing.ceiling import Ceiling, ceiling_of
from mfu_meter.flops.tracing.convolutions import TracedConvolutions, add_meta_kernel
from mfu_meter.flops.tracing.handles import BACKWARD, FORWARD, Handles
from mfu_meter.flops.tracing.program import Program, record_program
from mfu_meter.flops.tracing.restore import restoring_state
from mfu_meter.torch_glue import private
from mfu_meter.torch_glue.patches import patch

_LONGEST_NAME = 44  # with the three columns of figures, the table then fits in 80 characters


class TraceError(RuntimeError):
    """The model could not be traced."""


class ModuleFlops(NamedTuple):
    forward: int
    training: int


@dataclass(frozen=True)
class Trace:
    """FLOPs at 2 per multiply-add. Training is forward, plus backward from all of the model's outputs."""

    forward: int
    training: int
    by_module: Mapping[str, ModuleFlops]  # each with its submodules; the model itself is ""
    uncounted_ops: tuple[str, ...]
    # `trace_flops` sets it on the instance. As a field, it would be in `asdict` and in comparisons.
    _program: ClassVar[Program | None] = None

    def ceiling(
        self,
        device: str | None = None,
        *,
        precision: object = None,
        optimizer: str | None = None,
        peak_flops: float | str | Mapping[Any, float] | None = None,
        memory_bandwidth: float | str | None = None,
    ) -> Ceiling:
        """The best that forward and backward could do on a card, with an update only if `optimizer` names one."""
        if not self.training:
            raise ValueError("the model has no FLOPs, so it has no ceiling on its MFU")
        if self._program is None:
            raise RuntimeError(
                "this trace has no record of its ops; mfu_meter.Meter gives a real step's ceiling"
            )
        return ceiling_of(
            self._program,
            self.training,
            device,
            precision=precision,
            optimizer=optimizer,
            peak_flops=peak_flops,
            memory_bandwidth=memory_bandwidth,
        )

    def table(self, depth: int = 3) -> str:
        """The modules that multiply anything, down to `depth` levels."""
        rows = [("module", "forward", "training", "share")]
        for name, flops in self.by_module.items():
            if not name or (flops.training and name.count(".") < depth):
                label = name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
                share = f"{flops.training / self.training:.1%}" if self.training else "-"
                rows.append((label or "(all)", _short(flops.forward), _short(flops.training), share))
        width = max(len(row[0]) for row in rows)
        lines = [
            f"{name:<{width}}{forward:>11}{training:>11}{share:>8}" for name, forward, training, share in rows
        ]
        if self.uncounted_ops:
            lines.append(f"not counted: {', '.join(self.uncounted_ops)}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Trace(forward={self.forward}, training={self.training}, uncounted_ops={self.uncounted_ops})"


def trace_flops(model: nn.Module, /, *args: Any, **kwargs: Any) -> Trace:
    """Run `model(*args, **kwargs)` once under fvcore's tracer, and count forward and backward.

    The model, its inputs and the random generators are left as they were. Raises `TraceError` if the
    model cannot be traced.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module, and then its inputs")
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise TraceError("the model has lazy modules, which tracing would initialise. Call it once first.")
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    inputs = tensors_in((args, kwargs))
    handles, call = Handles(), _TracedCall(model, args, kwargs)
    with restoring_state(model, inputs), ExitStack() as tracing:
        tracing.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        tracing.enter_context(torch.inference_mode(False))
        tracing.enter_context(torch.enable_grad())
        tracing.enter_context(private.quiet_fakes())
        tracing.callback((patches := Cleanup()).run)
        patch(patches, CheckpointFunction, "apply", _without_checkpointing, static=True)
        add_meta_kernel(patches)
        call.prepare()
        recorder = _ProgramRecorder((*{*inputs, *model.parameters(), *model.buffers()},))
        analysis = FlopCountAnalysis(call, recorder.inputs)
        analysis.clear_op_handles().set_op_handle(**handles.by_kind(), **{"aten::clone": recorder.handle})
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        try:
            counts = analysis.by_module_and_operator()
        except Exception as error:
            raise TraceError(
                f"{type(model).__name__} could not be traced ({describe(error)}). Check that model(*args, "
                "**kwargs) runs. If it does, count one real step with mfu_meter.Meter, which needs no trace."
            ) from error
    by_module = call.by_module(counts)
    suspects = handles.uncounted | set(filter(blind_spots.is_suspect, analysis.unsupported_ops()))
    uncounted = tuple(sorted(suspects))
    if uncounted:
        log.warning(
            "mfu_meter: the FLOPs inside %s are not in the trace. Give a formula with mfu_meter.register_op.",
            ", ".join(uncounted),
        )
    trace = Trace(*by_module[""], by_module, uncounted)
    object.__setattr__(trace, "_program", recorder.program)
    return trace


class _ProgramRecorder:
    """fvcore shows its graph only to the handles of ops. This is one for `clone`, with which `_TracedCall` ends."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        self.inputs = inputs
        self.program: Program | None = None
        self._has_tried = False

    def handle(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Counter[str]:
        if not self._has_tried:
            self._has_tried = True
            try:
                self.program = record_program(outputs[0].node().owningBlock(), self.inputs)
            except Exception:  # the FLOPs do not depend on it
                log.debug("mfu_meter: the traced ops could not be recorded", exc_info=True)
        return Counter()


class _FormulaFlops(NamedTuple):
    """One call of a module that has a formula."""

    forward: float
    backward: float | None  # None leaves it to the traced ops


class _TracedCall(nn.Module):
    """The tracer takes and gives only tensors. This calls the model with anything, and takes back anything."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self._call = partial(model, *args, **kwargs)
        self._kept: list[Tensor] = []
        self._by_formula: dict[str, list[_FormulaFlops]] = {}  # by the module's name

    def prepare(self) -> None:
        """Hook each module and turn its compilation off. Call it under `restoring_state`, which undoes both."""
        for name, module in self.model.named_modules(prefix="model"):
            if not isinstance(module, torch.jit.ScriptModule):
                private.uncompile(module)
                module.register_forward_hook(partial(self._after, name), with_kwargs=True)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with TracedConvolutions():
            result = self._call()
        return (*(output.clone() for output in tensors_in(result)), *self._kept)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {}  # the tracer fails on state that is no tensor, and is given the weights as inputs

    def by_module(self, counts: Mapping[str, Mapping[str, int]]) -> dict[str, ModuleFlops]:
        """fvcore's counts, with formulas in place of what was traced, under the user's own module names."""
        forward = {name: count.get(FORWARD, 0) for name, count in counts.items() if name}
        backward = {name: counts[name].get(BACKWARD, 0) for name in forward}
        # Inner modules first, so that an outer module's formula overrides theirs.
        for name in sorted(self._by_formula, key=len, reverse=True):
            forwards, backwards = zip(*self._by_formula[name], strict=True)
            more_forward = round(sum(forwards)) - forward[name]
            more_backward = 0 if None in backwards else round(sum(backwards)) - backward[name]
            for owner in forward:
                if f"{name}.".startswith(f"{owner}."):
                    forward[owner] += more_forward
                    backward[owner] += more_backward
        found: dict[str, ModuleFlops] = {}
        # A compiled module and the one that it wraps get one name. The outer comes first, and is kept.
        for name in forward:
            plain = private.uncompiled_name(name).partition(".")[2]
            found.setdefault(plain, ModuleFlops(forward[name], forward[name] + backward[name]))
        return found

    def _after(self, name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        outputs = tensors_in(result)
        # Returned with the model's outputs, because the tracer drops work whose result is unused.
        self._kept += [output.detach() for output in outputs]
        formula = next(
            (custom.CLASSES[kind] for kind in type(module).__mro__ if kind in custom.CLASSES), None
        )
        if formula is not None:
            trains = any(output.requires_grad for output in outputs)
            backward = formula.backward and trains * float(formula.backward(args, kwargs, result))
            forward = float(formula.forward(args, kwargs, result))
            self._by_formula.setdefault(name, []).append(_FormulaFlops(forward, backward))


def _without_checkpointing(apply: Callable[..., Any]) -> Callable[..., Any]:
    """The tracer fails on a reentrant checkpoint, which changes no model FLOPs."""
    return lambda function, preserve_rng_state, *args: function(*args)


def _short(flops: float) -> str:
    """With one decimal always, so that a column lines up. `format_si` gives four significant digits."""
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if flops < 999.95 or prefix == "E":  # any more would round to 1000.0
            break
        flops /= 1000
    return f"{flops:.1f} {prefix}" if prefix else f"{flops:.0f}"
