"""Every private part of torch that the meter leans on. tests/torch_glue/test_private.py fails if one moves.

Importing this never fails for a name that has moved. Using the name does, inside the feature that needs it.
"""

import logging
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.base.threads import frames_from
from mfu_meter.torch_glue.lookup import find, find_or_empty

__all__ = ["FakeTensor", "TorchDispatchMode"]

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


class Target(NamedTuple):
    """An attribute to wrap, in the order in which `patches.patch` takes it."""

    owner: Any
    name: str


class FrameName(NamedTuple):
    """A function of torch's, as it shows on the Python stack."""

    file: str  # the end of its path
    function: str


if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    FakeTensor = find_or_empty("torch._subclasses.fake_tensor:FakeTensor")
    TorchDispatchMode = find_or_empty("torch.utils._python_dispatch:TorchDispatchMode")

_python_dispatch = find_or_empty("torch.utils._python_dispatch")
_Key = find_or_empty("torch._C:DispatchKey")
_compile_callbacks = find_or_empty("torch._dynamo.callback:callback_handler")

tree_leaves: Callable[..., list[Any]] = find_or_empty("torch.utils._pytree:tree_leaves")
tree_map: Callable[..., Any] = find_or_empty("torch.utils._pytree:tree_map")
# Public since torch 2.3. On an older one the meter must still import, so that it can warn and switch off.
is_compiling: Callable[[], bool] = find("torch.compiler:is_compiling", bool)
# None unless TorchScript is tracing, where reading a shape is recorded, and warned of.
tracing_state: Callable[[], object] = find("torch._C:_get_tracing_state", lambda: None)
# For any type of device. It is far quicker than asking about one, whose name torch has to parse.
is_any_autocast_on: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled", lambda: True)
has_torch_function: Callable[[Any], bool] = torch.overrides.has_torch_function
is_dynamo_compiling: Callable[[], bool] = find("torch.compiler:is_dynamo_compiling", bool)
# Autograd numbers the nodes that each thread makes, in order. So a number alone identifies no node.
next_node_number: Callable[[], int] = find("torch._C:_autograd._get_sequence_nr", int)
# Differs from one backward pass to the next, and is -1 outside them.
backward_number: Callable[[], int] = find("torch._C:_current_graph_task_id", lambda: -1)
# Torch frees a chain of nodes that Python has touched by recursion. An 8 MB stack overflowed between 40,000 and
# 60,000 of them, which is a segmentation fault. So the meter touches no more than this many in a step.
MOST_TOUCHED_NODES = 25_000
# The name of the one autograd node that runs a compiled graph's whole backward.
COMPILED_BACKWARD = "CompiledFunctionBackward"
# The `autograd.Function`s in which torch wraps a whole region: a compiled graph, and a reentrant checkpoint.
REGION_FUNCTIONS = ("CompiledFunction", "CheckpointFunction")
# The attributes under which DDP, FSDP, `torch.compile` and Fabric keep the model that they wrap.
WRAPPER_ATTRIBUTES = ("module", "_orig_mod", "_forward_module")
# Those, and the like of FSDP 1 and checkpoint wrappers. None of them is part of a module's name.
WRAPPER_NAMES = (*WRAPPER_ATTRIBUTES, "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# For measuring peaks: a convolution that takes `allow_tf32` in each call, and the int8 and fp8 matmuls.
convolution: Callable[..., Any] = find_or_empty("torch:ops.aten._convolution")
int8_matmul: Callable[..., Any] = find_or_empty("torch:ops.aten._int_mm")
fp8_matmul: Callable[..., Any] = find_or_empty("torch:ops.aten._scaled_mm")
# For a ceiling ahead of a run: the attention kernels of a card, which can be called on meta tensors.
flash_attention: Callable[..., Any] = find_or_empty("torch:ops.aten._scaled_dot_product_flash_attention")
math_attention: Callable[..., Any] = find_or_empty("torch:ops.aten._scaled_dot_product_attention_math")
efficient_attention: Callable[..., Any] = find_or_empty(
    "torch:ops.aten._scaled_dot_product_efficient_attention"
)

# What the meter wraps. Both `backward()` and `autograd.grad()` go through the first.
BACKWARD = Target(torch.autograd, "_engine_run_backward")
FETCH = Target(find_or_empty("torch.utils.data.dataloader:_BaseDataLoaderIter"), "__next__")
COMPILE_START = Target(_compile_callbacks, "run_start_callbacks")
COMPILE_END = Target(_compile_callbacks, "run_end_callbacks")
GLOBAL_HOOK_CHECK = Target(torch.nn.modules.module, "_has_any_global_hook")
MODE_ENTRY = Target(TorchDispatchMode, "__enter__")
# An `autograd.Function`'s node is made just before its forward runs, and one of these runs its backward.
FUNCTION_NODE = find_or_empty("torch.autograd.function:BackwardCFunction")
FUNCTION_BACKWARDS = ["apply", *(["apply_boxed"] if hasattr(FUNCTION_NODE, "apply_boxed") else [])]

# A step is counted only if all of these are there, since a failure inside an op could not be contained.
NEEDED_TO_COUNT = (
    *(
        f"torch._C:{name}"
        for names in (
            "DispatchKey.Python DispatchKey.PythonTLSSnapshot _dispatch_tls_set_dispatch_key_excluded",
            "DispatchKey.CompositeExplicitAutograd DispatchKey.CompositeImplicitAutograd",
            "DisableTorchFunction _InferenceMode _RestorePythonTLSSnapshot _disabled_torch_dispatch_impl",
            "_dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device",
            "_dispatch_tls_is_dispatch_key_included _dispatch_tls_set_dispatch_key_included",
            "_dispatch_tls_local_exclude_set _dispatch_tls_is_dispatch_key_excluded",
            "_len_torch_dispatch_stack _get_dispatch_stack_at",
            "_push_on_torch_dispatch_stack _pop_torch_dispatch_stack",
            "_current_autograd_node _current_graph_task_id _is_fwd_grad_enabled",
            "_autograd._get_sequence_nr _storage_id DispatchKey.BackendSelect _dispatch_library",
            "_dispatch_keyset_full_after _dispatch_get_computed_kernel_for_dispatch_key",
            "_dispatch_get_all_op_names DispatchKey.PythonTLSSnapshot",
        )
        for name in names.split()
    ),
    "torch._dynamo.eval_frame:_maybe_set_eval_frame",
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch.autograd.function:BackwardCFunction.apply",
    "torch.utils._python_dispatch:TorchDispatchMode.ignore_compile_internals",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "torch.utils._pytree:tree_leaves",
)

# Modules are timed only if all of these are there.
NEEDED_TO_TIME = (
    "torch._C:_autograd._get_sequence_nr",
    "torch._C:_current_graph_task_id",
    "torch._dynamo.eval_frame:_maybe_set_eval_frame",
    "torch.autograd:_engine_run_backward",
    "torch.nn:Module._wrapped_call_impl",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_hooks_always_called",
    "torch.nn.modules.module:_global_forward_pre_hooks",
    "torch.nn.modules.module:_has_any_global_hook",
)

# The Python frames that tell why an op is running.
ENGINE_FRAME = FrameName("torch/autograd/graph.py", "_engine_run_backward")
MODULE_FRAME = FrameName("torch/nn/modules/module.py", "_call_impl")
REENTRANT_FRAME = FrameName("torch/utils/checkpoint.py", "backward")
RECOMPUTE_FRAME = FrameName("torch/utils/checkpoint.py", "recompute_fn")
OPTIMIZER_FRAME = FrameName("torch/optim/optimizer.py", "wrapper")
DYNAMO_FRAME = FrameName("torch/_dynamo/eval_frame.py", "compile_wrapper")
LAZY_GRAPH_FRAME = FrameName("torch/fx/_lazy_graph_module.py", "_lazy_forward")
SHARDING_FRAME = FrameName("tensor/_sharding_prop.py", "_propagate_tensor_meta_non_cached")
DYNAMO_FILE = DYNAMO_FRAME.file
# Every `module(...)` runs the first, whose `self` is the module. A backward pass runs inside the second.
MODULE_CALL_CODE = find("torch.nn:Module._wrapped_call_impl.__code__")
ENGINE_CODE = find("torch.autograd.graph:_engine_run_backward.__code__")
# Compiled code runs from these: fx's generated source, AOTAutograd's wrappers, and Inductor's.
GRAPH_FILES = ("<eval_with_key>", "_aot_autograd/runtime_wrappers.py", "_inductor/output_code.py")

# Higher-order ops, by which a captured graph holds a checkpoint, a repeated region and a Triton launch.
CHECKPOINT_OP = "tag_activation_checkpoint"
REGION_OP = "invoke_subgraph"
TRITON_OP = "higher_order::triton_kernel_wrapper"

# True on torch 2.9, where Dynamo recompiles under any dispatch mode, even one that asks to be ignored.
GUARDS_SEE_MODES = not hasattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals")


def moved(paths: Sequence[str]) -> str | None:
    """The first of these names that this torch does not have."""
    return next((path.replace(":", ".") for path in paths if find(path) is None), None)


def name_before_graph_break(function: str) -> str:
    """After a graph break, Dynamo runs the rest of `step` as `torch_dynamo_resume_in_step_at_<line>`."""
    return function.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]


def compiler_entry() -> Target:
    """The method through which Dynamo hands each graph to its backend."""
    from torch._dynamo.output_graph import OutputGraph

    return Target(OutputGraph, "call_user_compiler")


def backend_attributes(compiled: object) -> dict[str, Any]:
    """A backend's result's attributes, for a wrapper to copy. Dynamo's own would make it unwrap the wrapper."""
    attributes = {} if isinstance(compiled, torch.nn.Module) else vars(compiled)
    return {name: value for name, value in attributes.items() if not name.startswith("_torchdynamo")}


def never_compiled(function: Function, *, nor_callees: bool = True) -> Function:
    """Keep Dynamo from compiling `function` as a frame of its own. Unlike `disable`, a call costs nothing."""
    try:
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        callees = _FrameAction.SKIP if nor_callees else _FrameAction.DEFAULT
        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
    except (ImportError, AttributeError, TypeError):  # `is_compiling` still keeps a traced hook idle
        pass
    return function


def in_backward() -> bool:
    return backward_number() != -1


def creates_graph(args: Sequence[Any]) -> bool:
    """Given the arguments of `BACKWARD`: the outputs, their gradients, `retain_graph` and `create_graph`."""
    return bool(args[3])


def root_nodes(outputs: Iterable[Any]) -> list[Any]:
    """Given the first argument of `BACKWARD`, which has tensors or gradient edges. Each node comes once."""
    nodes = (each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs)
    return [node for node in dict.fromkeys(nodes) if node is not None]


def autograd_is_compiled() -> bool:
    return bool(find("torch._dynamo.compiled_autograd:compiled_autograd_enabled"))


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The autograd node whose backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: Any) -> type | None:
    """The `autograd.Function` subclass that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, it turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def op_name(op: Any) -> str:
    """`aten::mm` for every overload of it. A higher-order op has no schema."""
    return str(op._schema.name) if hasattr(op, "_schema") else f"higher_order::{op.name()}"


def is_functional_collective(name: str) -> bool:
    """Of the kind that DTensor uses, which is waited for only when its result is."""
    return name.startswith("_c10d_functional")


def override_on_meta(name: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Run `kernel` for this aten op on meta tensors, above autograd. It returns what undoes that."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "AutogradMeta")
    return library._destroy


def overloads_of(name: str) -> list[Any]:
    """Those of an op such as `aten::mm` that this torch has, and that can take a kernel at `BackendSelect`."""
    namespace, _, op = name.partition("::")
    if namespace == "aten":
        return _aten_overloads(op)
    return _overloads(getattr(getattr(torch.ops, namespace), op, None))


@cache
def _aten_overloads(op: str) -> list[Any]:
    return _overloads(getattr(torch.ops.aten, op, None))


def _overloads(packet: Any) -> list[Any]:
    every = [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []
    return [
        op
        for op in every
        if torch._C._dispatch_has_kernel(op.name()) and not has_kernel(op.name(), _Key.BackendSelect)
    ]


def aten_names(pattern: str) -> set[str]:
    found = map(re.compile(rf"aten::({pattern})(\.\w+)?").fullmatch, torch._C._dispatch_get_all_op_names())
    return {each[1] for each in found if each}


_MOST_REMOVED = 1024  # several times the number of kernels
BELOW_MODES, ABOVE_AUTOGRAD = "BackendSelect", "PythonTLSSnapshot"  # dispatch keys


def add_kernels(
    until: Cleanup, kernels: Mapping[Any, Callable[..., Any]], key: str, removed: list[object]
) -> None:
    """Each is given the dispatch keys first. `removed` keeps them alive afterwards."""
    libraries = {
        namespace: torch._C._dispatch_library("IMPL", namespace, key, __file__, 0)
        for namespace in {op.namespace for op in kernels}
    }
    until.add(call_atomically, *(library.reset for library in libraries.values()))
    for op, kernel in kernels.items():
        libraries[op.namespace].impl(op.name(), key, kernel, True)  # type: ignore[call-arg]
    removed[:] = [*removed[-_MOST_REMOVED:], *(kernel_of(op, key) for op in kernels)]


def kernel_of(op: Any, key: str) -> Any:
    """What runs the op at this dispatch key now. It takes the dispatch keys first."""
    return torch._C._dispatch_get_computed_kernel_for_dispatch_key(op.name(), getattr(_Key, key)).call_boxed


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def redispatcher(op: Any) -> tuple[Callable[..., Any], Any]:
    """What runs an op from some dispatch keys on, and the keys that come after `BackendSelect`."""
    return op._handle.redispatch_boxed, torch._C._dispatch_keyset_full_after(_Key.BackendSelect)


def has_own_kernel(op: Any, args: Sequence[Any]) -> bool:
    """For a composite op. Nested tensors have one, and so have Apple's GPUs for `linear`."""
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    return any(
        each.is_nested or each.is_mkldnn or has_device_kernel(op, each.device.type) for each in tensors
    )


@cache
def argument_names(op: Any) -> Sequence[str]:
    return [argument.name for argument in op._schema.arguments] if hasattr(op, "_schema") else []


def out_arguments(op: Any) -> list[str]:
    """The names of the arguments that take the results, as `out=` does."""
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def only_makes_views(op: Any) -> bool:
    """True of `transpose` and of `transpose_`. It is also true of `reshape` and `to`, which may have to copy."""
    return bool(op.is_view) or torch.Tag.inplace_view in op.tags


def composite_kernel(op: Any, *, explicit: bool) -> Callable[..., Any] | None:
    """The kernel that implements `op` by calling other ops, if it has one."""
    key = _Key.CompositeExplicitAutograd if explicit else _Key.CompositeImplicitAutograd
    return (lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)) if has_kernel(op.name(), key) else None


def has_kernel(overload: str, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(overload) and torch._C._dispatch_has_kernel_for_dispatch_key(
        overload, key
    )


@cache
def has_device_kernel(op: Any, device_type: str) -> bool:
    """Those for the meta device do not count: torch writes many of them in Python, from the composite kernel."""
    return device_type != "meta" and has_kernel(op.name(), torch._C._dispatch_key_for_device(device_type))


@cache
def composite_name(op: Any) -> str | None:
    """The overload's name, if it is made of other ops or, being from outside aten, may be."""
    if not hasattr(op, "_schema"):
        return None
    name = str(op.name())
    return name if op.namespace != "aten" or has_kernel(name, _Key.CompositeImplicitAutograd) else None


def autocast_keys_on_entry() -> frozenset[Any]:
    """Inside a dispatch mode: the kinds of autocast that were on when Python called the op."""
    read = torch._C._dispatch_tls_local_exclude_set
    try:
        snapshot = torch._C._RestorePythonTLSSnapshot()  # type: ignore[attr-defined]
        excluded = call_atomically(snapshot.__enter__, read, partial(snapshot.__exit__, None, None, None))[1]
    except RuntimeError:  # an op that is dispatched in Python alone
        excluded = read()
    return frozenset(key for key in _autocast_keys() if not excluded.has(key))


@cache
def _autocast_keys() -> list[Any]:
    return [key for name, key in _Key.__members__.items() if name.startswith("Autocast")]


def enable_keys(autocast_keys: frozenset[Any]) -> Callable[[], object]:
    """Turn on keys that torch turns off inside a mode: lazy conjugates, negatives and zeros, and these autocasts.

    It returns what turns them off. If an interrupt skips that, nothing is lost: they were on before the op.
    """
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    turn_on, turn_off = _switches(
        tuple(filter(is_excluded, (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor, *autocast_keys)))
    )
    turn_on()
    return turn_off


@cache
def _switches(keys: tuple[Any, ...]) -> tuple[Callable[[], object], Callable[[], object]]:
    exclude = torch._C._dispatch_tls_set_dispatch_key_excluded
    on, off = ([partial(exclude, key, is_off) for key in keys] for is_off in (False, True))
    return partial(call_atomically, *on), partial(call_atomically, *off)


class UnwrappedMode(TorchDispatchMode):
    """Torch leaves its `__torch_dispatch__` out of `torch.compiler.disable`, which adds a fifth to a count's cost.

    That method must be `never_compiled` instead.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def modes() -> list[Any]:
    """This thread's dispatch modes, from the one that is called last to the one that is called first."""
    return [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]


def _movable_modes() -> list[Any]:
    """Fake tensors' and tracers' modes have slots of their own below the stack, and are left there."""
    return [mode for mode in modes() if not hasattr(mode, "_mode_key")]


def restack(arrange: Callable[[list[Any]], list[Any]], then: Callable[[], object] = int) -> None:
    """Replace this thread's modes with `arrange(modes)`, and call the built-in `then`, all in one go.

    The process-wide flags that `with mode:` saves and restores are left alone, since they assume that blocks
    nest.
    """
    now = _movable_modes()
    pop, push = torch._C._pop_torch_dispatch_stack, torch._C._push_on_torch_dispatch_stack
    call_atomically(*[partial(pop, None)] * len(now), *[partial(push, mode) for mode in arrange(now)], then)


def call_atomically(*calls: Callable[[], object]) -> list[Any]:
    """Call built-ins with no bytecode in between, so that no signal handler can run half way through."""
    return list(map(methodcaller("__call__"), calls))


def is_graphing_callables() -> bool:
    """Whether this thread is inside `torch.cuda.make_graphed_callables`."""
    return any(each.f_code.co_name == "make_graphed_callables" for each in frames_from(sys._getframe(1)))


def hide_mode(mode: TorchDispatchMode) -> None:
    """Pop `mode` if it is on top. From a backward node's pre-hook, that lasts only until the node has run."""
    if modes()[-1:] == [mode]:
        torch._C._pop_torch_dispatch_stack(None)


def show_mode(mode: TorchDispatchMode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def is_active(mode: TorchDispatchMode) -> bool:
    return mode in modes()


def is_only_mode(mode: TorchDispatchMode) -> bool:
    return modes() == [mode]


class _OwnOps(threading.local):
    are_running = False  # this thread's ops are the meter's own, or lie inside one that is counted as a whole


own_ops = _OwnOps()


def without_modes(action: Callable[[], Result], *, is_counted: bool = False) -> Result:
    """Run `action` where no mode sees it, nor a counter's kernels. All is put back after a Ctrl-C at any line."""
    before, were_own = _movable_modes(), own_ops.are_running
    try:
        own_ops.are_running = were_own or not is_counted
        restack(lambda _: [])
        result = action()
        restack(lambda _: before)
        own_ops.are_running = were_own
    except BaseException:
        own_ops.are_running = were_own
        restack(lambda _: before)
        raise
    return result


def without_function_modes(action: Callable[[], Result]) -> Result:
    """So that a user's `TorchFunctionMode` or tensor subclass is not told when the meter reads a shape.

    A `with` block would leave them all off after a Ctrl-C at its end.
    """
    guard = torch._C.DisableTorchFunction()
    entered: list[bool] = []
    try:
        call_atomically(guard.__enter__, partial(entered.append, True))
        result = action()
        guard.__exit__(None, None, None)
    except BaseException:
        if entered:
            guard.__exit__(None, None, None)
        raise
    return result


def storage_id(tensor: torch.Tensor) -> int:
    """`untyped_storage()` would leave the storage with a second owner, and autograd then never adds into it."""
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(tensor, "_base", None)


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Silence fake tensors' logger, which prints a failed kernel's traceback even if the caller recovers."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def is_wrapper_tensor(tensor: torch.Tensor) -> bool:
    return bool(_python_dispatch.is_traceable_wrapper_subclass(tensor))


def flatten_wrapper(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """What a subclass such as DTensor wraps, by attribute, and the rest of its state."""
    names, state = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, state


def unflatten_wrapper(
    kind: Any, inner: dict[str, Any], state: Any, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """The reverse of `flatten_wrapper`."""
    wrapper: torch.Tensor = kind.__tensor_unflatten__(inner, state, torch.Size(shape), stride)
    return wrapper


def dispatches_itself(kind: Any) -> bool:
    """True of DTensor and the like. A mode is also told of plain subclasses, such as `nn.Parameter`."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def triton_kernel_of(keywords: dict[str, Any]) -> Any:
    """The hand-written kernel that an op in a captured graph launches."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(keywords["kernel_idx"])


def was_traced_in_optimizer(node: torch.fx.Node) -> bool:
    stack = str(node.meta.get("stack_trace")).replace("\\", "/")
    return node.op.startswith("call") and bool(
        re.search('{}", line \\d+, in {}'.format(*OPTIMIZER_FRAME), stack)
    )


def traced_modules(node: torch.fx.Node) -> list[tuple[str, str]]:
    """The source and the class of each module that Dynamo was inside at this node, from the outermost inward."""
    stack = node.meta.get("nn_module_stack", {}).values()
    return [(str(source), getattr(kind, "__name__", str(kind))) for source, kind in stack]


def names_in_source(source: str) -> list[str]:
    """`L['self']._modules['blocks'][slice(None, 2, None)]._modules['0']` gives L, self, blocks and 0."""
    words = re.findall(r"[^][.,()'\" ]+", re.sub(r"slice\([^)]*\)", "", source))
    return [word for word in words if word not in ("_modules", "getattr", *WRAPPER_NAMES)]


def example_value(node: torch.fx.Node) -> object:
    """The fake tensor that stood for the node's result while Dynamo traced."""
    return node.meta.get("example_value")


def checkpoint_context(graph: torch.fx.GraphModule) -> Any:
    """The `context_fn` of a checkpointed region, which holds a selective checkpoint's policy."""
    return graph.meta.get("_checkpoint_context_fn")


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    return name.replace("._orig_mod", "")


def uncompile(module: torch.nn.Module) -> None:
    """Make a module run eagerly, since compiled code refuses `torch.jit`'s tracer. The caller undoes this."""
    attributes = vars(module)
    attributes.pop("_compiled_call_impl", None)
    if "_orig_mod" in module._modules:
        attributes["forward"] = uncompiled(module)
    elif original := getattr(module.forward, "_torchdynamo_orig_callable", None):
        attributes["forward"] = original if "forward" in attributes else original.__get__(module)


def traced_value(tensor: torch.Tensor) -> Any:
    return torch._C._get_value_trace(tensor) if torch._C._get_tracing_state() else None  # type: ignore[attr-defined]


def call_traced(node: Any, arguments: list[Any]) -> Any:
    """Call the op of a node in a `torch.jit` graph, which lists keyword-only arguments with the rest."""
    return call_by_schema(node.schema(), arguments)


def call_by_schema(text: str, arguments: list[Any]) -> Any:
    """The same, from the text of that node's schema."""
    schema = torch._C.parse_schema(text)
    namespace, name = schema.name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    named = list(zip(schema.arguments, arguments, strict=True))
    keywords = {argument.name: value for argument, value in named if argument.kwarg_only}
    return op(*(value for argument, value in named if not argument.kwarg_only), **keywords)


def traced_inside(node: Any) -> Any:
    """The graph of what an `autograd.Function`'s forward did under the tracer."""
    return node.g("Subgraph")


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_initialised(module: torch.nn.Module) -> bool:
    """False until `Module.__init__` has run, before which `children()` and `parameters()` raise."""
    return "_modules" in vars(module)


def own_parameters(module: torch.nn.Module) -> Collection[torch.Tensor | None]:
    """The module's parameters without its children's, ten times as fast as `parameters(recurse=False)`."""
    table = getattr(module, "_parameters", None)
    return list(module.parameters(recurse=False)) if table is None else table.values()


def export_entries() -> list[Target]:
    """What Dynamo traces inside, in a strict export or a compile ahead of time. Neither is a compiled call."""
    frames = find_or_empty("torch._dynamo.convert_frame")
    places = (
        Target(find_or_empty("torch._dynamo.functional_export"), "get_traced_fn"),
        Target(frames, "get_traced_fn"),
        Target(frames, "_fullgraph_capture_frame"),
    )
    return [each for each in places if hasattr(*each)]


def compiled_call_edge() -> Target:
    """The function that a compiled call runs as it begins, and again after it has put the dispatch keys back."""
    return Target(find_or_empty("torch._dynamo.eval_frame"), "_maybe_set_eval_frame")


class ModuleCall(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def outermost_module_call(frame: FrameType) -> ModuleCall | None:
    calls = [each for each in frames_from(frame) if each.f_code is MODULE_CALL_CODE]
    return ModuleCall(*map(calls[-1].f_locals.get, ("self", "args", "kwargs"))) if calls else None  # type: ignore[arg-type]


def graph_classes() -> list[type]:
    """`CUDAGraph`, which is ROCm's too, and its likes for other accelerators as far as this torch has them."""
    return list(
        filter(None, map(find, ("torch.cuda:CUDAGraph", "torch.xpu:XPUGraph", "torch.accelerator:Graph")))
    )


def is_inside_compiler(frame: FrameType) -> bool:
    """Whether `torch.compile` itself has called this frame, and not some code of the user's that it runs."""
    files = (each.f_code.co_filename.replace("\\", "/") for each in frames_from(frame))
    return any("torch/_inductor/" in file or "torch/_dynamo/backends/" in file for file in files)


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == DYNAMO_FRAME.function and is_in_dynamo_file(frame)


def is_in_dynamo_file(frame: FrameType) -> bool:
    return frame.f_code.co_filename.replace("\\", "/").endswith(DYNAMO_FILE)


def remove_global_hooks(hooks: Collection[object]) -> None:
    """By the hooks themselves, since a Ctrl-C can lose their handles."""
    module = torch.nn.modules.module
    for table in (module._global_forward_pre_hooks, module._global_forward_hooks):
        for key in [key for key, hook in tuple(table.items()) if hook in hooks]:
            module._global_forward_hooks_always_called.pop(key, None)
            table.pop(key, None)


class KeyGuard(NamedTuple):
    """A block that saves the dispatcher's keys, and puts them back as it ends."""

    owner: Any
    entries: tuple[str, ...]
    exit: str


def key_guards() -> list[KeyGuard]:
    classes = ("_InferenceMode", "_ForceDispatchKeyGuard", "_PreserveDispatchKeyGuard")
    # Some save the keys as soon as they are made.
    guards = [
        KeyGuard(getattr(torch._C, name, None), ("__init__", "__enter__"), "__exit__") for name in classes
    ]
    # Around a compiled call, since torch 2.14.
    guards.append(
        KeyGuard(torch._C, ("_dynamo_save_local_dispatch_key_set",), "_dynamo_restore_local_dispatch_key_set")
    )
    return [guard for guard in guards if hasattr(guard.owner, guard.exit)]


def mode_keys_are_on() -> bool:
    """The dispatcher calls modes only while two keys are on, and fails if they are on without a mode."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_Key.Python)


def mode_key_switches(on: bool) -> list[Callable[[], object]]:
    """The built-in calls that turn those two keys on or off, for `call_atomically`."""
    switch = torch._C._dispatch_tls_set_dispatch_key_included
    return [partial(switch, key, on) for key in (_Key.Python, _Key.PythonTLSSnapshot)]


def set_mode_keys(on: bool) -> None:
    call_atomically(*mode_key_switches(on))


def written_arguments(op: Any) -> list[str]:
    """The names of the arguments that `op` changes in place."""
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


# Hooks go straight into torch's tables, since registering one takes several microseconds.
global_pre_hooks: dict[int, Any] = find("torch.nn.modules.module:_global_forward_pre_hooks", {})
hook_tables = attrgetter("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")


def is_outermost_call(frame: FrameType) -> bool:
    """Whether this frame is inside just one module's call."""
    return sum(each.f_code is MODULE_CALL_CODE for each in frames_from(frame)) <= 1


def is_proxy(value: object) -> bool:
    return isinstance(value, torch.fx.Proxy)


def new_hook_id() -> int:
    return int(torch.utils.hooks.RemovableHandle(OrderedDict()).id)


class FlexBlocks(NamedTuple):
    """A block mask. For each [sample, head, row of blocks] it lists how many blocks run, and their columns."""

    partial_counts: torch.Tensor
    partial_columns: torch.Tensor
    full_counts: torch.Tensor | None
    full_columns: torch.Tensor | None
    rows: int  # of one block
    columns: int
    mask_function: Callable[..., Any]


def flex_mask(args: Sequence[Any], *, backward: bool) -> tuple[FlexBlocks, Sequence[Any]]:
    """From the arguments of flex attention's op: its block mask, and what the mask function has captured."""
    start = 9 if backward else 4
    mask, buffers = args[start], args[start + 4] if len(args) > start + 4 else ()
    return FlexBlocks(*mask[2:6], *mask[-3:]), buffers


# A compiled checkpoint runs each op that may draw random numbers, as attention may, inside one of these.
RNG_WRAPPERS = ("higher_order::run_and_save_rng_state", "higher_order::graphsafe_run_with_rng_state")


def unwrap_rng(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The op inside one of `RNG_WRAPPERS`, and its arguments."""
    return args[0], args[1:], {name: value for name, value in kwargs.items() if name != "rng_state"}
