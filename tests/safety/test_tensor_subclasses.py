"""Torch's `Tensor` constructor cannot make a subclass's instance under a dispatch mode, but a counted step must."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.bias import causal_lower_right

from mfu_meter import Meter
from tests.support.installed import differences_from, installed


class Plain(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    def __new__(cls, values, tag):
        return super().__new__(cls, values)


class Explicit(torch.Tensor):
    def __new__(cls, values):
        return torch.Tensor.__new__(cls, values)


class Boxes(torch.Tensor):
    @classmethod
    def of(cls, values):
        return torch.Tensor.__new__(cls, values)


class MakesOneInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Plain([2.0]).as_subclass(torch.Tensor)


def biased(x):
    return F.scaled_dot_product_attention(
        x[None, None, :2], x[None, None], x[None, None], causal_lower_right(2, 4)
    )


USES = {
    "of a tensor": lambda x: Plain(x) * 2,
    "of a list": lambda x: x * Plain([1.0, 2, 3, 4]),
    "through super": lambda x: x * Tagged(x.detach(), "tag"),
    "through Tensor": lambda x: x * Explicit(x.detach()),
    "in a classmethod": lambda x: x * Boxes.of(x.detach()),
    "in a function": lambda x: x * torch.Tensor.__new__(Plain, x.detach()),
    "no subclass": lambda x: x * torch.Tensor([3.0]),
    "CausalBias": biased,
    "in backward": MakesOneInBackward.apply,
}


def gradients(use, *, enabled, steps=1):
    weight = torch.arange(16.0).view(4, 4).div(16).requires_grad_()
    with Meter(peak_flops=1e12, enabled=enabled) as meter:
        for _ in range(steps):
            with meter.step():
                use(weight @ weight).sum().backward()
    return weight.grad, meter.snapshot()


@pytest.mark.parametrize("name", USES)
def test_a_counted_step_runs_as_an_unmetered_one(name):
    expected, _ = gradients(USES[name], enabled=False)
    before = installed()
    gradient, figures = gradients(USES[name], enabled=True)
    attention = (name == "CausalBias") * 2 * 2 * 4 * (4 + 4)
    assert torch.equal(gradient, expected)
    assert (figures.model_flops, figures.errors) == (3 * (2 * 4**3 + attention), 0)
    assert differences_from(before) == [] and "__new__" not in vars(torch.Tensor)


@pytest.mark.parametrize("name", USES)
def test_a_compiled_function_makes_the_same_graphs(name):
    if name == "of a tensor" and torch.__version__ < (2, 13):
        pytest.skip("this torch cannot compile it, with or without a meter")
    results = []
    for enabled in (False, True):
        torch.compiler.reset()
        counter = CompileCounter()
        gradient, _ = gradients(torch.compile(USES[name], backend=counter), enabled=enabled, steps=4)
        results.append((gradient.tolist(), counter.frame_count, counter.op_count))
    torch.compiler.reset()
    assert results[0] == results[1]
