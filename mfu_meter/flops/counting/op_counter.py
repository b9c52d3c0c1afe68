"""A dispatch mode that lets every op run as it would, and adds up their FLOPs and their bytes."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from threading import get_ident
from typing import Any, NamedTuple

import torch

from mfu_meter.flops.counting import kernels, plain_attention
from mfu_meter.flops.counting.backward_overrides import BackwardOverride, BackwardOverrides, NewNodes
from mfu_meter.flops.counting.callers import Role, find_caller
from mfu_meter.flops.counting.count import Count, cost_of
from mfu_meter.flops.counting.dataflow import op_of, tensors_of
from mfu_meter.flops.counting.function_call import FunctionCall, Product
from mfu_meter.flops.counting.functions import Functions, named_arguments
from mfu_meter.flops.counting.owners import Owners
from mfu_meter.flops.counting.passthrough import Passthrough
from mfu_meter.flops.counting.replayed_attention import FakeInputs, RealRuns
from mfu_meter.flops.formulas import blind_spots, custom, known_functions
from mfu_meter.flops.formulas.pairs import FULL
from mfu_meter.flops.formulas.registry import FORMULAS, Call, Formula, OpFlops, UnknownSignature, known_as
from mfu_meter.flops.formulas.traffic import bytes_moved
from mfu_meter.flops.roofline import OpCost
from mfu_meter.torch_glue import private

WATCHED_COMPILED = (
    "a compiled graph could not be replayed, so the count is an estimate from the calls that it made. "
    "Create the meter before the compiled model first runs, or pass flops_per_step."
)

# Ops that are made of other ops. Torch normally breaks them up before a mode sees them, but not under
# `inference_mode`. There the counter runs their kernel itself, and watches the ops that it calls.
COMPOSITES = frozenset(
    f"aten::{name}"
    for names in (
        "linear bilinear matmul linalg_matmul einsum tensordot inner chain_matmul linalg_multi_dot cdist",
        "linalg_matrix_power matrix_power cov corrcoef",
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution_mode",
        "scaled_dot_product_attention _scaled_dot_product_attention_math _sparse_mm",
        "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    )
    for name in names.split()
)
# The size of their result depends on values, so two steps with the same batch shapes may differ in FLOPs.
_DATA_DEPENDENT_SHAPE = frozenset(
    {"aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::unique_dim"}
)
_PLAIN_MATMUL = re.compile(r"aten::(mm|bmm|addmm|baddbmm|addbmm)_?")
# One of these on DTensors means tensor parallelism, in which the ranks of a mesh share one batch.
_DISTRIBUTED_MATMULS = frozenset({"aten::mm", "aten::addmm", "aten::linear", "aten::_scaled_mm"})
# Nearly half of a model's ops are these views. Torch's lazy conjugates and negatives pass through them untouched.
_VIEW_NAMES = "alias detach expand permute select slice squeeze t transpose unsqueeze view _unsafe_view"
_PLAIN_VIEWS = frozenset(f"aten::{name}" for name in _VIEW_NAMES.split())
# Most of the rest are these. They have no FLOPs, and nothing in their kernels needs what `Passthrough` restores.
_ARITHMETIC_NAMES = "add add_ sub mul mul_ div div_ neg pow sqrt rsqrt exp sum mean cat relu gelu silu"
_PLAIN_ARITHMETIC = frozenset(f"aten::{name}" for name in _ARITHMETIC_NAMES.split())
_LOSS = re.compile(r"aten::(_log_softmax|\w*loss|binary_cross_entropy)")
# With these an optimizer makes its state, in the first step alone.
_STATE_FILLS = frozenset({"aten::zeros_like", "aten::zeros", "aten::full_like"})


class Failure(NamedTuple):
    doing: str
    error: Exception


class OpCounter(private.UnwrappedMode):
    """Holds the count of one step, or of one replay of a graph on fake tensors.

    It sees the ops of the thread whose mode stack it is on, and of the autograd threads that run that thread's
    backward passes. It takes no lock. An error of its own never reaches the op: it goes into `failures`.
    """

    supports_higher_order_operators = True

    def __init__(self, attention: str, *, replaying: bool = False, owners: Owners | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.attention = attention
        self.reads_masks = attention != FULL  # otherwise they tell only how much lower the masked figure is
        self.known_masks: dict[object, Any] = {}
        self.count = Count()
        self.overrides = BackwardOverrides()
        self.owners = owners or Owners()
        self.functions = Functions(
            self, self._failed, self.overrides.on_running_node, self._note_node, self._note_forward
        )
        self.failures: list[Failure] = []
        self.ops = self.matmuls = 0  # how many were watched, and how many of those have a formula
        self.threads_in_op: set[int] = set()  # that the mode counts as a whole
        self.observing_seconds = 0.0
        self.counts_bytes = True  # and finds each op's module; together they double the cost of a count
        self.paused = False  # ops then run without being counted
        self.was_interrupted = False  # by Ctrl-C, which a loop may catch and carry on from
        # A replay that has these sets aside the attention that needs values, for the real run to settle.
        self.fake_inputs: FakeInputs | None = None
        self.real_runs = RealRuns()
        self._plain_attention = plain_attention.PlainAttention(attention)
        self._replaying = replaying
        self._passthrough = Passthrough(self)
        self._redirected: Count | None = None
        self._in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise one watched step leaves a compiled model eager for good

    @private.never_compiled  # Dynamo would compile it when an op runs between a step's graphs
    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return self._dispatch(func, types, args, kwargs or {})
        except BaseException as error:
            self.was_interrupted |= not isinstance(error, Exception)
            raise

    def _dispatch(self, func: Any, types: Sequence[type], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            name, inner_kernel = _describe(func)
            # In a real step, ops on fake tensors only work out shapes, as for DTensor.
            is_watched = not self.paused and (self._replaying or private.FakeTensor not in types)
            if is_watched:
                self.overrides.mark_waiting()
                self.owners.mark_waiting()
                if any(map(private.dispatches_itself, types)) and name not in custom.OPS:
                    self._note_replicas(name, args)
                    return NotImplemented  # the subclass runs, and its ops on plain tensors come back here
            runs_as_one_op = not inner_kernel or name in custom.OPS or private.has_own_kernel(func, args)
        except Exception as error:
            self._failed(str(func), error)
            name, inner_kernel, is_watched = "", None, False
        if name in _PLAIN_VIEWS and not types and self._can_skip_view():
            return func(*args, **kwargs)
        if is_watched and inner_kernel and not runs_as_one_op:
            return self._passthrough.run_watched(func, name, inner_kernel, args, kwargs)
        if name in _PLAIN_ARITHMETIC and not (types or self._passthrough.awaits_op):
            result = func(*args, **kwargs)
            if not (
                self.counts_bytes or self.functions.are_running or self.overrides.any or name in custom.OPS
            ):
                self.ops += is_watched
                return result
        elif _is_counted_whole(name) or name in custom.OPS:
            try:
                self.threads_in_op.add(get_ident())
                result = self._passthrough.run(func, name, func, args, kwargs)
            finally:
                self.threads_in_op.discard(get_ident())
        else:
            result = self._passthrough.run(func, name, func, args, kwargs)
        if is_watched:
            self.ops, started = self.ops + 1, time.perf_counter()
            try:
                private.without_function_modes(partial(self._observe, func, name, args, kwargs, result))
            except Exception as error:
                self._failed(name, error)
            self.observing_seconds += time.perf_counter() - started
        return result

    def _can_skip_view(self) -> bool:
        """It has no FLOPs and no bytes. But a Function's data may flow through it, and its node needs a module."""
        needs_owner = self.counts_bytes and torch.is_grad_enabled()
        return not (
            needs_owner or self.functions.are_running or self._passthrough.awaits_op or self.overrides.any
        )

    @contextmanager
    def redirected(self, elsewhere: Count, *, in_graph: bool) -> Iterator[None]:
        """Add the ops inside to `elsewhere` and not to the step, since a formula or a replay counts them."""
        before = self._redirected, self._in_graph
        self._redirected, self._in_graph = elsewhere, in_graph and self._redirected is None
        try:
            yield
        finally:
            self._redirected, self._in_graph = before

    @property
    def is_redirected(self) -> bool:
        return self._redirected is not None

    @private.never_compiled
    def run_custom(
        self,
        formula: custom.CustomFormula,
        forward: Callable[..., Any],
        skipped: int,
        is_function: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run the forward of a class that has a formula. Its first `skipped` arguments are `ctx` or `self`."""
        self.count.needs_mode = True
        new_nodes, inside = None if is_function else NewNodes((args, kwargs)), Count()
        with (
            self.redirected(inside, in_graph=False),
            self.functions.under_formula(formula.backward is not None),
        ):
            result = forward(*args, **kwargs)
        try:
            if not self.paused:
                module, moved = self.owners.of_op(), sum(op.bytes_moved * n for op, n in inside.ops.items())
                op_flops, override = self._custom_flops(
                    formula, args[skipped:], kwargs, result, module, moved
                )
                self._add_flops(op_flops, module)
                node, call = self.functions.in_forward()
                if is_function and call is not None:
                    call.set_formula_flops(op_flops.flops)
                if override is not None and (new_nodes or node):
                    self.overrides.add(override, new_nodes.behind(result) if new_nodes else [node])
        except Exception as error:
            self._failed(formula.name, error)
        return result

    def call_of(self, args: Sequence[Any], named: dict[str, Any], result: Any) -> Call:
        return Call(args, named, result, self.attention, self.reads_masks, self.known_masks)

    def by_formula(self, name: str, formula: Formula, call: Call) -> OpFlops | None:
        """None for another library's kernel whose arguments have changed, which is then reported as uncounted."""
        try:
            return formula(call)
        except UnknownSignature:
            self.saw_raw_kernel(name)
            self.functions.skip_check()
            return None

    def count_op(
        self, op: Any, name: str, formula: Formula, args: Any, kwargs: dict[str, Any], result: Any
    ) -> tuple[Call, OpFlops | None]:
        """An op that has a formula, with its bytes."""
        call = self.call_of(args, dict(zip(private.argument_names(op), args, strict=False), **kwargs), result)
        op_flops, moved = self.by_formula(name, formula, call), bytes_moved(op, name, args, kwargs, result)
        return call, op_flops and replace(op_flops, bytes_moved=moved.bytes if moved else 0)

    def safely(self, name: str, action: Callable[[], object]) -> None:
        """For pricing that runs outside an op, where every mode would see what a formula does."""
        try:
            private.without_function_modes(partial(private.without_modes, action))
        except Exception as error:
            self._failed(name, error)

    def saw_raw_kernel(self, name: str) -> None:
        """Note something that may hold matmuls, and has no formula."""
        if not (self.paused or self.functions.in_priced_forward() or find_caller().role is Role.OPTIMIZER):
            self._destination(Role.MODEL).uncounted.add(name)

    def total(self) -> Count:
        """Everything seen, once the step's backward passes have run."""
        self.owners.mark_waiting()
        total = Count(uncounted=self.functions.hiding_matmuls)
        total.add(self.count)
        total.add(self.overrides.total())
        if self._passthrough.failure is not None:
            self.failures.append(Failure("restoring autocast inside an op", self._passthrough.failure))
        return total

    def _note_node(self, node: Any) -> None:
        """An `autograd.Function`'s forward is about to run."""
        try:
            self.owners.note_node(node)
        except Exception as error:
            self._failed("an autograd.Function", error)

    def _note_forward(self, node: Any, call: FunctionCall, arguments: list[Any]) -> None:
        if self.paused or call.function in custom.CLASSES:
            return
        if formula := known_functions.formula_of(call.function):
            self.safely(call.name, partial(self._add_known_function, formula, node, call, arguments))

    def _add_known_function(
        self, formula: known_functions.FunctionFormula, node: Any, call: FunctionCall, arguments: list[Any]
    ) -> None:
        try:
            both = formula(self.call_of((), named_arguments(call.function, arguments), None))
        except UnknownSignature:
            self.saw_raw_kernel(call.name)
            return
        # It reads its main operand at least, and writes as much.
        forward, backward = (replace(each, bytes_moved=2 * each.operand.nbytes) for each in both)
        module = self.owners.of_op()
        self._add_flops(forward, module)
        if not self.functions.formula_covers_backward:
            self.overrides.add(BackwardOverride(Count.of(backward, module)), [node])
        call.set_priced()
        self.count.needs_mode = True

    def _note_replicas(self, name: str, args: Any) -> None:
        if name in _DISTRIBUTED_MATMULS:
            meshes = (arg.device_mesh.size() for arg in args if hasattr(arg, "device_mesh"))
            self.count.batch_replicas = max(self.count.batch_replicas, *meshes, 1)

    def _observe(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Count an op that has just run."""
        node, op_flops = self.owners.running_node(), None
        if name in private.RNG_WRAPPERS:
            op, args, kwargs = private.unwrap_rng(args, kwargs)
            name = private.op_name(op)
        if self.overrides.on_running_node() is not None:
            self.functions.skip_check()
        elif (
            node is not None and node.name() == private.COMPILED_BACKWARD and find_caller().role is Role.MODEL
        ):
            self.count.doubts.add(WATCHED_COMPILED)  # the backward of a graph that has no copy to replay
        self.overrides.note_result(result)
        self.count.op_names.add(name)
        module = self.owners.of_op(result) if self.counts_bytes else None
        needs_bytes = self.counts_bytes and (name in custom.OPS or known_as(name) not in FORMULAS)
        moved = bytes_moved(op, name, args, kwargs, result) if needs_bytes else None
        size = moved.bytes if moved else 0
        if name in custom.OPS:
            op_flops, override = self._custom_flops(custom.OPS[name], args, kwargs, result, module, size)
            self.count.needs_mode |= bool(op_flops.flops)
            if override is not None:
                self._override_op_backward(override, result)
        elif formula := FORMULAS.get(known_as(name)):
            self.matmuls += 1
            self.count.needs_mode |= not (self._replaying or self.is_redirected or op in kernels.ops)
            call, op_flops = self.count_op(op, name, formula, args, kwargs, result)
            if op_flops is not None and op_flops.values_key is not None and self.fake_inputs:
                self._defer(op_flops, module, formula, call)
                return
        elif name in _DATA_DEPENDENT_SHAPE or (name == "aten::index" and _is_masked(args[1])):
            self.count.depends_on_data = True
        elif hiding := blind_spots.hiding_matmuls(name, args, kwargs):
            self.saw_raw_kernel(hiding)
            self.functions.skip_check()  # the op is reported, so the Function around it need not be
        if self.functions.are_running:
            product = _product_of(name, args, op_flops) if op_flops and op_flops.flops else None
            if self.functions.observe(op_of(op, name, args, kwargs, result), product) and op_flops:
                op_flops = replace(op_flops, flops=0, recomputed=op_flops.flops + op_flops.recomputed)
                self.count.repeats_forward = self.count.needs_mode = True
        if op_flops is None and moved:
            self._add_bytes(name, OpCost(moved.device, module, size, is_loss=bool(_LOSS.match(name))))
        if name in plain_attention.OPS and self.reads_masks and name not in custom.OPS:
            op_flops = self._plain_attention.see(name, args, result, op_flops, node)
        if op_flops is not None:
            self._add_flops(op_flops, module)

    def _override_op_backward(self, override: BackwardOverride, result: object) -> None:
        """Mark the node that will run the op's backward: the op's own, or that of a Function that calls it.

        A checkpoint's node is left unmarked, because it runs the op again and that second call gets a node.
        """
        node, _ = self.functions.in_forward()
        if node is None:
            self.overrides.add_once_recorded(override, result)
        elif "checkpoint" not in type(node).__name__.lower():
            self.overrides.add(override, [node])

    def _add_bytes(self, name: str, cost: OpCost) -> None:
        """Of an op without FLOPs. Finding its role is slow, and seldom changes where it belongs."""
        needs_role = name in _STATE_FILLS or self.overrides.on_running_node() is not None
        role = find_caller().role if needs_role else Role.MODEL
        if not (role is Role.OPTIMIZER and name in _STATE_FILLS):
            self._destination(role).ops[cost] += 1

    def _add_flops(self, op_flops: OpFlops, module: Hashable) -> None:
        """Add an op's FLOPs to the count that they belong in."""
        role, compiled = find_caller()
        if role is Role.OPTIMIZER:  # no model FLOPs, but they take the device's time
            self._destination(role).ops[cost_of(op_flops, module)._replace(model_flops=0)] += 1
        if role in (Role.OPTIMIZER, Role.SHAPES) or self.functions.in_priced_forward():
            return
        count = self._destination(role)
        if op_flops.values_key is not None and self._graph_is_running(role):
            if not private.in_backward() or op_flops.recomputed:  # and so no forward that runs again
                self.real_runs.add(op_flops)
        elif compiled and count is self.count and not self._replaying and not private.in_backward():
            count.doubts.add(WATCHED_COMPILED)
        count.add(Count.of(op_flops, module), as_recomputed=role is Role.RECOMPUTED)

    def _defer(self, op_flops: OpFlops, module: Hashable, formula: Formula, call: Call) -> None:
        assert self.fake_inputs is not None
        guess, role = self.fake_inputs.guess(op_flops, module, formula, call), find_caller().role
        self.functions.skip_check()
        self._destination(role).guesses.append(guess._replace(is_recomputed=role is Role.RECOMPUTED))

    def _custom_flops(
        self,
        formula: custom.CustomFormula,
        args: Any,
        kwargs: Any,
        result: Any,
        module: Hashable,
        moved: float,
    ) -> tuple[OpFlops, BackwardOverride | None]:
        """Forward's FLOPs by a user's formula, and an override for backward if the formula covers that too.

        Forward's ops have `moved` so many bytes, and backward is taken to move as many.
        """
        tensors = tensors_of((args, kwargs, result))
        operand = next((x for x in tensors if x.is_floating_point() and x.dim() > 1), tensors[0])

        def evaluate(user_formula: custom.UserFormula) -> float:
            with torch.no_grad():  # a formula may compute, and that is no part of the step
                return _valid_flops(private.without_modes(lambda: user_formula(tuple(args), kwargs, result)))

        forward, backward = evaluate(formula.forward), formula.backward and evaluate(formula.backward)
        op_flops = OpFlops(forward, operand, bytes_moved=moved)
        if backward is None or self.is_redirected:
            return op_flops, None
        return op_flops, BackwardOverride(Count.of(replace(op_flops, flops=backward), module))

    def _destination(self, role: Role) -> Count:
        """The step's own count, unless a formula or a replay stands for the op that is running."""
        if self._redirected is not None:
            return self._redirected
        override = self.overrides.on_running_node() if role is Role.MODEL else None
        return override.watched if override else self.count

    def _graph_is_running(self, role: Role) -> bool:
        override = self.overrides.on_running_node() if role is Role.MODEL else None
        return self._in_graph or (override is not None and override.count is None)

    def _failed(self, name: str, error: Exception) -> None:
        self.count.uncounted.add(name)
        # Without its traceback, which would keep the step's tensors alive.
        self.failures.append(Failure(f"pricing {name}", error.with_traceback(None)))


@cache
def _describe(op: Any) -> tuple[str, Callable[..., Any] | None]:
    """The op's name, and its kernel if the counter has to look inside that."""
    name = private.op_name(op)
    is_python_op = name.startswith("torch_nn::")  # torch's own, such as linear_cross_entropy
    looks_inside = is_python_op or name in COMPOSITES
    return name, private.composite_kernel(op, explicit=is_python_op) if looks_inside else None


@cache
def _is_counted_whole(name: str) -> bool:
    """Of an aten op that has no formula, such as `pinv`, the matmuls inside are counted as the kernels see them."""
    return not name.startswith("aten::") or name in FORMULAS


def _product_of(name: str, args: Any, op_flops: OpFlops) -> Product:
    """A plain matmul is known by its inner size, which chunking and a bias leave as it is."""
    matrices = [tensor for tensor in tensors_of(args) if tensor.dim() > 1]
    if _PLAIN_MATMUL.fullmatch(name):
        left, right = matrices[-2:]
        return Product(int(left.size(-1)), (left, right), op_flops.flops)
    return Product(name, matrices, op_flops.flops)


def _is_masked(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _valid_flops(flops: Any) -> float:
    if not 0 <= float(flops) < math.inf:
        raise ValueError(f"the formula returned {flops!r}, which is no number of FLOPs")
    return float(flops)
