"""Knows which calls of an `autograd.Function` an op runs inside, and shows the op to each of them."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any, NamedTuple

import torch

from mfu_meter.base.cleanup import Cleanup
from mfu_meter.flops.counting.callers import Role, backward_call, find_caller
from mfu_meter.flops.counting.dataflow import ByIdentity, Op
from mfu_meter.flops.counting.function_call import FunctionCall, Product
from mfu_meter.torch_glue import events, private
from mfu_meter.torch_glue.patches import Shared, patch


class _CallSite(NamedTuple):
    frame_id: int
    instruction: int


@dataclass
class _Forward:
    """A forward that may still be running. No hook marks its end: it is over once its caller has moved on."""

    node: weakref.ref[Any]
    call: FunctionCall | None
    caller: _CallSite  # of `Function.apply`


class _Backward(NamedTuple):
    node: Any
    call: FunctionCall


class _Running(threading.local):
    """The calls that one thread is inside, from the outermost to the innermost."""

    def __init__(self) -> None:
        self.forwards: list[_Forward] = []
        self.backwards: list[_Backward] = []


class Functions:
    """The calls of Functions that one counter has seen. The same threads use it as use the counter."""

    def __init__(
        self,
        counter: private.TorchDispatchMode,
        failed: Callable[[str, Exception], None],
        on_backward: Callable[[], object],
        on_node: Callable[[Any], object],
        on_forward: Callable[[Any, FunctionCall, list[Any]], object],
    ) -> None:
        """`on_backward` is called as each backward begins, since one that only launches a kernel shows no op.

        `on_forward` is called at a forward's first op, before which its arguments cannot be had.
        """
        self._counter = counter
        self._failed = failed
        self._on_backward = on_backward
        self._on_node, self._on_forward = on_node, on_forward
        self._calls: list[FunctionCall] = []
        self._by_node: ByIdentity[FunctionCall] = ByIdentity()
        self._running = _Running()
        self.formula_covers_backward: bool | None = None  # None outside a class that has a formula

    def watch(self, until: Cleanup) -> None:
        _watched.use(until, self)
        events.function_nodes.use(until, self.node_made)

    @property
    def hiding_matmuls(self) -> set[str]:
        return {call.name for call in self._calls if call.hides_matmuls}

    @property
    def are_running(self) -> bool:
        return bool(self._running.forwards or self._running.backwards)

    def in_forward(self) -> tuple[Any, FunctionCall | None]:
        """The node and the call of the innermost Function whose forward is running, or two Nones."""
        forwards = self._running_forwards()
        return (forwards[-1].node(), forwards[-1].call) if forwards else (None, None)

    def observe(self, op: Op, product: Product | None) -> bool:
        """Show an op to the running calls. True if `product` is part of a forward that its backward repeats."""
        for forward in self._running_forwards():
            if forward.call is not None:
                forward.call.in_forward(op, product)
        # A checkpoint's second forward runs inside whichever backward first asks for a saved tensor.
        if not self._running.backwards or find_caller().role is Role.RECOMPUTED:
            return False
        is_repeat = False
        for node, call in self._running.backwards:
            is_repeat = call.in_backward(op, product)
            if private.running_node() is not node:  # a backward pass that this one has started
                call.skip_check()
                is_repeat = False
        return is_repeat

    @contextmanager
    def under_formula(self, covers_backward: bool) -> Iterator[None]:
        """A user's formula covers the forward of the Functions called inside, and perhaps their backward."""
        outer, self.formula_covers_backward = self.formula_covers_backward, covers_backward
        try:
            yield
        finally:
            self.formula_covers_backward = outer

    def skip_check(self) -> None:
        for _, call in self._running.backwards:
            call.skip_check()

    def skip_all_checks(self) -> None:
        """A raw kernel that has a formula has run, and has left a gap in the dataflow of the calls around it."""
        self.skip_check()
        for forward in self._running_forwards():
            if forward.call is not None:
                forward.call.skip_check()

    def in_priced_forward(self) -> bool:
        """Whether a built-in formula stands for the op that is running."""
        calls = (each.call for each in self._running.forwards)
        if not any(call and (call.is_priced or not call.has_begun) for call in calls):
            return False
        return any(each.call and each.call.is_priced for each in self._running_forwards())

    def _running_forwards(self) -> list[_Forward]:
        """Drops the forwards that have ended, and reads the arguments of those that are new."""
        if not self._running.forwards:
            return []
        callees = _callees_by_caller()
        forwards = [each for each in self._running.forwards if each.caller in callees and each.node()]
        self._running.forwards = forwards
        if not private.in_function_forward() and not torch.is_inference_mode_enabled():
            return []  # between `forward` and its caller, where hooks pack the saved tensors
        for forward in forwards:
            if forward.call is not None and not forward.call.has_begun:
                arguments = _arguments(callees[forward.caller], node := forward.node())
                forward.call.begin(arguments)
                self._on_forward(node, forward.call, arguments)
        return forwards

    @private.never_compiled
    def node_made(self, node: Any, caller: FrameType) -> None:
        function = private.function_of(node)
        if function is None or not private.is_active(self._counter):
            return
        # A compiled graph is counted by its replay, and a checkpoint by the frames around its ops.
        call = None if function.__name__ in private.REGION_FUNCTIONS else FunctionCall(function)
        self._on_node(node)
        if call is not None:
            self._calls.append(call)
            call.has_formula = self.formula_covers_backward is not None
            if self.formula_covers_backward:
                call.skip_check()
            self._by_node.set(node, call)
        site = _CallSite(id(caller), caller.f_lasti)
        others = [each for each in self._running.forwards if each.caller != site and each.node()]
        self._running.forwards = [*others, _Forward(weakref.ref(node), call, site)]

    @private.never_compiled
    def backward_begins(self, node: Any, gradients: object) -> None:
        if (call := self._by_node.get(node)) is not None:
            self._running.backwards.append(_Backward(node, call))
            self._safely(call, call.begin_backward, gradients)
            self._safely(call, lambda _: self._on_backward(), None)

    @private.never_compiled
    def backward_ended(self, node: Any, returned: list[Any]) -> None:
        self._running.backwards = [each for each in self._running.backwards if each.node is not node]
        if returned and (call := self._by_node.get(node)) is not None:
            self._safely(call, call.end_backward, *returned)

    def _safely(self, call: FunctionCall, action: Callable[[Any], object], value: object) -> None:
        try:
            private.without_function_modes(partial(action, value))
        except Exception as error:
            self._failed(call.name, error)


def _callees_by_caller() -> dict[tuple[int, int], FrameType]:
    """Each frame on the stack, by the site that called it. The keys are plain tuples, which are quicker made."""
    # Start above the frame that will hold the result. A frame that held itself would be a reference cycle, and
    # would keep every caller's tensors alive.
    callees, frame = {}, _getframe(2)
    while (caller := frame.f_back) is not None:
        callees[id(caller), caller.f_lasti], frame = frame, caller
    return callees


def _arguments(forward: FrameType, node: object) -> list[Any]:
    """What `Function.apply` was given, read from the frame of `forward` or of a decorator around it."""
    names, rest, _, values = inspect.getargvalues(forward)
    positional = [values.get(name) for name in names[: forward.f_code.co_argcount]]
    return [value for value in (*positional, *(values.get(rest, ()) if rest else ())) if value is not node]


def named_arguments(function: Any, arguments: list[Any]) -> dict[str, Any]:
    """By the names of `forward`'s parameters, and with their defaults."""
    has_context = function.setup_context is torch.autograd.Function.setup_context
    try:
        bound = inspect.signature(function.forward).bind(*[None] * has_context, *arguments)
    except TypeError:
        return {}
    bound.apply_defaults()
    return bound.arguments


def _reporting_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply(node: Any, *gradients: Any) -> Any:
        listeners, returned, outer = _watched.users, [], backward_call.began_recording
        try:
            backward_call.began_recording = torch.is_grad_enabled()
            for functions in listeners:
                functions.backward_begins(node, gradients)
            returned.append(original(node, *gradients))
        finally:
            backward_call.began_recording = outer
            for functions in listeners:
                functions.backward_ended(node, returned)
        return returned.pop()

    return private.never_compiled(apply, nor_callees=False)


def _watch(until: Cleanup) -> None:
    for name in private.FUNCTION_BACKWARDS:
        patch(until, private.FUNCTION_NODE, name, _reporting_backward)


_watched = Shared(_watch)
