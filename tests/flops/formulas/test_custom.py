"""What the counter cannot see is named, and `register_op` gives it a formula."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mfu_meter import Meter, register_op
from tests.support import lin, zoo
from tests.support.compiling import Backend
from tests.support.counting import count


def raw(left, right):
    """A matmul that the dispatcher never sees."""
    return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())


def define(name, backward):
    @torch.library.custom_op(f"custom_test::{name}", mutates_args=())
    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return raw(x, weight)

    product.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[1]))
    product.register_autograd(
        lambda ctx, gradient: backward(gradient, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return product


@torch.library.custom_op("custom_test::gradients", mutates_args=())
def gradients(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    return [raw(gradient, weight.T), raw(x.T, gradient)]


gradients.register_fake(lambda gradient, x, weight: [torch.empty_like(x), torch.empty_like(weight)])
visible = define("visible", lambda gradient, x, weight: (gradient @ weight.T, x.T @ gradient))
fused = define("fused", lambda *saved: tuple(gradients(*saved)))
reusing = define("reusing", lambda gradient, x, weight: (reusing(gradient, weight.T), reusing(x.T, gradient)))


class RawKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return raw(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = (tensor.detach().numpy() for tensor in ctx.saved_tensors)
        return torch.from_numpy(gradient.numpy() @ weight.T), torch.from_numpy(x.T @ gradient.numpy())


class RawLayer(nn.Module):
    def forward(self, x, weight):
        return RawKernel.apply(x, weight)


def formula(args, kwargs, result):
    return 2 * result.numel() * args[0].shape[1]


def train(product, steps=1, compiled=False, **options):
    x, layer = lin.rows(), lin.layer()

    def forward():
        return layer(product(x, layer.weight)).tanh()

    forward = torch.compile(forward, backend="aot_eager") if compiled else forward
    return count(lambda: forward().sum().backward(), x, layer, steps, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_opaque_op_is_named_once(compiled, warnings):
    figures = train(visible, steps=50, compiled=compiled)
    assert figures.uncounted_ops == ("custom_test::visible",) and not figures.flops_exact
    assert len(warnings()) == 1 and "custom_test::visible" in warnings()[0] and "register_op" in warnings()[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("product", "backward"),
    [(visible, None), (visible, 2), (reusing, None), (fused, 2), (fused, lambda *call: 2 * formula(*call))],
)
def test_a_registered_op_is_exact(product, backward, compiled, warnings):
    register_op(product, formula, backward=backward)
    figures = train(product, compiled=compiled)
    assert (figures.model_flops, figures.flops_exact, warnings()) == (2 * lin.LIN, True, [])


def test_an_opaque_backward_is_still_named():
    register_op("custom_test::fused", formula)
    assert train(fused).uncounted_ops == ("custom_test::gradients",)


@pytest.mark.parametrize(
    "name",
    [
        "custom_test::visible",
        "custom_test.visible",
        torch.ops.custom_test.visible,
        torch.ops.custom_test.visible.default,
    ],
    ids=str,
)
def test_ways_to_name_an_op(name):
    register_op(name, formula)
    assert train(visible).model_flops == 2 * lin.LIN


@pytest.mark.parametrize("checkpoint", [zoo.reentrant, zoo.non_reentrant])
@pytest.mark.parametrize(
    ("op", "product"), [(fused, fused), (RawKernel, RawKernel.apply), (RawLayer, RawLayer())]
)
def test_a_registered_op_under_a_checkpoint(op, product, checkpoint):
    register_op(op, formula, backward=2)
    figures = train(lambda x, weight: checkpoint(lambda x: product(x, weight).tanh(), x))
    assert (figures.model_flops, figures.recomputed_flops) == (2 * lin.LIN, lin.FORWARD)
    assert figures.flops_exact


def test_a_raw_kernel_is_named_by_its_function():
    assert train(RawKernel.apply).uncounted_ops == ("RawKernel",)


@pytest.mark.parametrize(("op", "product"), [(RawKernel, RawKernel.apply), (RawLayer, RawLayer())])
def test_a_registered_class_is_exact(op, product):
    register_op(op, formula, backward=2)
    figures = train(product, steps=3)
    assert (figures.model_flops, figures.flops_exact) == (3 * 2 * lin.LIN, True)


def test_a_formula_replaces_what_is_visible_inside_its_class():
    class Dense(nn.Module):
        def forward(self, x, weight):
            return x @ weight

    register_op(Dense, lambda *call: 1000, backward=2)
    assert train(Dense()).model_flops == lin.LIN + 3000


def test_a_registered_class_adds_no_graph():
    def graphs_and_runs(metered):
        torch.compiler.reset()
        backend = Backend()
        model = torch.compile(nn.Sequential(lin.layer(), nn.Tanh()), backend=backend, fullgraph=True)
        with Meter(model, enabled=metered) as meter:
            for _ in range(3):
                with meter.step():
                    model(lin.rows()).sum().backward()
        return backend.graphs, backend.runs

    register_op(nn.Tanh, lambda *call: 0)
    assert graphs_and_runs(True) == graphs_and_runs(False) == (1, 3)


def test_registering_in_mid_run_counts_again():
    x, layer = lin.rows(), lin.layer()
    with Meter(layer) as meter:
        for index in range(16):
            if index == 4:
                register_op(visible, formula)
            if index == 10:
                before = meter.snapshot().model_flops
            with meter.step(x):
                visible(x, layer.weight).sum().backward()
    assert meter.snapshot().model_flops - before == 6 * lin.LIN


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("broken", [lambda *call: 1 / 0, lambda *call: -1, lambda *call: "many"])
def test_a_formula_that_fails_costs_a_warning_and_not_the_step(broken, compiled, warnings):
    register_op(visible, broken)
    figures = train(visible, steps=5, compiled=compiled, strict=False)
    assert (figures.steps, figures.flops_exact) == (5, False) and figures.errors >= 1
    assert len([text for text in warnings() if "failed while pricing custom_test::visible" in text]) == 1


def test_a_formula_that_multiplies_is_not_counted():
    register_op(visible, lambda args, kwargs, result: 2 * (args[0] @ args[1]).numel() * 64)
    assert train(visible).model_flops == train(visible, compiled=True).model_flops == 2 * lin.LIN


def test_profiler_marks_and_plain_functions_are_not_suspects():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def product(x, weight):
        with torch.profiler.record_function("mark"):
            return Reverse.apply(x)

    assert train(product).flops_exact


@pytest.fixture
def kernel_class(monkeypatch):
    """A stand-in for Triton's, since a launch needs a GPU."""

    class JITFunction:
        def __init__(self, name, src):
            self.__name__, self.src = name, src

        def run(self, *args, **kwargs):
            return kwargs

    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
    return JITFunction


def test_triton_kernels_that_call_dot_are_named(kernel_class):
    kernels = kernel_class("gemm", "acc += tl.dot(a, b)"), kernel_class("norm", "y = tl.sum(x * x)")
    original, launches = kernel_class.run, []
    figures = train(lambda x, weight: (launches.extend(each.run(kernel=3) for each in kernels), x)[1])
    assert figures.uncounted_ops == ("gemm (Triton)",)
    assert launches == [{"kernel": 3}] * 2 and kernel_class.run is original


def test_a_triton_kernel_inside_a_registered_op_is_that_ops(kernel_class):
    @torch.library.custom_op("custom_test::launching", mutates_args=())
    def launching(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        kernel_class("gemm", "tl.dot(a, b)").run()
        return raw(x, weight)

    register_op(launching, formula)
    figures = count(lambda: launching(torch.ones(8, 64), torch.ones(64, 64)))
    assert (figures.model_flops, figures.flops_exact) == (lin.FORWARD, True)


def test_a_triton_kernel_that_cannot_be_read_is_launched_all_the_same(kernel_class, warnings):
    class Unreadable(kernel_class):
        src = property(lambda self: 1 / 0, lambda self, value: None)

    launches = []
    figures = train(lambda x, weight: (launches.append(Unreadable("k", "").run(n=1)), x)[1], strict=False)
    assert (launches, figures.flops_exact, figures.errors) == ([{"n": 1}], False, 1)


def test_a_registered_op_without_gradients_has_no_backward():
    class Marker(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * 1)

    def product(x, weight):
        marked = Marker.apply(x)
        with torch.no_grad():
            fused(x, weight)
        return marked

    register_op(fused, formula, backward=2)
    assert train(product).model_flops == lin.LIN + lin.FORWARD


def test_steps_with_nothing_to_count_give_one_warning(warnings):
    figures = count(lambda: raw(torch.ones(8, 64), torch.ones(64, 64)), steps=100)
    assert (figures.steps, figures.model_flops, figures.mfu) == (100, None, None)
    assert len(warnings()) == 1 and "flops_per_step" in warnings()[0]


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "advice"),
    [
        (("fused", formula), {}, ValueError, "namespace::name"),
        ((len, formula), {}, ValueError, "namespace::name"),
        (("a::b", 100), {}, TypeError, "not a function"),
        (("a::b", formula), {"backward": "twice"}, TypeError, "2 means twice"),
    ],
)
def test_mistakes_are_refused_with_the_fix(arguments, keywords, error, advice):
    with pytest.raises(error, match=advice):
        register_op(*arguments, **keywords)


@pytest.mark.parametrize("passes", [0, 1, 2])
def test_a_backward_that_runs_no_op_still_gets_its_formula(passes):
    """As when a raw kernel writes the gradient in place."""

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def step():
        y = InPlace.apply(torch.ones(4, 4, requires_grad=True))
        for _ in range(passes):
            y.backward(torch.ones(4, 4), retain_graph=True)

    register_op(InPlace, lambda args, kwargs, result: 100, backward=2)
    assert count(step).model_flops == 100 + passes * 200
