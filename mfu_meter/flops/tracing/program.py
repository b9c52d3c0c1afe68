"""A traced forward pass as plain data, which can be pickled and keeps neither the model nor a tensor alive."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# These only spell out the arguments and results of ops.
_NO_OPS = frozenset({"prim::Constant", "prim::ListConstruct", "prim::ListUnpack", "prim::TupleConstruct"})


@dataclass(frozen=True, slots=True)
class TensorType:
    """All that is kept of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True, slots=True)
class Variable:
    """An input of the model, or the result of an op."""

    number: int
    type: TensorType | None  # None for what is no tensor, such as a size


@dataclass(frozen=True, slots=True)
class Scalar:
    """A constant that the tracer has made a tensor of. Its value is kept, since a size may follow from it."""

    value: complex
    dtype: torch.dtype


class TracedOp(NamedTuple):
    name: str
    schema: str
    # Of `Variable`s, `Scalar`s, `TensorType`s for other constant tensors, values and lists.
    arguments: list[Any]
    results: list[Variable]


class Program(NamedTuple):
    inputs: list[Variable]
    parameters: frozenset[int]  # the numbers of those among the inputs
    ops: list[TracedOp]
    outputs: list[Variable]


def record_program(block: Any, inputs: Sequence[Tensor]) -> Program:
    """From the block of a `torch.jit` graph that was traced on `inputs`, and that clones the model's outputs."""
    last = next(block.outputs())
    returned = last.node().inputs() if last.node().kind() == "prim::TupleConstruct" else block.outputs()
    clones = [value.node() for value in returned if value.node().kind() == "aten::clone"]
    added = {clone.output().unique() for clone in clones}
    ops = []
    for node in block.nodes():
        results = list(node.outputs())
        if node.kind() in _NO_OPS or not results or results[0].unique() in added:
            continue
        # The tracer unpacks a list of tensors at once, and only the items have types.
        users = [use.user for use in results[0].uses()] if len(results) == 1 else []
        if users and users[0].kind() == "prim::ListUnpack":
            results = list(users[0].outputs())
        name = f"Function::{node.pyname()}" if node.kind() == "prim::PythonOp" else node.kind()
        name, schema = sys.intern(name), sys.intern(node.schema())
        ops.append(TracedOp(name, schema, [*map(_argument, node.inputs())], [*map(_variable, results)]))
    variables = [_variable(value) for value in block.inputs()]
    parameters = (
        each for each, tensor in zip(variables, inputs, strict=True) if isinstance(tensor, nn.Parameter)
    )
    outputs = [_variable(next(clone.inputs())) for clone in clones]
    return Program(variables, frozenset(each.number for each in parameters), ops, outputs)


def _argument(value: Any) -> Any:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [_argument(item) for item in node.inputs()]
    if node.kind() != "prim::Constant":
        return _variable(value)
    constant = value.toIValue()
    if isinstance(constant, Tensor):
        is_scalar = constant.is_cpu and not constant.dim()
        return Scalar(constant.item(), constant.dtype) if is_scalar else _variable(value).type
    return constant if isinstance(constant, int | float | complex | str | list | torch.device) else None


def _variable(value: Any) -> Variable:
    if not value.isCompleteTensor():
        return Variable(value.unique(), None)
    kind = value.type()
    described = TensorType(tuple(kind.sizes()), tuple(kind.strides()), kind.dtype(), value.requires_grad())
    return Variable(value.unique(), described)
