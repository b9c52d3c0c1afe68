"""Keeps a copy of each graph that Dynamo compiles, and reports each run of its compiled code."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from sys import _getframe
from typing import Any

from torch import Tensor, fx

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.threads import frames_from
from mfu_meter.flops.counting import fingerprint
from mfu_meter.flops.counting.callers import Role, find_caller
from mfu_meter.flops.counting.replay import MODULES, SKIPPED, GraphCounts, Inputs, replay
from mfu_meter.flops.formulas import custom
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import Shared, patch

_MOST_REPLAYS = 64  # cached for each graph. It only bounds memory: a dynamic graph has one for each shape.

# Each user is called with the graph and its arguments before it runs, and returns what to call afterwards.
runs = Shared(lambda until: None)


class Graph:
    """A copy of one graph that Dynamo captured, and the counts from its replays.

    It lives as long as Dynamo keeps the compiled code, so later meters use it too. Any thread that runs that
    code may touch it. The copy never changes.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._graph = fx.Graph()  # a copy, because backends rewrite the original
        self._graph.output(self._graph.graph_copy(module.graph, {}))
        for node in self._graph.nodes:
            is_update = private.was_traced_in_optimizer(node)
            node.meta = {SKIPPED: True} if is_update else {MODULES: private.traced_modules(node)}
        self._holds_update = any(SKIPPED in node.meta for node in self._graph.nodes)
        self._replays: dict[str, GraphCounts] = {}
        self.tag = fingerprint.new_tag(_outline(module))
        self.is_update: bool | None = None  # whether `optimizer.step` calls it; None until its first run

    def count(self, inputs: Inputs, used_outputs: frozenset[int], attention: str) -> GraphCounts:
        """The work of one run, with backward from the outputs at the positions `used_outputs`."""
        key = repr((inputs, sorted(used_outputs), attention, custom.OPS))
        if key not in self._replays:
            if len(self._replays) == _MOST_REPLAYS:
                self._replays.clear()
            self._replays[key] = replay(self._module, self._graph, inputs, used_outputs, attention)
        return self._replays[key]

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The wrapper stays in Dynamo's cache after the last meter closes, and then only passes calls on."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if not captured.users:
                return compiled(*args, **kwargs)
            if self.is_update is None:
                self.is_update = False
                with suppress(Exception):  # torch's internals have moved, and the meter has warned of that
                    self.is_update = find_caller().role is Role.OPTIMIZER
            if self.is_update:  # an optimizer's hooks are traced away when its step is compiled
                result = compiled(*args, **kwargs)
                _announce_update()
                return result
            if self._holds_update:
                afterwards: list[Callable[[], None] | None] = [_announce_update]
            else:
                afterwards = [listener(self, args) for listener in runs.users]
                fingerprint.thread_offset().value += self.tag
            try:
                counted = compiled
                for counter in custom.counters_here() if custom.watching.users and not kwargs else ():
                    counted = partial(counter.run_graph, self, counted)
                return counted(*args, **kwargs)
            finally:
                for call in filter(None, afterwards):
                    call()

        with suppress(TypeError):  # torch finds `serialize` and the like on what a backend returns
            run.__dict__.update(private.backend_attributes(compiled))
        return run


def _outline(module: fx.GraphModule) -> str:
    """All that a graph's FLOPs can depend on, as text.

    Floats are left out, so that a recompile for another learning or dropout rate keeps the step's fingerprint.
    """

    def outline(value: Any) -> Any:
        if isinstance(value, fx.Node):
            example = private.example_value(value)
            return value.name, outline(example) if isinstance(example, Tensor) else None
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad
        return None if isinstance(value, float) else value

    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return repr(
        [
            (node.target, fx.node.map_aggregate((node, node.args, node.kwargs), outline))
            for graph in graphs
            for node in graph.nodes
        ]
    )


def is_running_a_copy() -> bool:
    """Whether this thread is inside compiled code that is counted from a copy of its graph."""
    node = private.running_node()
    if node is not None and node.name() == private.COMPILED_BACKWARD:
        return True
    callers = (frame.f_code for frame in frames_from(_getframe()))
    return any((code.co_filename, code.co_name) == (__file__, "run") for code in callers)


def _announce_update() -> None:
    events.announce_update(None)


def _capturing(call_user_compiler: Callable[..., Any]) -> Callable[..., Any]:
    def capture(output_graph: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        graph = None
        with suppress(Exception):  # without a copy, the counter counts the ops that it sees, and warns
            graph = None if output_graph.export else Graph(module)
        compiled = call_user_compiler(output_graph, module, *args, **kwargs)
        return graph.wrap(compiled) if graph else compiled

    return capture


def _capture_graphs(until: Cleanup) -> None:
    patch(until, *private.compiler_entry(), _capturing)
    # Without this, the nodes that tracing makes change the fingerprint, and each compile costs one more count.
    with suppress(AttributeError):
        events.compiles.use(until, fingerprint.note_compile)


# Its users are the open meters. While there is one, each new graph is copied.
captured = Shared(_capture_graphs)
