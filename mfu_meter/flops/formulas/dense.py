"""The FLOPs of one matmul, convolution or RNN op. fvcore's handles give multiply-adds, at 2 FLOPs each."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mfu_meter.flops.formulas.registry import Call, OpFlops, register_formula, values_of

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # importing fvcore.nn calls the deprecated torch.jit.script
    from fvcore.nn import FlopCountAnalysis as FlopCountAnalysis
    from fvcore.nn import jit_handles


class _ShapeOnlyValue:
    """Stands in for a traced value, of which fvcore's handles read only the shape."""

    def __init__(self, *shape: int) -> None:
        self._shape = [int(size) for size in shape]

    def isCompleteTensor(self) -> bool:
        return True

    def type(self) -> _ShapeOnlyValue:
        return self

    def sizes(self) -> list[int]:
        return self._shape


def _product(left: Tensor, right: Tensor) -> OpFlops:
    """[batch,] rows x inner, times [batch,] inner x columns. A vector is one row, or one column."""
    columns = right.shape[-1] if right.dim() > 1 else 1
    if left.layout != torch.strided:
        flops = 2 * _stored(left) * columns
    elif right.layout != torch.strided:
        flops = 2 * _stored(right) * left.shape[-2]
    elif left.dim() == 3:
        flops = 2 * jit_handles.bmm_flop_jit(
            [_ShapeOnlyValue(*left.shape), _ShapeOnlyValue(*right.shape)], []
        )
    else:
        inner = left.shape[-1]
        flops = 2 * jit_handles.matmul_flop_jit(
            [_ShapeOnlyValue(*left.shape), _ShapeOnlyValue(inner, columns)], []
        )
    return OpFlops(flops * _real_products(left), left, ragged=left.layout != right.layout)


def _stored(sparse: Tensor) -> int:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values().numel()


def _real_products(operand: Tensor) -> int:
    """How many real multiply-adds one product of two elements takes."""
    if operand.is_complex():
        return 4
    return 2 if str(operand.dtype).endswith("_x2") else 1  # fp4 packs two values to an element


@register_formula("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
def _matmul(call: Call) -> OpFlops:
    return _product(*call.args[:2])


@register_formula("addmm", "addmm_", "_addmm_activation", "_sparse_addmm", "addmv", "addmv_")
@register_formula("baddbmm", "baddbmm_", "addbmm", "addbmm_")
def _matmul_plus_bias(call: Call) -> OpFlops:
    return _product(*call.args[1:3])


@register_formula("_foreach_mm")
def _many_matmuls(call: Call) -> OpFlops:
    pairs = zip(*call.args[:2], strict=True)
    return OpFlops(sum(_product(left, right).flops for left, right in pairs), call.args[0][0])


def _linear_passes(source: Tensor, weight: Tensor, passes: int) -> OpFlops:
    outputs = math.prod(weight.shape[:-1])
    return OpFlops(
        passes * 2 * source.numel() * outputs * _real_products(source), source, ragged=source.is_nested
    )


@register_formula("linear")
def _linear(call: Call) -> OpFlops:
    """It is one op only where it has a kernel of its own: on Apple's GPUs, for nested tensors, and with `out=`."""
    return _linear_passes(call.args[0], call.args[1], passes=1)


@register_formula("linear_backward", "mkldnn_linear_backward")
def _linear_backward(call: Call) -> OpFlops:
    """The input's gradient and the weight's each cost what forward did."""
    source, _, weight, wanted = call.args[:4]
    return _linear_passes(source, weight, passes=sum(wanted[:2]))


@register_formula(
    "_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu", "mkldnn_linear"
)
@register_formula(
    "_weight_int4pack_mm_with_scales_and_zeros", "_dyn_quant_matmul_4bit", "_mixed_dtypes_linear"
)
@register_formula("mkl::_mkl_linear", "mkldnn::_linear_pointwise")
def _packed_linear(call: Call) -> OpFlops:
    return OpFlops(2 * call.args[0].numel() * call.result.shape[-1], call.args[0])


@register_formula(
    "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "transformers::grouped_mm_fallback"
)
def _grouped_matmul(call: Call) -> OpFlops:
    """One dimension is cut into groups at `offs`. What lies past the last offset is never computed."""
    left, right = call.args[:2]
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    flops = 2 * rows * inner * columns * _real_products(left)
    if left.dim() == right.dim() == 3:
        return OpFlops(flops * left.shape[0], left)
    cut = rows if right.dim() == 3 else columns if left.dim() == 3 else inner
    offsets = values_of(call.get("offs"))
    if offsets and offsets[-1] < cut:
        return OpFlops(flops * offsets[-1] // cut, left, ragged=True)
    return OpFlops(flops, left)


@register_formula("transformers::grouped_mm_fallback_backward")
def _grouped_matmul_backward(call: Call) -> OpFlops:
    """One op makes both gradients, and each costs what forward did."""
    forward = _grouped_matmul(call)
    return replace(forward, flops=2 * forward.flops)


@register_formula("_trilinear")
def _trilinear(call: Call) -> OpFlops:
    """`nn.Bilinear` and its gradients: one multiply-add for each point of the three broadcast operands."""
    shapes = [list(tensor.shape) for tensor in call.args[:3]]
    for shape, missing in zip(shapes, call.args[3:6], strict=True):
        for position in sorted(missing):
            shape.insert(position, 1)
    return OpFlops(2 * math.prod(map(max, zip(*shapes, strict=True))), call.args[0])


@register_formula("_euclidean_dist")
def _pairwise_distance(call: Call) -> OpFlops:
    return OpFlops(2 * call.result.numel() * call.args[0].shape[-1], call.args[0])


def _convolution_flops(source: Tensor, weight: Tensor, output: Tensor, transposed: object) -> int:
    shapes = (list(map(int, tensor.shape)) for tensor in (source, weight, output))
    return int(2 * jit_handles.conv_flop_count(*shapes, transposed=bool(transposed))) * _real_products(source)


@register_formula(
    "convolution", "_convolution", "convolution_overrideable", "cudnn_convolution", "miopen_convolution"
)
@register_formula("mkldnn_convolution", "mkldnn::_convolution_pointwise")
def _convolution(call: Call) -> OpFlops:
    source, weight = call.args[:2]
    return OpFlops(_convolution_flops(source, weight, call.result, call.get("transposed")), source, "conv")


@register_formula("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(call: Call) -> OpFlops:
    """The input's gradient and the weight's each cost what forward did."""
    gradient, source, weight = call.args[:3]
    wanted = sum(call.get("output_mask")[:2])  # the third entry is the bias, whose gradient is only a sum
    return OpFlops(
        wanted * _convolution_flops(source, weight, gradient, call.get("transposed")), source, "conv"
    )


@register_formula("conv_tbc")
def _time_major_convolution(call: Call) -> OpFlops:
    return OpFlops(2 * math.prod(call.result.shape[:2]) * call.args[1].numel(), call.args[0])


def _recurrent(source: Tensor, weights: Sequence[Tensor], passes: int) -> OpFlops:
    """Each position is multiplied by each weight matrix once a pass, whatever the cell, depth or direction.

    A source of two dimensions is a packed sequence, whose size depends on the lengths in it.
    """
    positions = math.prod(source.shape[:-1])
    matrices = sum(weight.numel() for weight in weights if weight.dim() == 2)
    return OpFlops(passes * 2 * positions * matrices, source, "rnn", ragged=source.dim() == 2)


@register_formula("mkldnn_rnn_layer")
def _onednn_rnn(call: Call) -> OpFlops:
    return _recurrent(call.args[0], call.args[1:3], 1)


@register_formula("mkldnn_rnn_layer_backward")
def _onednn_rnn_backward(call: Call) -> OpFlops:
    return _recurrent(call.args[0], call.args[1:3], 2)


@register_formula("_cudnn_rnn", "miopen_rnn", "_lstm_mps")
def _fused_rnn(call: Call) -> OpFlops:
    return _recurrent(call.get("input"), call.get("weight", "params"), 1)


@register_formula("_cudnn_rnn_backward", "miopen_rnn_backward", "lstm_mps_backward")
def _fused_rnn_backward(call: Call) -> OpFlops:
    mask = call.get("output_mask")
    # The mask is for (input, hidden state, cell state, weights). The weights' gradient is a kernel of its own.
    weights_too = mask is None or mask[3]
    return _recurrent(call.get("input"), call.get("weight", "params"), 1 + weights_too)
