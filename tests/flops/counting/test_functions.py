"""Inside an `autograd.Function`: what backward computes again is recomputed, and what is hidden is named."""

from contextlib import nullcontext

import pytest
import torch
from torch import distributed
from torch.autograd import Function

from tests.support import zoo
from tests.support.counting import count

ROWS = WIDTH = 16  # equal, so that no matmul can be told from another by its size
FORWARD = 2 * ROWS * WIDTH * WIDTH


def raw(left, right):
    """As an extension multiplies: into memory that it asked torch for, and out of the dispatcher's sight."""
    result = torch.empty(len(left), right.shape[1])
    result.numpy()[:] = left.detach().float().numpy() @ right.detach().float().numpy()
    return result


def raw_copy(tensor):
    """An elementwise kernel."""
    (result := torch.empty(tensor.shape)).numpy()[:] = tensor.detach().numpy()
    return result


def inputs(trains=True):
    return torch.randn(ROWS, WIDTH, requires_grad=True), torch.nn.Parameter(torch.randn(WIDTH, WIDTH), trains)


def chunked_loss(scales_last=False, recomputes=True, chunks=(4, 4)):
    class ChunkedLoss(Function):
        @staticmethod
        def forward(ctx, x, weight):
            buffer, total = torch.empty(ROWS // chunks[0], WIDTH, dtype=torch.float64), 0
            logits = []
            for part in x.chunk(chunks[0]):
                total += torch.mm(part.double(), weight.double().T, out=buffer).logsumexp(1).sum()
                logits.append(buffer.clone())
            ctx.save_for_backward(x, weight, *(() if recomputes else (torch.cat(logits),)))
            return total.float()

        @staticmethod
        def backward(ctx, gradient):
            x, weight, *kept = ctx.saved_tensors
            early, late = (1, gradient) if scales_last else (gradient, 1)
            logits = (
                kept[0].float() if kept else torch.cat([(weight @ each.T).T for each in x.chunk(chunks[1])])
            )
            slopes = logits.softmax(1) * early
            return slopes @ weight * late, slopes.T @ x * late if ctx.needs_input_grad[1] else None

    return ChunkedLoss.apply


def offloaded():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("scales_last", [False, True])
@pytest.mark.parametrize("way", ["plain", "other chunks", "offloaded", "compiled"])
def test_a_chunked_loss_that_computes_its_logits_again(trains, scales_last, way):
    loss, (x, weight) = (
        chunked_loss(scales_last, chunks=(4, 2 if way == "other chunks" else 4)),
        inputs(trains),
    )
    loss = torch.compile(loss, backend="aot_eager") if way == "compiled" else loss
    with offloaded() if way == "offloaded" else nullcontext():
        figures = count(lambda: loss(x, weight).backward())
    assert (figures.model_flops, figures.recomputed_flops) == ((2 + trains) * FORWARD, FORWARD)
    assert figures.flops_exact


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("scales_last", [False, True])
def test_one_that_keeps_its_logits_recomputes_nothing(trains, scales_last):
    x, weight = inputs(trains)
    figures = count(lambda: chunked_loss(scales_last, recomputes=False)(x, weight).backward())
    assert (figures.model_flops, figures.recomputed_flops) == ((2 + trains) * FORWARD, 0)
    assert figures.flops_exact


@pytest.mark.parametrize("checkpoint", [zoo.reentrant, zoo.non_reentrant])
def test_a_chunked_loss_under_a_checkpoint_with_a_tied_weight(checkpoint):
    x, weight = inputs()
    figures = count(lambda: checkpoint(lambda x: chunked_loss()(x @ weight, weight), x).backward())
    assert (figures.model_flops, figures.recomputed_flops, figures.flops_exact) == (
        6 * FORWARD,
        3 * FORWARD,
        True,
    )


def test_two_layers_that_are_both_computed_again():
    class Block(Function):
        @staticmethod
        def forward(ctx, x, up, down):
            ctx.save_for_backward(x, up, down)
            return (x @ up).relu().mm(down).tanh()

        @staticmethod
        def backward(ctx, gradient):
            x, up, down = ctx.saved_tensors
            hidden = (x @ up).relu()
            gradient = gradient * (1 - hidden.mm(down).tanh().square())
            inner = gradient @ down.T * (hidden > 0)
            return inner @ up.T, x.T @ inner, hidden.T @ gradient

    (x, up), (_, down) = inputs(), inputs()
    figures = count(lambda: Block.apply(x, up, down).sum().backward())
    assert (figures.model_flops, figures.recomputed_flops, figures.flops_exact) == (
        6 * FORWARD,
        2 * FORWARD,
        True,
    )


def product(forward, input_gradient, weight_gradient, before=lambda gradient: gradient, after=lambda x: x):
    class Fused(Function):  # a name that says nothing
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return forward(x, weight.T.float())

        @staticmethod
        def backward(ctx, gradient):
            (x, weight), gradient = ctx.saved_tensors, before(gradient.contiguous())
            of_weight = weight_gradient(gradient.T, x) if ctx.needs_input_grad[1] else None
            return after(input_gradient(gradient, weight.float())), of_weight

    return Fused.apply


@pytest.fixture
def group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def reduced(tensor):
    distributed.all_reduce(tensor)
    return tensor


def gathered(tensor):
    distributed.all_gather([result := torch.empty_like(tensor)], tensor)
    return result


def accumulating(left, right):
    """As Megatron does: the gradient goes into a buffer of its own, and autograd gets none."""
    raw(left, right)


mm = torch.mm
HIDDEN = {
    "all": product(raw, raw, raw),
    "all, with a collective": product(raw, raw, raw, after=reduced),
    "all, with other ops": product(lambda x, w: raw(x, w) + x, raw, raw, torch.relu, torch.neg),
    "forward": product(raw, mm, mm),
    "backward": product(mm, raw, raw),
    "the input's gradient": product(mm, raw, mm, after=reduced),
    "the weight's gradient": product(mm, mm, raw),
    "the weight's gradient, accumulated": product(mm, mm, accumulating),
}


@pytest.mark.parametrize("weight_is", ["trained", "cast", "frozen"])
@pytest.mark.parametrize("hidden", HIDDEN)
def test_hidden_matmuls_are_named(hidden, weight_is, group):
    x, weight = inputs(weight_is != "frozen")
    given = weight.bfloat16() if weight_is == "cast" else weight
    figures = count(lambda: (HIDDEN[hidden](x, given) @ x.detach()).sum().backward())
    if weight_is == "frozen" and "weight's" in hidden:  # which is then not computed
        assert (figures.model_flops, figures.flops_exact) == (4 * FORWARD, True)
    else:
        assert (figures.flops_exact, figures.uncounted_ops) == (False, ("product.<locals>.Fused",))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hidden_forward_that_no_backward_follows_is_named(mode):
    x, weight = inputs(False)
    with mode():
        assert count(lambda: HIDDEN["all"](x, weight) @ x).uncounted_ops == ("product.<locals>.Fused",)


class GradientsInForward(Function):
    """As Liger's fused loss: backward only scales, with a raw kernel."""

    @staticmethod
    def forward(ctx, x, weight):
        logits = x @ weight.T
        logits.numpy()[:] *= 2
        ctx.gradients = logits @ weight, torch.zeros_like(weight).addmm_(logits.T, x)
        return logits.sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradients


class Lookup(Function):
    forward = staticmethod(lambda ctx, x, table: x + table[torch.arange(ROWS)])
    backward = staticmethod(
        lambda ctx, g: (g, torch.zeros(WIDTH, WIDTH).index_add_(0, torch.arange(ROWS), g))
    )


class Hook(Function):
    forward = staticmethod(lambda ctx, x, weight: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class Gate(Function):
    forward = staticmethod(lambda ctx, x, gate: raw_copy(x))
    backward = staticmethod(lambda ctx, gradient: (raw_copy(gradient), raw_copy(gradient)))


class Quantize(Function):
    """A vector quantizer, whose gradient passes straight through and leaves the codebook out."""

    forward = staticmethod(lambda ctx, x, codebook: codebook[(x @ codebook.T).argmax(1)])
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class MoEDispatch(Function):
    forward = staticmethod(lambda ctx, x: torch.empty_like(x).copy_(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


class DropConnect(Function):
    forward = staticmethod(lambda ctx, x, weight: x + weight * torch.empty_like(weight).bernoulli_())
    backward = staticmethod(
        lambda ctx, gradient: (gradient, gradient * torch.empty_like(gradient).bernoulli_())
    )


IN_SIGHT = {
    "a quantizer": (Quantize.apply, 1),
    "a copy that is named like a matmul": (lambda x, weight: MoEDispatch.apply(x), 0),
    "a random mask": (DropConnect.apply, 0),
    "a weight that a raw kernel dequantizes": (product(lambda x, w: x @ raw_copy(w), mm, mm), 3),
    "plain": (product(mm, mm, mm), 3),
    "a raw activation's gradient": (product(mm, mm, mm, before=raw_copy), 3),
    "a raw norm": (product(lambda x, w: raw_copy(x) @ w, mm, mm, after=raw_copy), 3),
    "sequence parallel": (product(lambda x, w: gathered(x) @ w, mm, mm, gathered, gathered), 3),
    "gradients in forward": (GradientsInForward.apply, 3),
    "an embedding": (Lookup.apply, 0),
    "a hook": (Hook.apply, 0),
    "a raw gate of activations": (lambda x, weight: Gate.apply(x, x.tanh()), 0),
}


@pytest.mark.parametrize("name", IN_SIGHT)
def test_a_function_that_hides_no_matmul_raises_no_alarm(name, group):
    (function, passes), (x, weight) = IN_SIGHT[name], inputs()
    figures = count(lambda: function(x @ weight, weight).sum().backward())
    assert (figures.model_flops, figures.recomputed_flops) == ((3 + passes) * FORWARD, 0)
    assert figures.flops_exact


def test_a_function_with_a_separate_context_and_a_decorator():
    class Fused(Function):
        @staticmethod
        @torch.autocast("cpu", enabled=False)
        def forward(x, weight):
            return raw(x, weight)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    assert count(lambda: Fused.apply(*inputs()).sum().backward()).uncounted_ops == (Fused.__qualname__,)


class RawBaseWithAdapter(Function):
    @staticmethod
    def forward(ctx, x, adapter, base):
        ctx.save_for_backward(x, adapter, base)
        return raw(x, base).addmm_(x, adapter)

    @staticmethod
    def backward(ctx, gradient):
        x, adapter, base = ctx.saved_tensors
        return raw(gradient, base.T).addmm_(gradient, adapter.T), x.T @ gradient, None


class RawGradientsInForward(Function):
    @staticmethod
    def forward(ctx, x, weight):
        logits = raw(x, weight / weight.abs().max())
        ctx.save_for_backward(raw(logits, weight.T), raw(x.T, logits))
        return logits.sum()

    @staticmethod
    def backward(ctx, gradient):
        return tuple(each * gradient for each in ctx.saved_tensors)


class BoxedGradients(Function):
    boxed_grads_call = True
    forward = staticmethod(lambda ctx, x, weight: x @ weight)
    backward = staticmethod(lambda ctx, gradients: (torch.empty(ROWS, WIDTH), torch.empty(WIDTH, WIDTH)))


@pytest.mark.parametrize("function", [RawBaseWithAdapter, RawGradientsInForward, BoxedGradients])
def test_hidden_matmuls_beside_visible_work_are_named(function):
    frozen = inputs(False)[1:] if function is RawBaseWithAdapter else ()
    figures = count(lambda: function.apply(*inputs(), *frozen).sum().backward())
    assert figures.uncounted_ops == (function.__name__,)


def test_a_product_of_a_saved_result_is_no_repeat():
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := (x @ x) @ (x @ x))
            return result

        @staticmethod
        def backward(ctx, gradient):
            (result,) = ctx.saved_tensors
            return gradient @ (result @ result)

    figures = count(lambda: Square.apply(inputs()[0]).sum().backward())
    assert (figures.model_flops, figures.recomputed_flops) == (5 * FORWARD, 0)


def test_a_backward_that_is_itself_differentiated_is_no_checkpoint():
    x, weight = inputs(False)
    figures = count(lambda: torch.autograd.grad(IN_SIGHT["plain"][0](x, weight).sum(), x, None, False, True))
    assert (figures.model_flops, figures.recomputed_flops) == (2 * FORWARD, 0)
