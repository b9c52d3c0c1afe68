"""Judges one call of an `autograd.Function` by its dataflow: what backward computes again, and what is hidden."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mfu_meter.flops.counting.dataflow import (
    GRADIENT,
    NEW_IN_BACKWARD,
    PRODUCT,
    RAW,
    Op,
    Origins,
    can_follow,
    storages_of,
    tensors_of,
)
from mfu_meter.flops.formulas.blind_spots import sounds_like_matmul
from mfu_meter.torch_glue.private import view_base

_MOST_CAST_NODES = 3  # nodes between a weight and what a Function is given: a cast, a transpose and a copy
_FLOPS_TOLERANCE = 0.01  # chunked kernels may pad or skip a few rows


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
        self.has_formula = False  # for its forward: its own, or that of a module around it
        self._is_checked = not function.__module__.startswith("torch.")
        self._is_suspect = sounds_like_matmul(function.__name__)
        self._origins = Origins()
        self._matrices: dict[int, _Input] = {}  # by position among the arguments
        self._products: dict[tuple[Hashable, tuple[int, ...]], int] = {}  # forward's, each with its own bit
        self._product_bits = 0
        self._forward_flops = self._backward_flops = 0.0
        self._computed_with = 0  # the origins of all that forward visibly computed with
        self._multiplied = 0  # ... and of its products' operands
        self._allocated: set[int] = set()  # the storages of forward's new matrices that no op overwrote
        self._hides_in_backward = False

    def begin(self, args: Sequence[Any]) -> None:
        self.has_begun = True
        self._origins.name_inputs(tensors_of(args))
        matrices = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.dim() > 1}
        self._matrices = {
            index: _Input(self._origins.of(x), _is_weight(x), x.requires_grad)
            for index, x in matrices.items()
        }
        self._is_suspect |= len(matrices) > 1 and any(each.is_weight for each in self._matrices.values())
        self._is_checked &= all(map(can_follow, matrices.values()))

    def set_formula_flops(self, flops: float) -> None:
        self.has_formula, self._forward_flops = True, flops
        self._is_checked &= flops > 0

    def skip_check(self) -> None:
        """Something else answers for its backward: a formula, a graph, or a nested backward pass."""
        self._is_checked = False

    def in_forward(self, op: Op, product: Product | None) -> None:
        self._origins.name_inputs(op.reads)
        if op.allocates:
            self._allocated.update(map(id, storages_of(*[each for each in op.writes if each.dim() > 1])))
        elif op.overwrites and op.in_place:
            self._allocated.difference_update(map(id, storages_of(*op.writes)))
        self._computed_with |= self._origins.of(*op.reads) if op.computes else 0
        bit = 0
        if product is not None:
            key = product.kind, tuple(map(self._origins.of, product.operands))
            bit = self._products[key] = self._products.get(key) or self._origins.new_bit()
            self._product_bits |= bit
            self._multiplied |= self._origins.of(*product.operands)
            self._forward_flops += product.flops or 0
            self._is_checked &= product.flops is not None
        self._origins.follow(op, bit and bit | PRODUCT)

    def begin_backward(self, gradients: object) -> None:
        self._backward_flops = 0
        for gradient in tensors_of(gradients):
            self._origins.mark(gradient, GRADIENT)
            if not can_follow(gradient):
                self._is_checked = False
                self._products.clear()

    def in_backward(self, op: Op, product: Product | None) -> bool:
        """Whether `product` is one of forward's, computed again."""
        repeated = self._repeated(product) if product else 0
        if product is not None and not repeated:
            self._backward_flops += product.flops or 0
            self._is_checked &= product.flops is not None
        made = 0 if product is None else PRODUCT | (repeated or GRADIENT)
        self._origins.follow(op, NEW_IN_BACKWARD if op.allocates else made)
        return bool(repeated)

    def end_backward(self, returned: object) -> None:
        gradients = dict(enumerate(returned if isinstance(returned, tuple) else (returned,)))
        trained = {index: each for index, each in self._matrices.items() if each.needs_gradient}
        forward, backward = self._forward_flops, self._backward_flops
        # With all the matmuls in sight, a raw kernel that touches an input's gradient can only be elementwise.
        is_balanced = forward > 0 and backward >= (1 - _FLOPS_TOLERANCE) * min(len(trained), 2) * forward
        seen = {index for index in trained if self._was_visibly_computed(gradients.get(index))}
        passes_straight_through = bool(seen) and not backward
        for index in trained.keys() - seen:
            if isinstance(gradients.get(index), Tensor):
                is_hidden = trained[index].is_weight or not is_balanced
            else:  # a fused kernel may have added it to a buffer of its own
                is_hidden = trained[index].is_weight and not (is_balanced or passes_straight_through)
            self._hides_in_backward |= is_hidden and (self._is_suspect or forward > 0 or backward > 0)
        # Gradients cost twice the forward. Any more, and part of the forward was not seen.
        is_excessive = not self.has_formula and backward > (2 + _FLOPS_TOLERANCE) * forward
        self._hides_in_backward |= is_excessive and (forward > 0 or bool(self._allocated))

    @property
    def hides_matmuls(self) -> bool:
        return self._is_checked and (self._hides_in_backward or self._hides_in_forward())

    def _hides_in_forward(self) -> bool:
        """It made a matrix out of sight, and there is a weight that it never visibly computed with."""
        if self.has_formula or not self._is_suspect or not self._allocated:
            return False
        unused = [each for each in self._matrices.values() if not each.origins & self._computed_with]
        if any(each.is_weight for each in unused):
            return not self._multiplied & RAW  # or a raw kernel only dequantized the weight for a matmul
        return bool(unused) and len(unused) == len(self._matrices)

    def _was_visibly_computed(self, gradient: object) -> bool:
        if not isinstance(gradient, Tensor):
            return False
        origins = self._origins.of(gradient)
        return not can_follow(gradient) or bool(origins & PRODUCT) or origins & (GRADIENT | RAW) == GRADIENT

    def _repeated(self, product: Product) -> int:
        """The bit of the product in forward that had the same operands, or 0."""
        operands = list(map(self._origins.of, product.operands))
        for (kind, earlier), bit in self._products.items():
            if kind == product.kind and len(earlier) == len(operands):
                for order in (operands, operands[::-1]):
                    if all(map(self._may_be_same, order, earlier)):
                        return bit
        return 0

    def _may_be_same(self, now: int, earlier: int) -> bool:
        """Inputs may be missing, because a checkpoint or an offload hands back tensors of no known origin."""
        return not now or not (now & ~earlier or earlier & ~now & self._product_bits)


def _is_weight(tensor: Tensor) -> bool:
    """A parameter, or a cast or view of one."""
    if isinstance(tensor, nn.Parameter) or isinstance(view_base(tensor), nn.Parameter):
        return True
    node: Any = tensor.grad_fn
    for _ in range(_MOST_CAST_NODES):
        if node is None or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            return leaf.numel() == tensor.numel()
    return False
