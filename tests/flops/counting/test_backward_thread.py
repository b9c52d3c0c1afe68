"""What goes wrong only when backward has a thread of its own. They mean most under `--device-thread`."""

import threading

import pytest
import torch
from torch import nn
from torch.autograd import Function

from mfu_meter import Meter, attach, register_op
from tests.support import zoo
from tests.support.counting import count
from tests.support.lin import FORWARD, LIN, layer, rows


def on_backward_thread(action):
    results = []
    (x := rows()).register_hook(lambda gradient: results.append(torch.enable_grad()(action)()))
    x.sum().backward()
    return results[0]


def test_the_option_moves_backward_to_another_thread(request):
    is_moved = on_backward_thread(threading.get_ident) != threading.get_ident()
    assert is_moved == request.config.getoption("--device-thread")


def align_node_numbers(offset):
    """Both threads number their nodes from zero, so in a new process the numbers are close."""

    def number():
        return rows().neg().grad_fn._sequence_nr()

    def advance(to):
        x = rows()
        while x.neg().grad_fn._sequence_nr() < to:
            pass

    target = max(number(), on_backward_thread(number)) + 8
    on_backward_thread(lambda: advance(target + offset))
    advance(target)


@torch.library.custom_op("thread_test::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


class Product(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class Layer(nn.Module):
    def forward(self, x, weight):
        return x.tanh() @ weight


@pytest.mark.parametrize("checkpoint", [zoo.reentrant, zoo.non_reentrant])
@pytest.mark.parametrize("part", ["compiled", "op", "function", "module"])
def test_a_part_that_has_its_own_count_inside_checkpointed_blocks(part, checkpoint):
    registered, call = {
        "compiled": (None, torch.compile(Layer(), backend="aot_eager")),
        "op": (product, Product.apply),
        "function": (Product, Product.apply),
        "module": (Layer, Layer()),
    }[part]
    if registered:
        register_op(registered, lambda args, kwargs, result: FORWARD, backward=2)
    plain = layer()

    def step():
        x = rows()
        for _ in range(6):
            x = plain(checkpoint(lambda x: plain(call(x, plain.weight)).tanh(), x))
        x.sum().backward()

    count(step)  # compiles
    for offset in range(-8, 9, 2):
        align_node_numbers(offset)
        figures = count(step, peak_flops=1e12)
        assert (figures.model_flops, figures.recomputed_flops) == (6 * 3 * LIN, 6 * 2 * FORWARD), offset
        assert figures.flops_exact


@pytest.mark.parametrize("way", ["Meter", "attach", "attach without optimizers"])
def test_updates_from_gradient_hooks(way):
    model = nn.Sequential(layer(), layer())
    optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()]
    for weight, optimizer in zip(model.parameters(), optimizers, strict=True):
        weight.register_post_accumulate_grad_hook(lambda weight, own=optimizer: own.step())
    with Meter(model) if way == "Meter" else attach(model, optimizers if way == "attach" else None) as meter:
        for _ in range(5):
            with meter.step(x := rows()) if way == "Meter" else torch.enable_grad():
                model(x if way == "Meter" else rows()).sum().backward()
            assert torch._C._len_torch_dispatch_stack() == 0
    figures = meter.snapshot()
    assert (figures.steps, figures.optimizer_steps, figures.model_flops) == (5, 5, 5 * 2 * LIN)


def test_a_backward_that_is_compiled_when_it_first_runs_is_booked_as_compile(clock):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def taking(seconds):
        return lambda graph, inputs: (clock.sleep(seconds), make_boxed_func(graph))[1]

    model = torch.compile(layer(), backend=aot_autograd(fw_compiler=taking(3), bw_compiler=taking(8)))
    figures = count(lambda: model(rows()).sum().backward(), steps=3)
    assert (figures.seconds["compile"], figures.counted_steps, figures.flops_exact) == (3 + 8, 1, True)
