"""Plain arithmetic runs past the counter's passthrough, and must still give what it gives with no meter."""

import pytest
import torch
from torch.autograd import forward_ad

from mfu_meter.flops.counting import op_counter, plain_attention
from mfu_meter.flops.counting.count import Depth
from mfu_meter.flops.counting.step_counter import StepCounter
from mfu_meter.flops.formulas import blind_spots
from mfu_meter.flops.formulas.registry import FORMULAS
from mfu_meter.flops.models import Models

CALLS = {
    **{
        name: lambda x, name=name: getattr(x, name)()
        for name in ["neg", "sqrt", "rsqrt", "exp", "sum", "mean"]
    },
    **{name: lambda x, name=name: getattr(x, name)(x[0]) for name in ["add", "sub", "mul", "div", "pow"]},
    **{name: lambda x, name=name: getattr(x, name)(x.flip(0)) for name in ["add_", "mul_", "div_"]},
    **{
        name: lambda x, name=name: getattr(torch.nn.functional, name)(x.imag)
        for name in ["relu", "gelu", "silu"]
    },
    "cat": lambda x: torch.cat([x, x * 2]),
}


def results(call):
    """On a lazy conjugate, whose imaginary part is a lazy negative, and with forward-mode AD's lazy zeros."""
    torch.manual_seed(0)
    weight = torch.randn(4, 4, dtype=torch.complex64, requires_grad=True)
    with torch.autocast("cpu"):
        output = call((weight * 1).conj())
    output.abs().sum().backward()
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(weight.detach().clone(), torch.ones_like(weight))
        tangent = forward_ad.unpack_dual(call(dual.conj()) * weight.detach().sum()).tangent
    return output, weight.grad, tangent


def test_none_of_them_has_flops_or_is_left_out_here():
    names = {f"aten::{name}" for name in CALLS}
    assert names == op_counter._PLAIN_ARITHMETIC
    assert names.isdisjoint({*FORMULAS, *plain_attention.OPS}) and not any(map(blind_spots.is_suspect, names))


@pytest.mark.parametrize("depth", [Depth.OPS, Depth.BYTES])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_the_same(name, depth):
    counter = StepCounter("full", Models([]), depth, lambda: True)
    counter.start()
    try:
        counted = results(CALLS[name])
    finally:
        counter.stop()
    assert counter.ops and not counter.failures
    torch.testing.assert_close(counted, results(CALLS[name]), rtol=0, atol=0)
