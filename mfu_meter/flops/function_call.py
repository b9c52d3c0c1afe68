"""Judges one call of an `autograd.Function` by its dataflow: what backward computes again, and what is hidden."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mfu_meter.flops.blind_spots import sounds_like_matmul
from mfu_meter.flops.dataflow import GRADIENT, PRODUCT, UNWRITTEN, Op, Origins, can_follow, tensors_of
from mfu_meter.internals import view_base

_LONGEST_CAST = 3  # nodes between a weight and what a Function is given: a cast, a transpose and a copy
_SLACK = 0.01  # chunked kernels may pad or skip a few rows


class Product(NamedTuple):
    """A matmul, convolution, attention kernel or compiled graph."""

    kind: Hashable  # equal for two that may be the same work, however that is cut into chunks
    operands: Sequence[Tensor]
    flops: float | None  # None for a graph, which is priced later


class _Input(NamedTuple):
    origins: int
    is_weight: bool
    needs_gradient: bool


class FunctionCall:
    """It holds neither the node nor any tensor."""

    def __init__(self, function: type) -> None:
        self.name = function.__qualname__
        self.has_begun = False
        self.has_formula = False  # for its forward, as part of a registered module
        self._is_judged = not function.__module__.startswith("torch.")
        self._is_suspect = sounds_like_matmul(function.__name__)
        self._origins = Origins()
        self._matrices: dict[int, _Input] = {}  # by position among the arguments
        self._products: set[tuple[Hashable, tuple[int, ...]]] = set()  # forward's
        self._forward_flops = self._backward_flops = 0.0
        self._computed_with = 0  # the origins of all that forward visibly computed with
        self._allocates = self._hides_in_backward = False

    def begin(self, args: Sequence[Any]) -> None:
        self.has_begun = True
        self._origins.name_inputs(tensors_of(args))
        matrices = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.dim() > 1}
        self._matrices = {
            index: _Input(self._origins.of(x), _is_weight(x), x.requires_grad)
            for index, x in matrices.items()
        }
        self._is_suspect |= len(matrices) > 1 and any(each.is_weight for each in self._matrices.values())
        self._is_judged &= all(map(can_follow, matrices.values()))

    def priced_by_formula(self, flops: float) -> None:
        self._forward_flops = flops
        self._is_judged &= flops > 0

    def leave_unjudged(self) -> None:
        """Something else answers for its backward: a formula, a graph, or a nested backward pass."""
        self._is_judged = False

    def in_forward(self, op: Op, product: Product | None) -> None:
        self._origins.name_inputs(op.reads)
        self._allocates |= op.allocates and any(tensor.dim() > 1 for tensor in op.writes)
        self._computed_with |= self._origins.of(*op.reads) if op.computes else 0
        if product is not None:
            self._products.add((product.kind, tuple(map(self._origins.of, product.operands))))
            self._forward_flops += product.flops or 0
            self._is_judged &= product.flops is not None
        self._origins.follow(op, 0 if product is None else PRODUCT)

    def begin_backward(self, gradients: object) -> None:
        self._backward_flops = 0
        for gradient in tensors_of(gradients):
            self._origins.mark(gradient, GRADIENT)
            if not can_follow(gradient):
                self._is_judged = False
                self._products.clear()

    def repeats_forward(self, product: Product) -> bool:
        """Whether it is made of nothing but what one of forward's products was made of.

        Nothing more is asked, because a checkpoint or an offload hands back saved tensors of no known origin.
        """
        operands = [self._origins.of(operand) for operand in product.operands]
        return any(
            kind == product.kind and any(_within(order, earlier) for order in (operands, operands[::-1]))
            for kind, earlier in self._products
        )

    def in_backward(self, op: Op, product: Product | None, *, is_repeat: bool) -> None:
        if product is not None and not is_repeat:
            self._backward_flops += product.flops or 0
            self._is_judged &= product.flops is not None
        self._origins.follow(op, UNWRITTEN if op.allocates else 0 if product is None else PRODUCT)

    def end_backward(self, returned: object) -> None:
        """A gradient that comes from neither the incoming one nor a matmul was written out of sight."""
        gradients = dict(enumerate(returned if isinstance(returned, tuple) else (returned,)))
        trained = {index: each for index, each in self._matrices.items() if each.needs_gradient}
        forward, backward = self._forward_flops, self._backward_flops
        # With all the matmuls in sight, a raw kernel that touches a gradient can only be elementwise.
        is_balanced = forward > 0 and backward >= (1 - _SLACK) * min(len(trained), 2) * forward
        for index, each in trained.items():
            gradient = gradients.get(index)
            if not isinstance(gradient, Tensor):  # a fused kernel may add it to a buffer of its own
                is_hidden = each.is_weight and not is_balanced and (forward > 0 or self._allocates)
            else:
                is_seen = not can_follow(gradient) or self._origins.of(gradient) & (GRADIENT | PRODUCT)
                is_hidden = not is_seen and (each.is_weight or not is_balanced)
            self._hides_in_backward |= is_hidden and (self._is_suspect or forward > 0 or backward > 0)
        # Gradients cost twice the forward. Any more, and part of the forward was not seen.
        is_excessive = not self.has_formula and backward > (2 + _SLACK) * forward
        self._hides_in_backward |= is_excessive and (self._is_suspect or forward > 0 or self._allocates)

    @property
    def hides_matmuls(self) -> bool:
        return self._is_judged and (
            self._hides_in_backward or (not self.has_formula and self._hides_in_forward())
        )

    def _hides_in_forward(self) -> bool:
        """It made a matrix, and never visibly computed with its weights."""
        matrices = self._matrices.values()
        needed = [each for each in matrices if each.is_weight] or matrices
        is_unused = bool(needed) and not any(each.origins & self._computed_with for each in needed)
        return self._is_suspect and self._allocates and is_unused and not self._forward_flops


def _within(operands: Sequence[int], earlier: Sequence[int]) -> bool:
    return len(operands) == len(earlier) and not any(
        new & ~old for new, old in zip(operands, earlier, strict=True)
    )


def _is_weight(tensor: Tensor) -> bool:
    """A parameter, or a cast or view of one."""
    if isinstance(tensor, nn.Parameter) or isinstance(view_base(tensor), nn.Parameter):
        return True
    node: Any = tensor.grad_fn
    for _ in range(_LONGEST_CAST):
        if node is None or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            return leaf.numel() == tensor.numel()
    return False
