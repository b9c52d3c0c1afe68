"""Single ops and small steps, against arithmetic."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mfu_meter.torch_glue import private
from tests.support import lin, zoo
from tests.support.counting import bits_of, count, differences, state_of

ATT = 3 * 2 * 2 * (2 * 32 * 32) * 8  # two matmuls over 2 heads of 32 x 32 pairs and width 8


def needing(*shape, **more):
    return torch.randn(*shape, requires_grad=True, **more)


def trained(forward, **options):
    return count(lambda: zoo.mean_square(forward()).backward(), **options)


@pytest.mark.parametrize(
    "product", [lambda x, w: x @ w.T, lambda x, w: torch.einsum("bi,oi->bo", x, w), F.linear]
)
def test_a_linear_layer_however_it_is_written(product):
    x, weight = lin.rows(), lin.layer().weight
    assert trained(lambda: product(x, weight)).model_flops == 196_608
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        assert count(mode()(lambda: product(x, weight))).model_flops == 65_536


@pytest.mark.parametrize(("backend", "again"), [(SDPBackend.MATH, 0), (SDPBackend.FLASH_ATTENTION, 32_768)])
def test_attention_on_each_backend(backend, again):
    q, k, v = (needing(1, 2, 32, 8) for _ in range(3))
    with sdpa_kernel(backend):
        figures = trained(lambda: F.scaled_dot_product_attention(q, k, v))
    assert (figures.model_flops, figures.recomputed_flops) == (ATT, again) and ATT == 196_608


@pytest.mark.parametrize(
    ("is_causal", "attention", "flops"),
    [(True, "full", ATT), (True, "causal", 98_304), (False, "causal", ATT)],
)
def test_causal_attention(is_causal, attention, flops):
    q, k, v = (needing(1, 2, 32, 8) for _ in range(3))

    def attend():
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    assert trained(attend, attention=attention).model_flops == flops
    assert trained(torch.compile(attend, backend="aot_eager"), attention=attention).model_flops == flops


@pytest.mark.parametrize("checkpoint", [zoo.reentrant, zoo.non_reentrant])
def test_checkpointed_layers(checkpoint):
    layers, x = nn.Sequential(lin.layer(), nn.Tanh(), lin.layer(), nn.Tanh()), lin.rows()
    figures = trained(lambda: checkpoint(layers, x))
    assert (figures.model_flops, figures.recomputed_flops) == (393_216, 131_072)


def test_a_frozen_layer_with_an_adapter():
    frozen, down, up, x = lin.layer().requires_grad_(False), needing(64, 4), needing(4, 64), lin.rows()
    assert trained(lambda: frozen(x) + x @ down @ up).model_flops == 2 * 65_536 + 3 * 2 * 4096 == 155_648


def test_a_depthwise_convolution():
    layer, x = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), needing(1, 8, 8, 8)
    assert trained(lambda: layer(x)).model_flops == 3 * 2 * 512 * 9 == 27_648


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_lstms_forward(mode):
    layer, x = nn.LSTM(8, 16), torch.randn(4, 2, 8)
    assert count(mode()(lambda: layer(x))).model_flops == 2 * 8 * 4 * 16 * (8 + 16) == 24_576


def test_muon_adds_nothing():
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch.optim.Muon")
    layer, x = lin.layer(), lin.rows()
    optimizer = torch.optim.Muon(layer.parameters())
    assert count(lambda: (layer(x).sum().backward(), optimizer.step())).model_flops == 196_608


def test_a_forward_that_reads_its_data():
    layer, x = lin.layer(), lin.rows()
    keep = torch.arange(8) < 4
    figures = trained(lambda: layer(x[keep.nonzero()[:, 0]]) * x.sum().item(), steps=3)
    assert figures.model_flops == 3 * lin.LIN / 2


def test_an_update_written_with_data():
    layer, x = lin.layer(), lin.rows()
    figures = count(lambda: (layer(x).sum().backward(), layer.weight.data.sub_(layer.weight.grad.data)))
    assert figures.model_flops == lin.LIN


def ones(*shape, **more):
    return torch.ones(*shape, **more)


FORWARDS = {
    "broadcast": (lambda: ones(3, 1, 4, 5) @ ones(2, 5, 6), 6 * 4 * 5 * 6),
    "matrix by vector": (lambda: ones(4, 5) @ ones(5), 4 * 5),
    "vector by matrix": (lambda: ones(4) @ ones(4, 5), 4 * 5),
    "dot": (lambda: ones(7) @ ones(7), 7),
    "out=": (lambda: torch.mm(ones(4, 5), ones(5, 6), out=ones(4, 6)), 4 * 5 * 6),
    "in place": (lambda: ones(4, 6).addmm_(ones(4, 5), ones(5, 6)), 4 * 5 * 6),
    "baddbmm": (lambda: ones(2, 4, 6).baddbmm(ones(2, 4, 5), ones(2, 5, 6)), 2 * 4 * 5 * 6),
    "addbmm": (lambda: ones(4, 6).addbmm(ones(2, 4, 5), ones(2, 5, 6)), 2 * 4 * 5 * 6),
    "tensordot": (lambda: torch.tensordot(ones(3, 4, 5), ones(4, 5, 6)), 3 * 20 * 6),
    "bilinear": (lambda: F.bilinear(ones(2, 3), ones(2, 4), ones(5, 3, 4)), 2 * 5 * 3 * 4),
    "complex": (lambda: ones(4, 5, dtype=torch.cfloat) @ ones(5, 6, dtype=torch.cfloat), 4 * 4 * 5 * 6),
    "sparse": (lambda: torch.sparse.mm(torch.eye(4).to_sparse(), ones(4, 6)), 4 * 6),
    "int8": (lambda: torch._int_mm(ones(32, 8, dtype=torch.int8), ones(8, 8, dtype=torch.int8)), 32 * 8 * 8),
    "no rows": (lambda: (ones(0, 5) @ ones(5, 6), ones(7) @ ones(7)), 7),
    "same padding": (lambda: F.conv1d(ones(1, 2, 9), ones(3, 2, 3), padding="same"), 9 * 3 * 2 * 3),
    "unbatched": (lambda: F.conv2d(ones(2, 5, 5), ones(3, 2, 3, 3)), 9 * 3 * 2 * 9),
    "dilated": (lambda: F.conv1d(ones(1, 2, 9), ones(3, 2, 3), dilation=2), 5 * 3 * 2 * 3),
    "rnn cell": (lambda: nn.GRUCell(3, 4)(ones(2, 3)), 2 * 3 * 4 * (3 + 4)),
    "projected lstm": (lambda: nn.LSTM(3, 4, proj_size=2)(ones(5, 1, 3)), 5 * (4 * 4 * (3 + 2) + 4 * 2)),
    "packed gru": (
        lambda: nn.GRU(3, 4)(nn.utils.rnn.pack_sequence([ones(5, 3), ones(2, 3)])),
        7 * 3 * 4 * (3 + 4),
    ),
    "self-attention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True).eval()(*[ones(1, 5, 8)] * 3),
        5 * 4 * 8 * 8 + 2 * 5 * 5 * 8,
    ),
    "grouped keys": (
        lambda: F.scaled_dot_product_attention(ones(1, 4, 3, 8), *[ones(1, 2, 5, 8)] * 2, enable_gqa=True),
        2 * 4 * 3 * 5 * 8,
    ),
    "vmap": (lambda: torch.vmap(torch.mv, (None, 0))(ones(4, 5), ones(3, 5)), 3 * 4 * 5),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FORWARDS)
def test_forward_multiply_adds(name, mode):
    forward, multiply_adds = FORWARDS[name]
    figures = count(mode()(forward))
    assert (figures.model_flops, figures.flops_exact) == (2 * multiply_adds, True)


def test_linear_cross_entropy():
    if not hasattr(F, "linear_cross_entropy"):
        pytest.skip("needs F.linear_cross_entropy")
    x, weight, target = lin.rows(), lin.layer().weight, torch.zeros(8, dtype=torch.long)
    assert count(lambda: F.linear_cross_entropy(x, weight, target).backward()).model_flops == lin.LIN


def test_each_op_is_booked_in_the_precision_that_it_ran_in():
    layer, x = lin.layer(), lin.rows()

    def forward():
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(layer(x))
        return layer(hidden.float())

    assert trained(forward).flops_by_precision == {"bf16": 2 * lin.LIN, "fp32": lin.LIN}


@torch.library.custom_op("ops_test::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def _slope(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()), x, torch.rand_like(function(x)))[0]


def _under(autocast, mode, function):
    return torch.autocast("cpu", enabled=autocast)(mode()(function))


# Each of these gives other bits under a dispatch mode that only calls the op.
DELICATE = {
    "custom op": _under(True, torch.no_grad, square),
    "einsum": _under(True, torch.inference_mode, lambda x: torch.einsum("ij,jk", x, x)),
    "bilinear": _under(True, torch.no_grad, lambda x: F.bilinear(x, x, x.expand(3, 6, 6))),
    "complex pinv": lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
    "hfft": _under(False, torch.inference_mode, lambda x: torch.fft.hfft(torch.complex(x, x.T))),
    "prod": _slope(lambda x: x.prod(1)),
    "cumprod": _slope(lambda x: torch.complex(x, x.T).cumprod(1)),
    "masked_fill": _slope(lambda x: x.repeat(9, 9).masked_fill(x.repeat(9, 9) > 0, x[0, 0])),
}


@pytest.mark.parametrize("name", DELICATE)
def test_kernels_that_a_dispatch_mode_would_change(name):
    results = []

    def step():
        torch.manual_seed(0)
        results.append(bits_of(DELICATE[name](torch.randn(6, 6))))

    step()
    count(step)
    assert results[0] == results[1]


def test_a_moved_dispatcher_costs_a_warning_and_not_the_step(monkeypatch, warnings):
    monkeypatch.delattr(private, "enable_keys")
    layer, x = lin.layer(), lin.rows()
    figures = trained(lambda: layer(x), strict=False)
    assert (figures.model_flops, figures.errors, len(warnings())) == (lin.LIN, 1, 1)


def test_counting_goes_on_after_a_gradient_that_is_hidden_from_it():
    layer, x = lin.layer(), lin.rows()
    assert trained(lambda: layer(x).prod(1)).model_flops == lin.LIN


def random_layer(draw, rows, width, length):
    """A layer on [rows, width, length], its output's width and length, and the multiply-adds with weights."""
    kind, out = draw.choice(["linear", "conv", "transposed", "norm"]), 2 * draw.randint(1, 4)
    size, stride, groups = draw.randint(1, min(3, length)), draw.randint(1, 2), draw.choice([1, 2])
    if kind == "linear":
        return nn.Linear(length, out), width, out, rows * width * length * out
    if kind == "conv":
        positions = (length - size) // stride + 1
        layer = nn.Conv1d(width, out, size, stride, groups=groups)
        return layer, out, positions, rows * positions * out * width // groups * size
    if kind == "transposed":
        layer = nn.ConvTranspose1d(width, out, size, stride, groups=groups)
        return layer, out, (length - 1) * stride + size, rows * length * width * out // groups * size
    return nn.BatchNorm1d(width), width, length, 0


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return zoo.non_reentrant(super().forward, x)


@pytest.mark.parametrize("seed", range(40))
def test_random_models_against_a_count_made_while_building_them(seed):
    def run(metered):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        rows, width, length = draw.randint(2, 4), 2 * draw.randint(1, 4), draw.randint(4, 12)
        x = torch.randn(rows, width, length, requires_grad=draw.random() < 0.5)
        model, flops, again, flows = nn.Sequential(), 0, 0, x.requires_grad
        for _ in range(draw.randint(1, 6)):
            layer, width, length, multiply_adds = random_layer(draw, rows, width, length)
            learns, wrapper = draw.random() < 0.7, draw.choice([nn.Sequential, Checkpointed])
            model.append(wrapper(layer.requires_grad_(learns), nn.Dropout(0.2), nn.Tanh()))
            flops += 2 * multiply_adds * (1 + flows + learns)
            flows |= learns
            again += 2 * multiply_adds * (flows and wrapper is Checkpointed)
        head, losses = needing(length, 2), []
        flops += 2 * rows * width * length * 2 * (2 + flows)

        def step():
            with torch.autocast("cpu", enabled=seed % 2 == 1):
                losses.append(zoo.mean_square(model(x) @ head))
            losses[0].backward()

        if metered:
            figures = count(step, x, model)
            assert (figures.model_flops, figures.recomputed_flops) == (flops, again)
        else:
            step()
        return state_of(model, losses)

    assert differences(run(metered=False), run(metered=True)) == []


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("input_trains", "weight_trains", "passes"), [(True, True, 3), (False, True, 2), (True, False, 2)]
)
def test_a_linear_layer_on_a_nested_tensor_is_one_op_each_way(input_trains, weight_trains, passes):
    layer = torch.nn.Linear(64, 16).requires_grad_(weight_trains)
    rows = torch.nested.nested_tensor([torch.ones(10, 64), torch.ones(22, 64)], requires_grad=input_trains)
    snapshot = count(lambda: layer(rows).to_padded_tensor(0).sum().backward())
    assert (snapshot.model_flops, snapshot.flops_exact) == (passes * 2 * (10 + 22) * 64 * 16, True)


def test_a_linear_layer_into_a_given_tensor():
    rows, weight, out = torch.ones(8, 64), torch.ones(16, 64), torch.empty(8, 16)
    assert count(lambda: torch.ops.aten.linear.out(rows, weight, out=out)).model_flops == 2 * 8 * 64 * 16


def test_a_devices_own_linear_kernel_runs_and_is_priced():
    """As on Apple's GPUs. The CPU plays one here."""
    calls, library = [], torch.library.Library("aten", "IMPL")
    private.has_device_kernel.cache_clear()
    try:
        library.impl("linear", lambda rows, weight, bias=None: calls.append(1) or torch.ones(8, 16), "CPU")
        with torch.inference_mode():
            snapshot = count(
                lambda: torch.nn.functional.linear(torch.ones(8, 64), torch.ones(16, 64)), peak_flops=1e12
            )
    finally:
        library._destroy()
        private.has_device_kernel.cache_clear()
    assert (calls, snapshot.model_flops) == ([1], 2 * 8 * 64 * 16)
