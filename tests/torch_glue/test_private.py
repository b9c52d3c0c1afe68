"""Each private part of torch that the meter leans on is still there, and still does what it did."""

import inspect
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.torch_glue import private, private_profiler
from mfu_meter.torch_glue.patches import patch

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def nothing_compiled():
    yield
    torch.compiler.reset()


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def leaf():
    return torch.ones(2, 2, requires_grad=True)


class Spy(private.TorchDispatchMode):
    def __init__(self, look=lambda op: op):
        super().__init__()
        self.look, self.seen = look, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(self.look(func))
        return func(*args, **(kwargs or {}))


class Double(torch.autograd.Function):
    inside = None

    @staticmethod
    def forward(ctx, x):
        Double.inside = private.in_function_forward()
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def graphs_of(function, *args):
    found = []
    torch.compile(function, backend=lambda graph, inputs: (found.append(graph), graph)[1])(*args)
    return found


@pytest.mark.parametrize("module", [private, private_profiler])
def test_every_private_name_is_tested_here(module):
    source, tests = inspect.getsource(module), Path(__file__).read_text()
    names = set(re.findall(r"^(?:def )?([A-Za-z]\w+)(?:\(| =|:)", source, re.MULTILINE))
    prefix = module.__name__.rpartition(".")[2]
    assert {name for name in names if f"{prefix}.{name}" not in tests} <= {"Function", "Result", "else"}


def profile_once():
    with torch.profiler.profile():
        pass


def annotate_once():
    with torch.autograd.profiler.emit_itt():  # as `emit_nvtx`, which needs a GPU
        pass


def legacy_profile_once():
    with torch.autograd.profiler_legacy.profile():
        pass


def compile_once():
    torch.compile(torch.sin, backend="eager")(leaf())


@pytest.mark.parametrize(
    ("place", "trigger"),
    [
        (lambda: private.BACKWARD, lambda: leaf().sum().backward()),
        (lambda: private.BACKWARD, lambda: torch.autograd.grad((x := leaf()).sum(), x)),
        (lambda: private.FETCH, lambda: next(iter(DataLoader([1])))),
        (lambda: private.COMPILE_START, compile_once),
        (lambda: private.COMPILE_END, compile_once),
        (lambda: private.MODE_ENTRY, lambda: Spy().__enter__().__exit__(None, None, None)),
        (lambda: (private.FUNCTION_NODE, "__init__"), lambda: Double.apply(leaf())),
        (
            lambda: (private.FUNCTION_NODE, private.FUNCTION_BACKWARDS[0]),
            lambda: Double.apply(leaf()).sum().backward(),
        ),
        (lambda: private_profiler.PROFILER_PREPARE, profile_once),
        (lambda: private_profiler.PROFILER_STARTS[0], annotate_once),
        (lambda: private_profiler.PROFILER_STARTS[1], legacy_profile_once),
        (lambda: private_profiler.PROFILER_STOP, profile_once),
        (private.compiler_entry, compile_once),
        (private.compiled_call_edge, compile_once),
    ],
)
def test_wrapped_places_are_still_called(place, trigger):
    calls = []

    def wrap(original):
        def counting(*args, **kwargs):
            calls.append(1)
            return original(*args, **kwargs)

        return private.never_compiled(counting, nor_callees=False)

    patch(cleanup := Cleanup(), *place(), wrap)
    try:
        trigger()
    finally:
        cleanup.run()
    assert calls


def stack(op):
    frame, frames = sys._getframe(), []
    while frame := frame.f_back:
        frames.append((frame.f_code.co_filename.replace("\\", "/"), frame.f_code.co_name))
    return frames


def frames_under(action):
    with Spy(stack) as spy:
        action()
    return {frame for frames in spy.seen for frame in frames}


def update():
    (x := leaf()).grad = torch.ones(2, 2)
    torch.optim.SGD([x], lr=1).step()


@pytest.mark.parametrize(
    ("landmark", "action"),
    [
        (private.ENGINE_FRAME, lambda: leaf().sum().backward()),
        (private.MODULE_FRAME, lambda: nn.Tanh()(leaf())),
        (
            private.REENTRANT_FRAME,
            lambda: checkpoint(torch.sin, leaf(), use_reentrant=True).sum().backward(),
        ),
        (
            private.RECOMPUTE_FRAME,
            lambda: checkpoint(torch.exp, leaf(), use_reentrant=False).sum().backward(),
        ),
        (private.OPTIMIZER_FRAME, update),
        (private.DYNAMO_FRAME, compile_once),
        (
            private.LAZY_GRAPH_FRAME,
            lambda: _LazyGraphModule(nn.Module(), symbolic_trace(nn.Tanh()).graph)(leaf()),
        ),
        ((private.DYNAMO_FILE, private.DYNAMO_FRAME[1]), compile_once),
    ],
)
def test_landmarks_are_on_the_stack(landmark, action):
    assert any(file.endswith(landmark[0]) and name == landmark[1] for file, name in frames_under(action))


def test_where_dtensor_works_out_shapes():
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    file, name = private.SHARDING_FRAME
    assert Path(inspect.getfile(ShardingPropagator)).as_posix().endswith(file)
    assert "FakeTensorMode" in inspect.getsource(getattr(ShardingPropagator, name))


def test_compiled_code_runs_from_known_files():
    generated, *real = private.GRAPH_FILES
    assert any(generated in file for file, _ in frames_under(compile_once))
    root = Path(torch.__file__).parent
    assert all((root / name).exists() or (root / "_functorch" / name).exists() for name in real)


def test_the_name_of_a_function_after_a_graph_break():
    def step(x):
        torch._dynamo.graph_break()
        return x.sin()

    names = {name for _, name in frames_under(lambda: torch.compile(step, backend="eager")(leaf()))}
    (resumed,) = [name for name in names if "resume" in name]
    assert private.name_before_graph_break(resumed) == private.name_before_graph_break("step") == "step"


def test_the_functions_that_wrap_a_region():
    compiled = torch.compile(torch.sin, backend="aot_eager")(leaf())
    checkpointed = checkpoint(torch.sin, leaf(), use_reentrant=True)
    names = tuple(private.function_of(each.grad_fn).__name__ for each in (compiled, checkpointed))
    assert names == private.REGION_FUNCTIONS


def test_nodes_are_numbered_in_order():
    x, first = leaf(), private.next_node_number()
    y = Double.apply(x.sin())
    assert (private.node_number(y.grad_fn), private.next_node_number()) == (first + 1, first + 2)
    assert private.function_of(y.grad_fn) is Double and private.function_of(x.sin().grad_fn) is None


def test_a_functions_forward_differs_from_no_grad():
    Double.apply(leaf())
    assert Double.inside
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.in_function_forward()


def test_the_state_of_a_backward_pass():
    y, seen = leaf().sum(), []

    def look(gradients):
        assert private.in_backward() and private.running_node() is y.grad_fn
        seen.append(private.backward_number())

    y.grad_fn.register_prehook(look)
    y.backward(retain_graph=True)
    y.backward()
    assert len(set(seen)) == 2
    assert not private.in_backward() and private.running_node() is None


def test_it_is_known_when_autograd_is_compiled():
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        assert private.autograd_is_compiled()
    assert not private.autograd_is_compiled()


def test_what_is_read_off_ops():
    assert private.op_name(aten.mm.out) == "aten::mm"
    assert private.op_name(torch.ops.higher_order.cond) == "higher_order::cond"
    assert [private.written_arguments(op) for op in (aten.mm.out, aten.mm.default)] == [["out"], []]
    assert private.argument_names(aten.mm.default) == ["self", "mat2"]
    assert [private.out_arguments(op) for op in (aten.max.dim_max, aten.add_.Tensor)] == [
        ["max", "max_values"],
        [],
    ]
    views = (aten.t.default, aten.t_.default, aten.add_.Tensor)
    assert [private.only_makes_views(op) for op in views] == [True, True, False]
    assert (private.composite_name(aten.linear.default), private.composite_name(aten.mm.default)) == (
        "aten::linear",
        None,
    )
    assert private.composite_kernel(aten.mm.default, explicit=False) is None
    with Spy() as spy:
        private.composite_kernel(aten.matmul.default, explicit=False)(torch.eye(2), torch.eye(2))
    assert aten.mm.default in spy.seen


def test_autocast_can_be_read_and_restored_inside_a_mode():
    def look(op):
        keys = private.autocast_keys_on_entry()
        restore, inside = private.enable_keys(keys), torch.is_autocast_enabled("cpu")
        restore()
        return (
            [private.has_kernel("aten::mm", key) for key in keys],
            inside,
            torch.is_autocast_enabled("cpu"),
        )

    x = leaf()
    with Spy(look) as spy:
        x.neg()
        with torch.autocast("cpu"):
            x.neg()
    assert spy.seen == [([], False, False), ([True], True, False)]


def test_a_mode_can_be_left_hidden_or_suspended():
    x, outer = leaf(), Spy()
    with Spy() as inner:
        private.restack(lambda modes: [outer, *modes])
        assert private.modes() == [outer, inner]
        private.restack(lambda modes: modes[1:])
        assert private.is_active(inner) and not private.is_active(outer)
        private.without_modes(x.neg)
        y = x.sin()
        y.grad_fn.register_prehook(lambda gradients: private.hide_mode(inner))
        y.backward(x.exp().detach())
        private.hide_mode(inner)
        x.neg()
        private.show_mode(inner)
        x.abs()
    assert outer.seen == [] and {aten.sin.default, aten.abs.default} <= set(inner.seen)
    assert {aten.neg.default, aten.cos.default}.isdisjoint(inner.seen)


def test_the_dispatchers_keys_follow_the_modes():
    x = leaf()
    with Spy() as spy:
        assert private.is_only_mode(spy)
        private.set_mode_keys(False)
        x.abs()
        assert not private.mode_keys_are_on()
        private.call_atomically(*private.mode_key_switches(True))
        x.neg()
    assert spy.seen == [aten.neg.default]


@pytest.mark.parametrize("block", [torch.inference_mode(), torch.compile(backend="eager")])
def test_the_keys_are_restored_only_at_the_listed_places(block):
    seen = []

    def wrap(original):
        def noting(*args):
            before, result = private.mode_keys_are_on(), original(*args)
            seen.append((before, private.mode_keys_are_on()))
            return result

        return private.never_compiled(noting)

    call, cleanup = block(torch.compiler.disable(lambda: private.set_mode_keys(True))), Cleanup()
    try:
        for guard in private.key_guards():
            patch(cleanup, guard.owner, guard.exit, wrap)
        call()
        is_restored = not private.mode_keys_are_on()
    finally:
        private.set_mode_keys(False)
        cleanup.run()
    assert is_restored == ((True, False) in seen)


def test_all_that_counting_needs_is_there_and_listed():
    assert private.moved(private.NEEDED_TO_COUNT) is None
    assert private.moved(["torch:save", "torch._C:gone.away"]) == "torch._C.gone.away"
    listed = {path.replace(":", ".") for path in private.NEEDED_TO_COUNT}
    used = set(re.findall(r"torch\._C\.(?!_dynamo)[\w.]+", inspect.getsource(private)))
    for_tracing = {"torch._C._get_value_trace", "torch._C._get_tracing_state", "torch._C.parse_schema"}
    assert used - listed == for_tracing


def test_function_modes_can_be_lifted_and_views_know_their_base():
    made = []
    with torch.device("meta"):
        private.without_function_modes(lambda: made.append(torch.ones(2, 2)))
        assert torch.ones(2, 2).is_meta
    assert (x := made[0]).is_cpu
    assert private.view_base(x.T) is x and private.view_base(x) is None


def test_it_is_known_when_dynamo_traces():
    def ask(x):
        return x + 1, private.is_compiling(), private.is_dynamo_compiling()

    assert (ask(leaf())[1:], torch.compile(ask, backend="eager")(leaf())[1:]) == ((False,) * 2, (True,) * 2)


def test_whether_a_mode_makes_guards_fail():
    graphs, x = [], leaf()
    sine = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: (graphs.append(graph), graph)[1])
    sine(x)
    with Spy():
        sine(x)
    assert len(graphs) == 1 + private.GUARDS_SEE_MODES


def test_kinds_of_tensor():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert private.is_wrapper_tensor(jagged) and not private.is_wrapper_tensor(leaf())
    assert private.dispatches_itself(type(jagged))
    assert not any(map(private.dispatches_itself, (torch.Tensor, nn.Parameter, private.FakeTensor)))


def test_a_wrapper_tensor_is_taken_apart_and_put_together():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.zeros(2), torch.ones(2))
    inner, state = private.flatten_wrapper(pair)
    assert {name: part.tolist() for name, part in inner.items()} == {"a": [0, 0], "b": [1, 1]}
    again = private.unflatten_wrapper(TwoTensor, inner, state, (2,), (1,))
    assert again.a is pair.a and again.b is pair.b


def test_the_ops_that_measure_peaks():
    assert "allow_tf32" in private.argument_names(private.convolution.default)
    assert "out_dtype" in private.argument_names(private.fp8_matmul.default)
    ones = torch.ones(32, 32, dtype=torch.int8)
    assert private.int8_matmul(ones, ones).unique().tolist() == [32]


def test_a_cards_attention_runs_on_the_meta_device():
    x = torch.empty(1, 2, 8, 4, device="meta", requires_grad=True)
    for result in (
        private.flash_attention(x, x, x, 0.0, True),
        private.efficient_attention(x, x, x, None, True),
    ):
        assert torch.autograd.grad(result[0].sum(), x)[0].shape == x.shape
    assert private.call_by_schema(str(aten.add.Tensor._schema), [torch.ones(()), torch.ones(()), 3]) == 4


def test_fake_tensors(caplog):
    logger = logging.getLogger(private.FakeTensor.__module__)
    logger.addHandler(caplog.handler)
    with private.new_fake_mode(), private.quiet_fakes():
        assert isinstance(torch.ones(2**20, 2**20).nonzero(), private.FakeTensor)
        with pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
    logger.removeHandler(caplog.handler)
    assert logger.name not in [record.name for record in caplog.records]
    assert not logger.disabled


def test_trees():
    assert private.tree_leaves(private.tree_map(abs, [{"a": -1}, (-2,)])) == [1, 2]


def test_a_function_that_is_never_compiled():
    def sine(x):
        return x.sin()

    @torch.compiler.disable(recursive=False)
    def call(function, x):
        return function(x)

    assert len(graphs_of(lambda x: call(sine, x), leaf())) == 1
    torch.compiler.reset()
    private.never_compiled(sine)
    assert graphs_of(lambda x: call(sine, x), leaf()) == []


def test_a_wrapper_with_a_backends_attributes_is_not_unwrapped():
    def wrapper():
        return "wrapper"

    (inner := torch.compiler.disable(lambda: "inner")).serialize = "kept"
    vars(wrapper).update(private.backend_attributes(inner))
    assert (torch.compiler.disable(wrapper)(), wrapper.serialize) == ("wrapper", "kept")


def test_the_name_of_a_compiled_backward():
    assert torch.compile(torch.sin, backend="aot_eager")(leaf()).grad_fn.name() == private.COMPILED_BACKWARD


def test_how_a_graph_holds_checkpoints_and_regions():
    def context():
        return create_selective_checkpoint_contexts([aten.mm.default])

    region = torch.compiler.nested_compile_region(lambda x: x.cos())
    (graph,) = graphs_of(
        lambda x: checkpoint(torch.sin, region(region(x)), use_reentrant=False, context_fn=context), leaf()
    )
    calls = {node.target.__name__: node for node in graph.graph.nodes if node.op == "call_function"}
    assert private.example_value(next(iter(graph.graph.find_nodes(op="placeholder")))).shape == (2, 2)
    assert isinstance(calls[private.REGION_OP].args[1], str)
    assert private.checkpoint_context(getattr(graph, calls[private.CHECKPOINT_OP].args[0].target)) is context


def test_nodes_know_that_an_optimizer_made_them():
    class Shrink(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            x.mul_(0.5)

    optimizer = Shrink([x := leaf()], {})
    nodes = [node for graph in graphs_of(lambda: (x.sin(), optimizer.step())) for node in graph.graph.nodes]
    marked = {node.name for node in nodes if private.was_traced_in_optimizer(node)}
    assert "mul_" in marked and "sin" not in marked


def test_a_graphs_triton_kernel_can_be_looked_up():
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    assert private.op_name(wrap.triton_kernel_wrapper_mutation).startswith(private.TRITON_OP)
    kernel = object()
    assert private.triton_kernel_of({"kernel_idx": wrap.kernel_side_table.add_kernel(kernel)}) is kernel
    assert "kernel_idx" in inspect.signature(wrap.triton_kernel_wrapper_mutation.__call__).parameters


def test_compiled_modules():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(layer, backend=lambda graph, inputs: pytest.fail("it compiled"))
    assert private.uncompiled(compiled) is private.uncompiled(layer) is layer
    assert [private.uncompiled_name(name) for name, _ in compiled.named_modules(prefix="a")] == ["a", "a"]
    assert [id(each) for each in private.own_parameters(layer)] == [id(layer.weight), id(layer.bias)]
    private.uncompile(compiled)
    assert compiled(leaf()).shape == (2, 2)


def test_where_wrappers_keep_their_model(process_group):
    from lightning import Fabric
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer, (parallel, compiled, fabric) = nn.Linear(2, 2), private.WRAPPER_ATTRIBUTES
    assert getattr(Fabric(accelerator="cpu").setup_module(layer), fabric) is layer
    assert getattr(nn.parallel.DistributedDataParallel(layer), parallel) is layer
    assert hasattr(FullyShardedDataParallel, parallel)  # making one takes an accelerator
    assert getattr(torch.compile(layer, backend="eager"), compiled) is layer


def test_a_module_whose_init_has_not_run():
    bare = nn.Tanh.__new__(nn.Tanh)
    assert private.is_initialised(nn.Tanh()) and not private.is_initialised(bare)
    with pytest.raises(AttributeError):
        list(bare.children())


@pytest.mark.filterwarnings("ignore")
def test_what_is_read_off_a_traced_graph():
    values = []

    def function(x):
        values.append(private.traced_value(y := x + x).node().kind())
        return Double.apply(y)

    graph, _ = torch.jit._get_trace_graph(function, (leaf(),))
    nodes = {node.kind(): node for node in graph.nodes()}
    assert values == ["aten::add"] and private.traced_value(leaf()) is None
    assert private.call_traced(nodes["aten::add"], [torch.ones(()), torch.ones(()), 3]) == 4
    assert "aten::mul" in [node.kind() for node in private.traced_inside(nodes["prim::PythonOp"]).nodes()]


def test_the_profiler_by_its_built_ins():
    calls, label = private_profiler.profiler_calls(None), torch.profiler.record_function("label")
    assert private.moved(private_profiler.NEEDED_TO_PROFILE) is None and not private_profiler.is_profiling()
    private.call_atomically(calls.prepare, calls.enable)
    with label:
        is_seen = private_profiler.is_profiling()
        private_profiler.end_range(label)
        torch.ones(2, 2).mm(torch.ones(2, 2))
    events = {event.name(): event for event in calls.disable().events()}
    assert is_seen and not private_profiler.is_profiling()
    assert events["label"].end_ns() <= events["aten::mm"].start_ns()


def test_op_observers_can_be_cleared():
    with torch.profiler.profile() as profiler:
        torch.ones(1).sin()
        private_profiler.clear_op_observers()
        torch.ones(1).cos()
    assert {"aten::sin", "aten::cos"} & {event.name for event in profiler.events()} == {"aten::sin"}


def test_ops_can_be_hidden_from_a_profiler():
    with torch.profiler.profile() as profiler:
        private_profiler.without_op_observers(torch.ones(1).sin)
        torch.ones(1).cos()
    assert {"aten::sin", "aten::cos"} & {event.name for event in profiler.events()} == {"aten::cos"}


def test_the_launches_of_collectives(process_group):
    launches, seen = private_profiler.collective_launches(), []
    names = {launch.name for launch in launches}
    assert {"allreduce", "barrier", "send", "recv"} <= names and "rank" not in names

    def wrap(original):
        return lambda *args: seen.append(args[-1].asyncOp) or original(*args)

    patch(cleanup := Cleanup(), launches[0].owner, "allreduce", wrap)
    try:
        torch.distributed.all_reduce(torch.ones(1))
        torch.distributed.all_reduce(torch.ones(1), async_op=True).wait()
    finally:
        cleanup.run()
    assert seen == [False, True]


def test_the_flag_that_torchs_own_profiler_sets():
    with torch.profiler.profile():
        assert torch.autograd.profiler._is_profiler_enabled and private_profiler.may_have_open_profiler()
    assert not private_profiler.may_have_open_profiler()
    seen = private.call_atomically(
        *(private_profiler.profiler_flag_switch(True), private_profiler.is_profiling),
        *(private_profiler.profiler_flag_switch(False), private_profiler.is_profiling),
    )
    assert seen[1::2] == [True, False]


def test_the_default_store(process_group):
    assert private.default_store().compare_set("key", "", "first") == b"first"


def test_all_that_timing_modules_needs_is_there():
    assert private.moved(private.NEEDED_TO_TIME) is None


def test_wrappers_keep_their_module_under_a_known_name():
    from lightning.fabric.plugins import Precision
    from lightning.fabric.wrappers import _FabricModule
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrappers = (
        nn.DataParallel,
        torch.compile,
        checkpoint_wrapper,
        lambda module: _FabricModule(module, Precision()),
    )
    names = {name for wrap in wrappers for name, _ in wrap(nn.Tanh()).named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == set(private.WRAPPER_NAMES)


def test_the_frames_of_a_modules_call_a_backward_pass_and_a_compiled_call():
    def callers(*_):
        seen.append([each.frame for each in inspect.stack(0)])

    seen, module = [], nn.Tanh()
    module.register_forward_hook(callers)
    (output := module(leaf())).register_hook(callers)
    output.sum().backward()
    torch.compile(lambda: torch.compiler.disable(callers)(), backend="eager")()
    called, backward, compiled = seen
    assert [frame.f_locals["self"] for frame in called if frame.f_code is private.MODULE_CALL_CODE] == [
        module
    ]
    assert private.ENGINE_CODE in [frame.f_code for frame in backward]
    assert [sum(map(private.is_compiled_call, frames)) for frames in (called, compiled)] == [0, 1]
    assert not any(map(private.is_in_dynamo_file, called))


def test_a_compiled_call_passes_its_edge_once_each_way():
    compiled, callers = torch.compile(lambda x: x + 1, backend="eager"), []
    compiled(leaf())

    def wrap(original):
        return private.never_compiled(lambda callback: callers.append(sys._getframe(1)) or original(callback))

    patch(cleanup := Cleanup(), *private.compiled_call_edge(), wrap)
    try:
        compiled(leaf())
    finally:
        cleanup.run()
    first, second = filter(private.is_compiled_call, callers)
    assert first is second


def test_global_hooks_can_be_removed_without_their_handles():
    calls, is_hooked = [], getattr(*private.GLOBAL_HOOK_CHECK)
    hooks = (lambda *_: calls.append("before"), lambda *_: calls.append("after"))
    nn.modules.module.register_module_forward_pre_hook(hooks[0])
    nn.modules.module.register_module_forward_hook(hooks[1], always_call=True)
    nn.Tanh()(leaf())
    assert is_hooked()
    private.remove_global_hooks(hooks)
    nn.Tanh()(leaf())
    assert calls == ["before", "after"] and not is_hooked()


def test_a_graphs_nodes_name_their_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))

        def forward(self, x):
            return self.blocks[1:][0](x)

    def backend(module, inputs):
        stacks.extend(filter(None, map(private.traced_modules, module.graph.nodes)))
        return module

    stacks = []
    torch.compile(Model(), backend=backend)(leaf())
    source, kind = stacks[-1][-1]
    names = private.names_in_source(source)
    assert kind == "Linear" and names[-3] == "blocks" and all(name.isdecimal() for name in names[-2:])


@pytest.mark.parametrize("create_graph", [False, True])
def test_it_is_known_whether_a_backward_pass_creates_a_graph(create_graph):
    def wrap(original):
        return lambda *args, **kwargs: seen.append(private.creates_graph(args)) or original(*args, **kwargs)

    seen = []
    patch(cleanup := Cleanup(), *private.BACKWARD, wrap)
    try:
        torch.autograd.grad((x := leaf()).sum(), x, retain_graph=True, create_graph=create_graph)
    finally:
        cleanup.run()
    assert seen == [create_graph]


def test_functional_collectives_are_known_by_name():
    names = map(
        private.op_name, (torch.ops._c10d_functional.all_reduce.default, torch.ops.c10d.allreduce_.default)
    )
    assert list(map(private.is_functional_collective, names)) == [True, False]


def test_an_op_can_be_overridden_on_the_meta_device_alone():
    def attend(device):
        return nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 4, device=device)).shape

    undo = private.override_on_meta(
        "scaled_dot_product_attention", lambda *args: private.math_attention(*args)[0][0]
    )
    try:
        assert (attend("meta"), attend("cpu")) == ((2, 4), (1, 2, 4))
    finally:
        undo()
    assert attend("meta") == (1, 2, 4)


def test_a_callback_runs_as_its_backward_pass_ends():
    x, seen = leaf(), []
    (y := x.sum()).register_hook(
        lambda _: private.at_end_of_backward(lambda: seen.append(x.grad.sum().item()))
    )
    y.backward()
    assert seen == [4]


def test_a_chain_of_as_many_nodes_as_are_touched_can_be_freed():
    y = leaf()
    for _ in range(private.MOST_TOUCHED_NODES):
        y = y.neg()
        assert y.grad_fn
    del y


def test_a_strict_export_passes_its_entries():
    def noting(original):
        return lambda *args, **kwargs: calls.add(original.__name__) or original(*args, **kwargs)

    calls, cleanup = set(), Cleanup()
    for entry in private.export_entries():
        patch(cleanup, *entry, noting)
    try:
        torch.export.export(nn.Linear(2, 2), (torch.ones(2),), strict=True)
    finally:
        cleanup.run()
    assert calls == {name for _, name in private.export_entries()} or private.GUARDS_SEE_MODES  # as 2.9's do


def test_an_unwrapped_modes_method_is_called_as_it_was_written():
    def dispatch(self, func, types, args=(), kwargs=None):
        callers.append(sys._getframe(1).f_code.co_name)
        return func(*args)

    callers, x = [], leaf().detach()
    with type("Mode", (private.UnwrappedMode,), {"__torch_dispatch__": dispatch})():
        x.sin()
    assert callers == [sys._getframe().f_code.co_name]


@pytest.mark.filterwarnings("ignore")
def test_tracing_for_torchscript_is_seen():
    seen = [bool(private.tracing_state())]
    torch.jit.trace(
        lambda x: seen.append(bool(private.tracing_state())) or x.sin(), leaf(), check_trace=False
    )
    assert seen == [False, True]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_on_any_device_is_seen(device):
    seen = [private.is_any_autocast_on()]
    torch.set_autocast_enabled(device, True)
    seen.append(private.is_any_autocast_on())
    torch.set_autocast_enabled(device, False)
    assert seen == [False, True]


def test_flex_attentions_arguments_hold_its_block_mask(monkeypatch):
    from torch.nn.attention import flex_attention as flex

    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    documents, seen = torch.arange(64) // 32, []
    mask = flex.create_block_mask(
        lambda b, h, q, k: documents[q] == documents[k], 1, 1, 64, 64, "cpu", (16, 32)
    )

    class Watch(Spy):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "flex_attention" in (name := private.op_name(func)):
                seen.append(private.flex_mask(args, backward=name.endswith("backward")))
            return func(*args, **(kwargs or {}))

    attend = torch.compile(flex.flex_attention, backend="aot_eager")
    operands = [torch.ones(1, 1, 64, 16, requires_grad=True) for _ in "qkv"]
    attend(*operands, block_mask=mask).sum().backward()
    with Watch():
        attend(*operands, block_mask=mask).sum().backward()
    for blocks, buffers in seen:
        assert isinstance(blocks, private.FlexBlocks) and (blocks.rows, blocks.columns) == (16, 32)
        assert (blocks.full_counts.tolist(), blocks.partial_counts.tolist()) == ([[[1] * 4]], [[[0] * 4]])
        assert [each.tolist() for each in buffers] == [documents.tolist()]
    assert len(seen) == 2


def test_the_op_inside_a_wrapper_of_the_random_state():
    from torch._prims import rng_prims

    wrappers = rng_prims.run_and_save_rng_state, rng_prims.graphsafe_run_with_rng_state
    assert tuple(map(private.op_name, wrappers)) == private.RNG_WRAPPERS
    op, args, kwargs = private.unwrap_rng(
        (aten.sum.default, leaf()), {"rng_state": None, "dtype": torch.half}
    )
    assert wrappers[0](op, args[0].detach(), **kwargs)[1].item() == 4 and kwargs == {"dtype": torch.half}


def test_a_backward_passes_roots():
    first, second = leaf() * 2, leaf() * 3
    outputs = [first, first, torch.autograd.graph.get_gradient_edge(second), leaf()]
    assert private.root_nodes(outputs) == [first.grad_fn, second.grad_fn]


def test_which_devices_have_a_kernel_of_their_own():
    assert private.has_device_kernel(aten.mm.default, "cpu")
    assert not any(private.has_device_kernel(aten.linear.default, each) for each in ("cpu", "meta"))


def test_a_storage_is_known_without_gaining_an_owner():
    whole, other = torch.ones(4), torch.ones(4)
    assert private.storage_id(whole[2:]) == private.storage_id(whole) != private.storage_id(other)
    assert torch._C._storage_Use_Count(private.storage_id(other)) == 1


def test_the_outermost_call_of_a_module_is_on_the_stack():
    class Inner(nn.Module):
        def forward(self, x):
            return private.outermost_module_call(sys._getframe())

    outer = nn.Sequential(Inner())
    assert outer(5) == private.ModuleCall(outer, (5,), {})
    assert private.outermost_module_call(sys._getframe()) is None


def test_the_classes_of_graphs():
    kinds = private.graph_classes()
    assert torch.cuda.CUDAGraph in kinds
    assert all(hasattr(kind, name) for kind in kinds for name in ("capture_begin", "capture_end", "replay"))


def test_where_the_compiler_captures_its_own_cuda_graphs():
    from torch._dynamo.backends import cudagraphs
    from torch._inductor import cudagraph_trees

    for module in (cudagraphs, cudagraph_trees):
        assert private.is_inside_compiler(eval(compile("sys._getframe()", module.__file__, "eval")))
    assert "torch.cuda.graph(" in inspect.getsource(cudagraph_trees)
    assert not private.is_inside_compiler(sys._getframe())


def test_a_profiler_records_its_own_thread():
    with torch.profiler.profile(), ThreadPoolExecutor() as other:
        assert private_profiler.is_profiling_here()
        assert not other.submit(private_profiler.is_profiling_here).result()


@pytest.mark.parametrize("key", [private.BELOW_MODES, private.ABOVE_AUTOGRAD])
def test_a_kernel_sees_its_op_until_it_is_removed(key):
    def kernel(keys, *args):
        seen.append(args[0].shape)
        return redispatch(keys & below, *args) if key == private.BELOW_MODES else usual(keys, *args)

    op, seen, removed, x = torch.ops.aten.mv.default, [], [], torch.ones(2, 3)
    usual, (redispatch, below) = private.kernel_of(op, key), private.redispatcher(op)
    assert op in private.overloads_of("aten::mv") and private.overloads_of("aten::none_such") == []
    with Spy():
        private.add_kernels(cleanup := Cleanup(), {op: kernel}, key, removed)
        assert x.mv(x[0]).tolist() == [3, 3]
        cleanup.run()
        x.mv(x[0])
    assert (seen, len(removed)) == ([(2, 3)], 1)


def test_ops_by_name_and_by_their_kernels():
    assert private.aten_names("b?mm") == {"mm", "bmm"}
    nested = torch.nested.nested_tensor([torch.ones(2, 3)])
    assert [private.has_own_kernel(torch.ops.aten.linear.default, [x]) for x in (leaf(), nested)] == [
        False,
        True,
    ]


def test_what_this_thread_is_inside():
    def make_graphed_callables():
        return private.is_graphing_callables()

    with torch.autograd.forward_ad.dual_level():
        assert private.in_dual_level() and make_graphed_callables()
    assert not (private.in_dual_level() or private.is_graphing_callables() or private.own_ops.are_running)
    assert torch.cuda.make_graphed_callables.__name__ == make_graphed_callables.__name__
    assert private.without_modes(lambda: private.own_ops.are_running)


def test_hooks_go_straight_into_their_tables():
    def before(module, args):
        seen.append((module, private.is_outermost_call(sys._getframe()), private.is_proxy(args[0])))

    model, seen, number = nn.Sequential(nn.Tanh()), [], private.new_hook_id()
    for table, hook in zip(
        private.hook_tables(model), (before, lambda *call: seen.append(None), True), strict=True
    ):
        table[number] = hook
    private.global_pre_hooks[number] = before
    try:
        model(leaf())
    finally:
        del private.global_pre_hooks[number]
    assert seen == [(model, True, False), (model, True, False), (model[0], False, False), None]
    assert number < private.new_hook_id() and not private.has_torch_function([leaf()])
    assert private.is_proxy(torch.fx.Proxy(torch.fx.Graph().placeholder("x")))
