"""Counts one step or call: eager ops as they run, and compiled regions from their graphs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from sys import _getframe
from threading import get_ident
from typing import Any

from torch import Tensor

from mfu_meter.base.breakdown import OUTSIDE, ModuleKey
from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.problems import log
from mfu_meter.flops.counting import extension_calls, gradient_sums, kernels
from mfu_meter.flops.counting.backward_overrides import BackwardOverride, NewNodes
from mfu_meter.flops.counting.callers import Role, find_caller, find_role
from mfu_meter.flops.counting.count import Count, Depth
from mfu_meter.flops.counting.dataflow import Op, tensors_of
from mfu_meter.flops.counting.function_call import Product
from mfu_meter.flops.counting.graphs import Graph
from mfu_meter.flops.counting.known_ops import KnownOps
from mfu_meter.flops.counting.op_counter import WATCHED_COMPILED, OpCounter
from mfu_meter.flops.counting.owners import StepOwners
from mfu_meter.flops.counting.replay import GraphCounts, Inputs, outputs_of
from mfu_meter.flops.counting.replayed_attention import GraphMasks, Guess
from mfu_meter.flops.counting.torch_2_9 import HideModeFromGuards
from mfu_meter.flops.formulas import blind_spots, custom, registry
from mfu_meter.flops.formulas.registry import FORMULAS, Formula, OpFlops, known_as, reads
from mfu_meter.flops.formulas.traffic import bytes_of_adding
from mfu_meter.flops.models import Models
from mfu_meter.flops.module_names import ModuleNames
from mfu_meter.flops.roofline import OpCost
from mfu_meter.torch_glue import events, mode_stack, private
from mfu_meter.torch_glue.patches import Arguments
from mfu_meter.torch_glue.private import own_ops

_COMPILED_AUTOGRAD = "under compiled autograd, every output of a graph is taken to get a gradient."
# These were measured on a Llama of tiny ops. What passing an op through the counter adds, besides observing it:
# most of that is spent inside torch, where no clock of ours can be read.
_DISPATCH_SECONDS = 40e-6
# What an op is taken to cost in all. These are no readings of a clock, so that all ranks plan their counts alike.
_SECONDS_PER_OP = {Depth.LIGHT: 20e-6, Depth.OPS: 60e-6, Depth.BYTES: 100e-6}
_OPS_PER_MATMUL = 8
_SECONDS_PER_GRAPH_ARGUMENT = 15e-6
_REPLAY_SECONDS = 0.01  # adding up takes this long only if a graph was replayed on fake tensors


@dataclass
class _GraphRun:
    """One call of a compiled graph. Its outputs are known by their positions in `outputs_of`."""

    graph: Graph
    inputs: Inputs | None  # None if they could not be read
    recomputed: bool
    caller: ModuleKey = OUTSIDE
    masks: dict[int, Tensor] = field(default_factory=dict)  # the arguments that may be, by position
    watched: Count = field(default_factory=Count)  # the ops that it really ran, in case its replay fails
    override: BackwardOverride | None = None
    hooked_outputs: set[int] = field(default_factory=set)
    used_outputs: dict[int, set[int]] = field(default_factory=dict)  # those with a gradient, by backward pass


class StepCounter(OpCounter):
    """Holds the graphs that one step ran, and the patches that are in place while it is counted.

    It serves one step: call `start` on the training thread, then `stop`, then `total`. Only `stop` may come
    from another thread.
    """

    def __init__(
        self, attention: str, models: Models, depth: Depth, is_its_thread: Callable[[], bool]
    ) -> None:
        started, counts_bytes = time.perf_counter(), depth is Depth.BYTES
        self._owners = StepOwners(models.names() if counts_bytes else ModuleNames([]))
        super().__init__(attention, owners=self._owners)
        self.depth, self.counts_bytes = depth, counts_bytes
        self.reads_masks |= counts_bytes
        self.observing_seconds = time.perf_counter() - started
        self.most_matmuls = math.inf  # after which it gives up
        self.has_waited = False  # for the device, to read a tensor's values
        self.measured_seconds = self._light_seconds = 0.0  # known after `total`
        self._total: Count | None = None
        self._is_its_thread = is_its_thread
        self._known_ops = KnownOps(attention)
        self._tally: Counter[tuple[Count, Count, Role]] = Counter()  # where it goes, one op's count, its role
        self._graph_arguments = self._slow_ops = 0
        self._runs: list[_GraphRun] = []
        self._graph_masks = GraphMasks()
        self.saw_backward = self.is_in_modes = False
        self._cleanup, self._output_hooks, self._watching = Cleanup(), Cleanup(), Cleanup()

    def start(self) -> None:
        """If this raises, `stop` still undoes the part that was done."""
        if self.depth > Depth.LIGHT:
            blind_spots.watch_triton(self._cleanup, self._launched)
            self.functions.watch(self._cleanup)
            events.updates.use(self._cleanup, self._owners.note_update)
        extension_calls.wrap_imported()
        custom.watching.use(self._cleanup, self)
        self._cleanup.add(self._output_hooks.run)
        with suppress(AttributeError):  # the meter has warned of it already
            events.backward.listen(self._cleanup, entered=self._before_backward)
        self.resume()

    def suspend(self, *, leaves_modes: bool = True) -> None:
        """Until `resume`. Even a paused counter slows the ops that it would see."""
        self.paused = True
        kernels.listeners.remove(self)
        if leaves_modes:
            self.is_in_modes = False
            self._watching.run()

    def resume(self) -> None:
        if self not in kernels.listeners.users:
            kernels.listeners.add(self)
        if self.depth > Depth.LIGHT and not self.is_in_modes and mode_stack.can_change():
            self.is_in_modes = True
            kernels.add_for_mode()
            mode_stack.install(self._watching, self)
            if private.GUARDS_SEE_MODES:
                HideModeFromGuards(self).install(self._watching)
        self.paused = False

    def is_here(self) -> bool:
        """Whether what this thread runs now is for it to count."""
        return not own_ops.are_running and self._sees_thread()

    def saw_kernel(self, op: Any, keys: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Under the mode, these are only the ops that it has not seen."""
        if self.paused or not self._sees_thread():
            return
        try:
            key, one = self._known_ops.find(op, keys, args, kwargs)
            if one is None or self.counts_bytes:
                private.without_function_modes(partial(self._add_kernel, key, op, args, kwargs, result))
            elif (role := find_role(_getframe(1).f_back)) is not Role.OPTIMIZER:
                self._tally[self._destination(role), one, role] += 1
        except Exception as error:
            self._failed(str(op), error)
        except BaseException:
            self.was_interrupted = True
            raise
        self.matmuls += 1
        if self.matmuls > self.most_matmuls:
            self.was_interrupted = True
            self.stop()
            kernels.remove_if_unused()

    def saw_function(self, function: type) -> None:
        if not (self.paused or function.__module__.startswith("torch.")) and self.is_here():
            self.count.functions.add(function)

    def _sees_thread(self) -> bool:
        return self._is_its_thread() and not (self.threads_in_op and get_ident() in self.threads_in_op)

    def _add_kernel(self, key: Hashable, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if any(isinstance(each, private.FakeTensor) for each in args):  # they only work out shapes
            return
        name, reads_before = private.op_name(op), reads.total
        if op_flops := self.count_op(op, name, FORMULAS[known_as(name)], args, kwargs, result)[1]:
            self._add_flops(op_flops, self.owners.of_op() if self.counts_bytes else None)
            if reads.total != reads_before or op_flops.ragged:
                self._slow_ops += 1
            elif not self.counts_bytes:
                self._known_ops.add(key, op_flops)

    def count_op(
        self, op: Any, name: str, formula: Formula, args: Any, kwargs: dict[str, Any], result: Any
    ) -> tuple[registry.Call, OpFlops | None]:
        reads_before = reads.total
        call, op_flops = super().count_op(op, name, formula, args, kwargs, result)
        self.has_waited |= reads.total != reads_before and bool(op_flops and not op_flops.operand.is_cpu)
        return call, op_flops

    def stop(self) -> None:
        """Undo `start`. It may be called from any thread, and more than once."""
        self.paused = True
        self._cleanup.add(self.suspend)
        self._cleanup.run()

    def run_graph(self, graph: Graph, compiled: Callable[..., Any], /, *args: Any) -> Any:
        """Run compiled code unchanged, and note what is needed to replay its graph once the step is over."""
        if self.paused or self.is_redirected:
            return compiled(*args)
        run, new_nodes = _GraphRun(graph, None, find_caller().role is Role.RECOMPUTED), None
        with suppress(Exception):  # without its inputs, the graph is counted by the ops that it runs
            run.caller = self._owners.key_of(self._owners.of_op())
            self._owners.close_gap()
            new_nodes = NewNodes(args)
            if self.reads_masks:
                run.masks = private.without_modes(partial(self._graph_masks.among, args))
            run.inputs = private.without_modes(partial(Inputs.of, args))
        self._runs.append(run)
        self._graph_arguments += len(args)
        with self.redirected(run.watched, in_graph=True):
            result = compiled(*args)
        try:
            self._graph_masks.note_results(result)
            if new_nodes is not None:
                self._override_backward(run, new_nodes, outputs_of(result, args))
            if self.functions.are_running:
                inputs = tensors_of(args)
                op = Op(
                    "a graph", inputs, tensors_of(result), overwrites=False, allocates=False, computes=True
                )
                run.recomputed |= self.functions.observe(op, Product(graph, inputs, None))
        except Exception as error:
            self._failed("a compiled graph", error)
        return result

    @private.never_compiled
    def run_extension(
        self, name: str, formula: Formula, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The formula stands for whatever ops the kernel calls. A user's own, under the same name, comes first."""
        with self.redirected(Count(), in_graph=False):
            result = kernel(*args, **kwargs)
        if not self.paused:
            self.safely(name, partial(self._add_extension, name, formula, args, kwargs, result))
        return result

    def _add_extension(
        self, name: str, formula: Formula, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        self.functions.skip_all_checks()
        module = self.owners.of_op()
        if name in custom.OPS:
            self._add_flops(self._custom_flops(custom.OPS[name], args, kwargs, result, module, 0)[0], module)
        elif op_flops := self.by_formula(name, formula, self.call_of(args, kwargs, result)):
            self._add_flops(op_flops, module)

    def add_replay(self, count: Count | None, *, has_backward: bool) -> None:
        """A CUDA graph has been replayed. `count` is that of its capture, if there is one."""
        if self.paused:
            return
        self.saw_backward |= has_backward
        self.safely("a CUDA graph", self.functions.skip_all_checks)
        if count is not None:
            self.safely("a CUDA graph", partial(self._add_replayed, count))

    def _add_replayed(self, count: Count) -> None:
        role = find_caller().role
        self._destination(role).add(count, as_recomputed=role is Role.RECOMPUTED)

    def note_final_update(self) -> None:
        """A step may end inside its update's hook, before this counter is told of the update."""
        self._owners.note_update()

    def total(self) -> Count:
        """Once it has stopped. With `counts_bytes`, each op's module is a `ModuleKey`."""
        self._total = self._total or self._add_up()
        return self._total

    def seconds_at(self, depth: Depth) -> float:
        """After `total`: what a count of that depth costs such a step. A light count can only guess at a deeper."""
        ops = self.ops or self.matmuls * _OPS_PER_MATMUL
        return self._light_seconds + (ops * _SECONDS_PER_OP[depth] if depth > Depth.LIGHT else 0)

    @property
    def cost_seconds(self) -> float:
        return self.seconds_at(self.depth)

    def _add_up(self) -> Count:
        started = time.perf_counter()
        for (destination, one, role), times in self._tally.items():
            if role is not Role.SHAPES:
                destination.add(
                    one if times == 1 else one.times(times), as_recomputed=role is Role.RECOMPUTED
                )
        total = super().total()
        total = total.relabelled(self._owners.key_of) if self.counts_bytes else total
        for run in self._runs:
            forward, backward = self._count_graph(run)
            both = Count()
            both.add(forward, as_recomputed=run.recomputed)
            both.add(backward)
            total.add(both)
            for guess in both.guesses:
                total.add(self._settled(guess, run), as_recomputed=guess.is_recomputed)
            run.masks = {}
        self.known_masks.clear()
        adding_seconds = time.perf_counter() - started
        self._light_seconds = (
            self.matmuls * _SECONDS_PER_OP[Depth.LIGHT]
            + self._slow_ops * _SECONDS_PER_OP[Depth.BYTES]
            + self._graph_arguments * _SECONDS_PER_GRAPH_ARGUMENT
        )
        self.measured_seconds = self._light_seconds + self.ops * _DISPATCH_SECONDS
        self.measured_seconds += self.observing_seconds + adding_seconds
        if self.depth is Depth.LIGHT and self._runs and adding_seconds > _REPLAY_SECONDS:
            self._light_seconds += adding_seconds
        return total

    @private.never_compiled
    def _launched(self, kernel: object) -> None:
        """Report a Triton kernel, unless an op launched it. The counter is then off, and sees the op itself."""
        try:
            if private.is_active(self) and (name := blind_spots.triton_suspect(kernel)):
                self.saw_raw_kernel(name)
        except Exception as error:
            self._failed("a Triton kernel", error)

    @private.never_compiled
    def _before_backward(self, call: Arguments) -> None:
        self.saw_backward |= not self.paused
        if private.autograd_is_compiled():
            self._drop_output_hooks()
        elif private.is_active(self) and not self.paused:
            self.safely(
                "a sum of gradients",
                partial(gradient_sums.add_in_place, self._cleanup, call.args[0], self._add_gradient_sum),
            )

    def _add_gradient_sum(self, gradient: Tensor) -> None:
        def add() -> None:
            self._add_bytes(
                "aten::add", OpCost(gradient.device, self.owners.of_op(), bytes_of_adding(gradient))
            )

        if self.counts_bytes and not self.paused:
            self.safely("a sum of gradients", add)

    def _drop_output_hooks(self) -> None:
        """Compiled autograd would trace them and recompile. So all outputs are taken as used."""
        self._output_hooks.run()
        for run in self._runs:
            if run.hooked_outputs and not run.used_outputs:
                run.used_outputs[private.backward_number()] = run.hooked_outputs
                self.count.doubts.add(_COMPILED_AUTOGRAD)

    def _override_backward(self, run: _GraphRun, new_nodes: NewNodes, results: list[Any]) -> None:
        """Leave a compiled backward to the replay, and hook the outputs to learn which get a gradient."""
        nodes = new_nodes.behind(results)
        # Some backends, such as "eager", compile no backward. Theirs is counted op by op.
        if any(node.name() == private.COMPILED_BACKWARD for node in nodes):
            run.override = BackwardOverride()
            self.overrides.add(run.override, nodes)
            for index, output in enumerate(results):
                if isinstance(output, Tensor) and output.grad_fn in nodes:
                    run.hooked_outputs.add(index)
                    self._output_hooks.add(
                        output.register_hook(partial(_note_use, run.used_outputs, index)).remove
                    )

    def _settled(self, guess: Guess, run: _GraphRun) -> Count:
        op_flops = guess.op_flops
        with suppress(Exception):  # the guess stands, and says that it is one
            op_flops = self.real_runs.settle(guess, run.masks, self.known_masks)
        return Count.of(op_flops, guess.module)

    def _count_graph(self, run: _GraphRun) -> GraphCounts:
        """By a replay, or failing that by the ops that the graph was seen to run."""
        try:
            if run.inputs is not None:
                passes = [frozenset(used) for used in run.used_outputs.values()] or [frozenset()]
                replays = [run.graph.count(run.inputs, used, self.attention) for used in passes]
                backward = Count()
                for each in replays:
                    backward.add(each.backward)
                names = self._owners.names

                def key_of(stack: Any) -> ModuleKey:
                    return self._owners.key_of(names.of_traced(stack or (), run.caller))

                return GraphCounts(replays[0].forward.relabelled(key_of), backward.relabelled(key_of))
        except Exception:
            log.debug("mfu_meter: a graph could not be replayed", exc_info=True)
        run.watched.doubts.add(WATCHED_COMPILED)
        watched = run.watched, run.override.watched if run.override else Count()
        return GraphCounts(*(count.relabelled(self._owners.key_of) for count in watched))


@private.never_compiled
def _note_use(used_outputs: dict[int, set[int]], index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        used_outputs.setdefault(private.backward_number(), set()).add(index)
