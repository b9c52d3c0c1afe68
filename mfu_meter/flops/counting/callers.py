"""Reads the Python stack to tell an op's purpose: the model's work, recomputation, or the optimizer's."""

import functools
import inspect
import threading
from enum import Enum, IntEnum, auto
from sys import _getframe
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from mfu_meter.torch_glue import private

_FRAMES_TO_A_MODULE = 8  # from an op, through a helper or two, `forward` and torch's own


class Role(IntEnum):
    MODEL = auto()
    RECOMPUTED = auto()
    OPTIMIZER = auto()
    SHAPES = auto()  # DTensor is only working out the shape of a result


class Caller(NamedTuple):
    role: Role
    compiled: bool  # the op comes from a compiled graph


class _Frame(Enum):
    """The frames that say something about an op's role."""

    ENGINE = private.ENGINE_FRAME
    MODULE = private.MODULE_FRAME
    REENTRANT = private.REENTRANT_FRAME
    RECOMPUTE = private.RECOMPUTE_FRAME
    OPTIMIZER = private.OPTIMIZER_FRAME
    DYNAMO = private.DYNAMO_FRAME
    LAZY_GRAPH = private.LAZY_GRAPH_FRAME
    SHARDING = private.SHARDING_FRAME
    GRAPH = "any function in private.GRAPH_FILES"
    OUTERMOST = "a function under @outermost_caller"


class _BackwardCall(threading.local):
    """Each thread's note on the `autograd.Function` whose backward it is running."""

    began_recording = False  # gradients were on as that backward began, as under `create_graph`


backward_call = _BackwardCall()
_outermost: set[tuple[str, str]] = set()  # each function's file and name


def outermost_caller(function: private.Function) -> private.Function:
    """A decorator: `find_caller` looks no further out than this function."""
    _outermost.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def find_caller() -> Caller:
    """Walk the stack outward from the op that is running.

    Inside a backward pass the nearest known frame decides: autograd's engine (or the stack's end, on a device's
    own thread) means a true gradient, and a module or a checkpoint means that forward is running again.
    Inside `optimizer.step`, everything is the optimizer's except what its closure does.
    """
    role = _role_in_backward() if private.in_backward() else Role.MODEL
    # `calls_graph`: the next module frame is an fx graph's own call, and not one of the user's modules.
    calls_graph = in_graph = compiled = in_engine = False
    passed: list[CodeType] = []  # no set, since hashing code is slow
    frame: FrameType | None = _getframe(1)
    while frame is not None:
        code = frame.f_code
        passed.append(code)
        kind = _kind_of(code.co_filename, code.co_name)
        if kind is None:  # as most are, and reading an enum's members is slow too
            frame = frame.f_back
            continue
        if kind is _Frame.OUTERMOST:
            break
        if kind is _Frame.SHARDING:
            return Caller(Role.SHAPES, False)
        if kind is _Frame.MODULE and calls_graph and not torch.is_grad_enabled():
            calls_graph = False  # a compiled backward is an fx module too, and is no recomputation
        elif kind is _Frame.RECOMPUTE:
            role = Role.RECOMPUTED
        elif kind is _Frame.ENGINE:
            role, in_engine = role or Role.MODEL, True
        elif kind in (_Frame.MODULE, _Frame.REENTRANT):
            role = role or Role.RECOMPUTED
        elif kind is _Frame.GRAPH:
            calls_graph, in_graph = calls_graph or not in_graph, True
        elif kind is _Frame.LAZY_GRAPH:
            calls_graph = True  # on its first call, a graph calls itself once more
        elif kind is _Frame.DYNAMO:
            compiled |= in_graph
        elif kind is _Frame.OPTIMIZER:
            if not in_engine and _closures(frame).isdisjoint(passed):
                role = Role.OPTIMIZER
            break
        frame = frame.f_back
    return Caller(role or Role.MODEL, compiled)


@private.never_compiled
def find_role(frame: FrameType | None) -> Role:
    """For an op that `frame` has called. A module's op or a plain gradient needs no walk to the stack's end."""
    if private.backward_number() != -1:
        return Role.MODEL if frame is None or frame.f_code is private.ENGINE_CODE else find_caller().role
    for _ in range(_FRAMES_TO_A_MODULE):
        if frame is None or frame.f_code is private.MODULE_CALL_CODE:
            return Role.MODEL
        if frame.f_code.co_filename[0] == "<":  # a graph's code, whose module may be a compiled update
            break
        frame = frame.f_back
    return find_caller().role


def _role_in_backward() -> Role | None:
    """A Function that turns gradients on in its backward is a checkpoint written by hand."""
    recording = torch.is_grad_enabled() and not backward_call.began_recording
    return Role.RECOMPUTED if recording and private.function_of(private.running_node()) else None


@functools.lru_cache(maxsize=4096)  # bounded, because each fx graph's code has a new file name
def _kind_of(file: str, function: str) -> _Frame | None:
    if (file, function) in _outermost:
        return _Frame.OUTERMOST
    file = file.replace("\\", "/")
    if any(name in file for name in private.GRAPH_FILES):
        return _Frame.GRAPH
    function = private.name_before_graph_break(function)
    for kind in _Frame:
        name = kind.value
        if isinstance(name, private.FrameName) and file.endswith(name.file) and function == name.function:
            return kind
    return None


def _closures(step_frame: FrameType) -> set[CodeType | None]:
    """The code of each callable that `optimizer.step` was given."""
    variables = step_frame.f_locals
    arguments = (*variables.get("args", ())[1:], *variables.get("kwargs", {}).values())
    return {_code_of(argument) for argument in arguments if callable(argument)}


def _code_of(closure: Any) -> CodeType | None:
    while isinstance(closure, functools.partial):
        closure = closure.func
    function = closure if inspect.isroutine(closure) else type(closure).__call__
    return getattr(function, "__code__", None)
