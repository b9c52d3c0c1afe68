"""The kernels that count matmuls, and those that hide the dispatch mode, change nothing and harm no thread."""

import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from mfu_meter import Meter
from mfu_meter.flops.counting import kernels
from tests.support.counting import count
from tests.support.lin import LIN, layer, rows


def with_tangent(norm):
    model, x = nn.Sequential(nn.Linear(8, 8), norm), torch.randn(4, 6, 8)
    with forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))
    return torch.autograd.grad((value - tangent.detach()).square().mean(), model[0].weight)[0]


def eigenvectors_gradient():
    matrix = torch.randn(5, 5, requires_grad=True)
    return torch.autograd.grad(torch.linalg.eig(matrix)[1].abs().sum(), matrix)[0]


SENSITIVE = {
    "a broadcast left operand": lambda: torch.randn(1, 33, 700) @ torch.randn(8, 700, 5, requires_grad=True),
    "a broadcast right operand": lambda: torch.randn(8, 33, 700, requires_grad=True) @ torch.randn(1, 700, 5),
    "pinv": torch.autocast("cpu", torch.bfloat16)(lambda: torch.linalg.pinv(torch.randn(16, 16))),
    "svdvals": lambda: torch.linalg.svdvals(torch.randn(64, 64)),
    "eigvalsh": lambda: torch.linalg.eigvalsh(torch.randn(64, 64)),
    "a nuclear norm": lambda: torch.linalg.matrix_norm(torch.randn(64, 64), "nuc"),
    "eig's gradient": eigenvectors_gradient,
    "LayerNorm's tangent": lambda: with_tangent(nn.LayerNorm(8)),
    "BatchNorm's tangent": lambda: with_tangent(nn.BatchNorm1d(6)),
    "GroupNorm's tangent": lambda: with_tangent(nn.GroupNorm(2, 6)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SENSITIVE)
def test_ops_that_differ_under_a_dispatch_mode_are_the_same_in_a_deep_count(name):
    results = []
    for is_metered in (False, True):
        torch.manual_seed(0)
        with Meter(peak_flops=1e12, enabled=is_metered) as meter, meter.step():
            results.append(SENSITIVE[name]())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_matmul_that_is_hidden_from_the_mode_is_counted():
    assert count(SENSITIVE["a broadcast left operand"]).model_flops == 2 * 8 * 33 * 700 * 5


def train(meter, model, steps):
    for _ in range(steps):
        with meter.step(x := rows()):
            model(x).sum().backward()


def test_steady_steps_run_without_the_kernels(clock):
    with Meter(model := layer(), peak_flops=1e12) as meter:
        train(meter, model, 1)
        has_kernels = [bool(kernels.ops) for _ in range(1000) if not train(meter, model, 1)]
    assert all(has_kernels[:40]) and sum(has_kernels[200:]) < 20 and not kernels.ops


def test_a_thread_that_multiplies_beside_training_is_neither_harmed_nor_counted():
    def multiply():
        while not stop.is_set():
            products.append((square @ square).sum().item())

    stop, products, square = threading.Event(), [], torch.ones(4, 4)
    (thread := threading.Thread(target=multiply)).start()
    try:
        for _ in range(20):
            with Meter(model := layer(), peak_flops=1e12, memory_bandwidth=1e11) as meter:
                train(meter, model, 3)
            assert meter.snapshot().model_flops == 3 * LIN
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    for _ in range(kernels._MOST_IDLE_CALLS + 1):
        square @ square  # with that thread gone, one of these takes the kernels off
    assert set(products) == {64} and not kernels.ops


def test_a_functions_repeated_forward_is_found_in_a_count_that_adds_the_kernels_again(clock):
    class Repeating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return (x @ weight.T).square().sum()

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            outer = 2 * gradient * (x @ weight.T)
            return outer @ weight, outer.T @ x

    with Meter(model := layer(), peak_flops=1e12) as meter:
        for size in [8] * 200 + [16]:
            with meter.step(x := rows(size)):
                Repeating.apply(x, model.weight).backward()
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (202 * LIN, True)
