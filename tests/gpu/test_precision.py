"""cuDNN's ops, TF32 and fp8: their counts, and the peak that each is held against."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from mfu_meter import Meter, lookup_peak
from tests.gpu.comparison import REORDERED_SUMS, STEPS, assert_counted, compiled
from tests.gpu.models import LINEAR, WIDTH, Functional, rows
from tests.support import zoo

# The `fp32_precision` of convolutions and of matmuls.
SETTINGS = {"default": ("tf32", "none"), "tf32_on": ("tf32", "tf32"), "tf32_off": ("ieee", "ieee")}
FP8 = torch.float8_e4m3fn


def require_capability(device, least):
    if device == "cuda" and torch.cuda.get_device_capability() < least:
        pytest.skip("needs compute capability {}.{}".format(*least))


def tf32_settings():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


def set_tf32(convolutions, matmuls):
    torch.backends.cudnn.conv.fp32_precision = convolutions
    torch.backends.cuda.matmul.fp32_precision = matmuls


def datasheet_peak(flops_by_precision):
    """Total FLOPs over the time that they take with each precision at this card's peak."""
    peaks = {
        precision: lookup_peak(torch.cuda.get_device_name(), precision) for precision in flops_by_precision
    }
    assert all(peaks.values()), f"the table lacks a peak of this card: {peaks}"
    return sum(flops_by_precision.values()) / sum(flops / peaks[p] for p, flops in flops_by_precision.items())


@pytest.mark.parametrize("name", ["conv2d_dense", "conv2d_depthwise", "conv2d_transposed"])
def test_convolutions(compare, name):
    job = zoo.build(name)
    assert_counted(compare.loop(job.model, *job.batch, tolerance=REORDERED_SUMS), job.flops)


def test_an_lstm(compare):
    job = zoo.build("lstm")
    job.model.rnn.dropout = 0  # cuDNN keeps a random state of its own
    assert_counted(compare.loop(job.model, *job.batch, tolerance=REORDERED_SUMS), job.flops)


def convolution_attention_and_matmul(images, kernel, weight):
    """On 2 images of 16 x 16: a 3 x 3 convolution, attention with a head for each channel, and a layer."""
    features = F.conv2d(images, kernel, padding=1)
    return F.scaled_dot_product_attention(features, features, features).flatten(0, 2) @ weight


def train_in_fp32(compare, setting, **options):
    """The snapshot, once its FLOPs have been checked precision by precision."""
    require_capability(compare.device, (8, 0))
    set_tf32(*SETTINGS[setting])
    weights = torch.randn(64, 64, 3, 3) / 24, torch.randn(16, 16) / 4
    model = Functional(convolution_attention_and_matmul, *weights, dtype=torch.float32)
    snapshot = compare.loop(model, torch.randn(2, 64, 16, 16), tolerance=REORDERED_SUMS, **options)
    convolution = 2 * (2 * 2 * 16 * 16 * 64 * 64 * 9)  # the images need no gradient
    matmul, scores = 3 * (2 * 2 * 64 * 16 * 16 * 16), 2 * 2 * 64 * 16 * 16 * 16
    # On a card, fused attention runs on tensor cores whatever the settings.
    expected = {"tf32" if compare.device == "cuda" else "fp32": STEPS * 6 * scores}
    for flops, mode in zip((convolution, matmul), SETTINGS[setting], strict=True):
        precision = "tf32" if (compare.device, mode) == ("cuda", "tf32") else "fp32"
        expected[precision] = expected.get(precision, 0) + STEPS * flops
    assert_counted(snapshot, convolution + matmul + 6 * scores, recomputed=scores)
    assert snapshot.flops_by_precision == expected
    return snapshot


@pytest.mark.parametrize("setting", SETTINGS)
def test_tf32_is_read_from_the_settings(device, compare, setting):
    snapshot = train_in_fp32(compare, setting)
    if device == "cuda":
        assert snapshot.peak_flops == approx(datasheet_peak(snapshot.flops_by_precision))


@pytest.mark.exclusive
@pytest.mark.parametrize("setting", ["default", "tf32_on"])
@pytest.mark.real_card("cuDNN")
def test_a_measured_peak_covers_tf32_and_fp32(device, compare, setting, record_property):
    snapshot = train_in_fp32(compare, setting, peak_flops="measure")
    assert (snapshot.peak_source, snapshot.mfu is None) == ("measured", False)
    assert tf32_settings() == SETTINGS[setting]
    record_property("measured peak", f"{snapshot.peak_flops / 1e12:.4g} TFLOP/s")
    if device == "cuda":
        datasheet = datasheet_peak(snapshot.flops_by_precision)
        record_property("datasheet", f"{datasheet / 1e12:.4g} TFLOP/s")
        # The convolution is 89% of the FLOPs, so taking fp32's rate for it would read under 0.25 on an H100.
        assert 0.4 < snapshot.peak_flops / datasheet < 1.2


def quantised(matrix):
    """Its rows in fp8, and the scale that restores them."""
    scale = matrix.abs().max().float() / torch.finfo(FP8).max
    return (matrix.float() / scale).to(FP8).contiguous(), scale


def fp8_product(left, right):
    """`left @ right.T`. cuBLAS wants the left operand by rows, and the right one by columns."""
    (left, left_scale), (right, right_scale) = quantised(left), quantised(right)
    return torch._scaled_mm(left, right.t(), left_scale, right_scale, out_dtype=torch.bfloat16)


class Fp8Linear(torch.autograd.Function):
    """All three matmuls of a layer in fp8, as fp8 training libraries run them."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return fp8_product(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return fp8_product(gradient, weight.t()), fp8_product(gradient.t(), x.t())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_an_fp8_layer_before_a_bf16_one(device, compare, mode):
    require_capability(device, (8, 9))
    model = Functional(
        lambda x, first, second: Fp8Linear.apply(x, first) @ second, *rows(2 * WIDTH).div(8).chunk(2)
    )
    prepare = partial(compiled, device=device) if mode == "compiled" else None
    options = {"peak_flops": 1e12} if device == "cpu" else {}  # measuring a CPU's emulated fp8 is slow
    snapshot = compare.loop(model, rows().requires_grad_(), prepare=prepare, **options)
    assert_counted(snapshot, 2 * 3 * LINEAR)
    assert snapshot.flops_by_precision == {"fp8": STEPS * 3 * LINEAR, "bf16": STEPS * 3 * LINEAR}
    if device == "cuda":
        assert snapshot.peak_flops == approx(datasheet_peak(snapshot.flops_by_precision))


def large_op(kind, device):
    """A function that runs one, and its FLOPs."""
    size = 8192 if device == "cuda" else 64
    if kind == "convolution":
        channels, side = size // 16, size // 32
        images, kernel = (
            torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
            for shape in ((2, channels, side, side), (channels, channels, 3, 3))
        )
        return partial(F.conv2d, images, kernel, padding=1), 2 * 2 * side**2 * channels**2 * 9
    left, right = torch.randn(2, size, size, device=device)
    if kind == "scaled_matmul":
        (left, left_scale), (right, right_scale) = quantised(left), quantised(right)
        scaled = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return partial(scaled, left, right.t(), left_scale, right_scale), 2 * size**3
    return partial(F.linear, left, right), 2 * size**3


@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("kind", "setting", "precision"),
    [
        ("matmul", "default", "fp32"),
        ("matmul", "tf32_on", "tf32"),
        pytest.param("convolution", "default", "tf32", marks=pytest.mark.real_card("cuDNN")),
        ("scaled_matmul", "default", "fp8"),
    ],
)
def test_a_large_op_runs_near_the_peak_of_its_precision(
    device, host, kind, setting, precision, record_property
):
    """On an H100 the TF32 peak is 7 times the fp32 one, so mistaking one for the other misses these bounds."""
    require_capability(device, (8, 9) if precision == "fp8" else (8, 0))
    set_tf32(*SETTINGS[setting])
    run, flops = large_op(kind, device)
    run()  # loads the kernel
    with Meter(**({"peak_flops": 1e12} if device == "cpu" else {})) as meter:
        for _ in range(30):
            with meter.step():
                for _ in range(3):
                    run()
    snapshot = meter.snapshot()
    assert_counted(snapshot, 3 * flops, steps=30)
    if device == "cuda":
        assert snapshot.flops_by_precision == {precision: 30 * 3 * flops}
        assert snapshot.peak_flops == approx(datasheet_peak(snapshot.flops_by_precision))
        record_property("MFU", f"{snapshot.mfu:.1%} of {snapshot.peak_flops / 1e12:.4g} TFLOP/s")
        assert 0.2 < snapshot.mfu < (1.2 if "GeForce" in snapshot.device else 1)


@pytest.mark.parametrize("setting", ["tf32_on", "tf32_off"])
def test_fused_attention_in_fp32_runs_on_tensor_cores_whatever_the_setting(device, setting):
    require_capability(device, (8, 0))
    set_tf32(*SETTINGS[setting])
    query = torch.randn(2, 2, 128, 64, device=device)
    with Meter(peak_flops=1e12) as meter, meter.step():
        F.scaled_dot_product_attention(query, query, query)
    precision = "tf32" if device == "cuda" else "fp32"
    assert meter.snapshot().flops_by_precision == {precision: 2 * 2 * 4 * 128 * 128 * 64}
