"""Finds the matmuls that one call of an `autograd.Function` repeats in backward, or hides in raw kernels.

A raw kernel is one that bypasses the dispatcher, such as Triton's or a CUDA extension's. It shows only as a gap
in the dataflow: a tensor that was allocated, and then used without any op having filled it.
"""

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
_FLOPS_TOLERANCE = 0.01  # in comparing backward with forward: chunked kernels may pad or skip a few rows


class Product(NamedTuple):
    """A matmul, convolution, attention kernel or compiled graph."""

    kind: Hashable  # equal for two that may be the same work, however that is cut into chunks
    operands: Sequence[Tensor]
    flops: float | None  # None for a graph, which is replayed only after the step


class _Input(NamedTuple):
    origins: int
    is_weight: bool
    needs_gradient: bool


class FunctionCall:
    """What one call's forward and backward were seen to do.

    The thread that runs its forward writes it, and later the one that runs its backward. It holds neither the
    autograd node nor any tensor, so it keeps no memory alive.
    """

    def __init__(self, function: type) -> None:
        self.function, self.name = function, function.__qualname__
        self.is_priced = False  # by a built-in formula, for forward and backward
        self.has_begun = False
        self.has_formula = False  # for its forward: its own, or that of a module around it
        # For hidden matmuls. Of torch's own Functions, only those that replay a CUDA graph have any.
        self._is_checked = not function.__module__.startswith("torch.") or function.__name__ == "Graphed"
        self._is_suspect = sounds_like_matmul(function.__name__)  # or it takes a weight and another matrix
        self._origins = Origins()
        self._matrices: dict[int, _Input] = {}  # by position among the arguments
        self._products: dict[tuple[Hashable, tuple[int, ...]], int] = {}  # forward's, each with its own bit
        self._product_bits = 0
        self._forward_flops = self._backward_flops = 0.0
        self._computed_with = 0  # the origins of all that forward visibly computed with
        self._multiplied = 0  # the origins of the operands of forward's products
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

    def set_priced(self) -> None:
        self.is_priced, self._is_checked = True, False

    def skip_check(self) -> None:
        """Never report this call, since a formula, a replay or a nested backward pass accounts for it."""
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
        """Decide whether backward hid a matmul, from the gradients that it returned."""
        gradients = dict(enumerate(returned if isinstance(returned, tuple) else (returned,)))
        trained = {index: each for index, each in self._matrices.items() if each.needs_gradient}
        forward, backward = self._forward_flops, self._backward_flops
        # Each of a matmul's two gradients costs what its forward did. If that much was seen, a raw kernel that
        # touches an input's gradient can only be elementwise.
        is_balanced = forward > 0 and backward >= (1 - _FLOPS_TOLERANCE) * min(len(trained), 2) * forward
        seen = {index for index in trained if self._was_visibly_computed(gradients.get(index))}
        passes_straight_through = bool(seen) and not backward  # as a fake quantiser's gradient does
        for index in trained.keys() - seen:
            if isinstance(gradients.get(index), Tensor):
                is_hidden = trained[index].is_weight or not is_balanced
            else:  # no gradient was returned, but a fused kernel may have added it to a buffer of its own
                is_hidden = trained[index].is_weight and not (is_balanced or passes_straight_through)
            self._hides_in_backward |= is_hidden and (self._is_suspect or forward > 0 or backward > 0)
        # Gradients cost twice the forward. Any more, and part of the forward was not seen.
        is_excessive = not self.has_formula and backward > (2 + _FLOPS_TOLERANCE) * forward
        self._hides_in_backward |= is_excessive and (forward > 0 or bool(self._allocated))

    @property
    def hides_matmuls(self) -> bool:
        return self._is_checked and (self._hides_in_backward or self._hides_in_forward())

    def _hides_in_forward(self) -> bool:
        """Whether forward made a matrix that no op filled, while no op computed with one of its weights."""
        if self.has_formula or not self._is_suspect or not self._allocated:
            return False
        unused = [each for each in self._matrices.values() if not each.origins & self._computed_with]
        if any(each.is_weight for each in unused):
            # If a visible matmul read a raw kernel's result, that kernel only dequantized the weight.
            return not self._multiplied & RAW
        return bool(unused) and len(unused) == len(self._matrices)

    def _was_visibly_computed(self, gradient: object) -> bool:
        """Whether it came from a visible matmul, or from the incoming gradient with no raw kernel between."""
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
        """Whether an operand in backward may be one from forward: no new origin, and the same products.

        It may lack inputs, because a checkpoint or an offload hands back tensors of no known origin.
        """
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
