import pytest
from pytest import approx

from mfu_meter.explain.traces.shapes import shape_of
from tests.explain.traces.handmade import H100, analysis_of, launched, matmul, op

CUBE = 2 * 4096**3


@pytest.mark.parametrize(
    ("name", "dims", "dtype", "flops", "bytes_moved"),
    [
        ("mm", [[2, 3], [3, 5]], "float", 2 * 30, 4 * (6 + 15 + 10)),
        (
            "addmm",
            [[5.0], [2.0, "3"], ["3.0", 5e0]],
            "float",
            2 * 30 + 10,
            4 * (5 + 6 + 15 + 10),
        ),  # rewritten
        ("mm", [[2, 3], [3, 5], [2, 5]], "c10::Half", 2 * 30, 2 * (6 + 15 + 10)),  # with `out=`
        ("addmm", [[5], [2, 3], [3, 5], [], []], "double", 2 * 30 + 10, 8 * (5 + 6 + 15 + 10)),
        ("bmm", [[7, 2, 3], [7, 3, 5]], "float", 7 * 2 * 30, 7 * 4 * (6 + 15 + 10)),
        ("baddbmm", [[1, 1, 5], [7, 2, 3], [7, 3, 5]], "float", 7 * (2 * 30 + 10), 4 * (5 + 7 * 31)),
        ("_scaled_mm", [[2, 3], [3, 5], [], []], "c10::Float8_e4m3fn", 2 * 30, 6 + 15 + 2 * 10),
    ],
)
def test_flops_and_bytes_of_a_shape(name, dims, dtype, flops, bytes_moved):
    shape = shape_of(f"aten::{name}", dims, [dtype] * len(dims))
    assert (shape.flops, shape.bytes_moved) == (flops, bytes_moved)


@pytest.mark.parametrize(
    "dims",
    [
        None,
        "[[2, 3], [3, 5]]",
        [[2.5, 3], [3, 5]],
        [[True, 3], [3, 5]],
        [[2, 3]],
        [[], []],
        [[2, 3], [4, 5]],
        [[2, 0], [0, 5]],
        [["s0", 3], [3, 5]],
    ],
)
def test_sizes_that_make_no_product_give_no_shape(dims):
    assert shape_of("aten::mm", dims, ["float", "float"]) is None


def test_each_shape_is_set_against_the_limit_that_binds_it():
    events = [*matmul(200, 4096, 4096, 4096), *matmul(300, 4096, 4096, 4096, start=500)]
    large, thin = analysis_of([*events, *matmul(20, 1, 4096, 4096, start=900)], **H100).matmuls
    assert (large.calls, large.bound_by, thin.bound_by) == (2, "compute", "memory")
    assert large.share_of_roofline == approx(2 * CUBE / 989.4e12 / 500e-6)
    assert thin.share_of_roofline == approx(2 * (4096**2 + 2 * 4096) / 3.35e12 / 20e-6)


def test_an_unknown_device_has_a_rate_and_no_roofline():
    devices = [{"id": 0, "name": "AMD Radeon Graphics"}]
    (only,) = analysis_of(matmul(200, 4096, 4096, 4096), deviceProperties=devices).matmuls
    assert (only.flops_per_second, only.share_of_roofline, only.bound_by) == (approx(CUBE / 2e-4), None, None)


@pytest.mark.parametrize(
    ("name", "capability", "warp", "units", "gib", "peak"),
    [
        ("AMD Radeon Graphics", (9, 0), 64, 110, 64, 191.5e12),
        ("", (9, 4), 64, 304, 192, 1307.4e12),
        ("NVIDIA A100-PG509-200", (8, 0), 32, 108, 40, 312e12),
        ("", (9, 0), 32, 110, 64, None),  # NVIDIA's 9.0 is no gfx90a
    ],
)
def test_a_card_with_a_vague_name_is_known_by_its_make(name, capability, warp, units, gib, peak):
    device = dict(zip(("computeMajor", "computeMinor"), capability, strict=True))
    device |= {"id": 0, "name": name, "warpSize": warp, "numSms": units, "totalGlobalMem": gib << 30}
    (only,) = analysis_of(matmul(2000, 4096, 4096, 4096), deviceProperties=[device]).matmuls
    assert only.share_of_roofline == (peak and approx(CUBE / peak / 2000e-6))


def test_the_roofline_is_that_of_the_device_that_ran_the_kernels():
    devices = [{"id": 1, "name": "Tesla T4"}, *H100["deviceProperties"]]
    (only,) = analysis_of(matmul(200, 4096, 4096, 4096), deviceProperties=devices).matmuls
    assert only.share_of_roofline == approx(CUBE / 989.4e12 / 200e-6)


@pytest.mark.parametrize(
    ("name", "microseconds", "precision", "peak"),
    [
        ("ampere_sgemm_128x64_nn", 4000, "fp32", 67e12),
        ("cutlass_80_tensorop_s1688gemm_128x64", 4000, "tf32", 494.7e12),
        ("says_nothing", 1000, "tf32", 494.7e12),  # 137 TFLOP/s is over the fp32 peak
    ],
)
def test_fp32_inputs_are_set_against_the_peak_that_they_ran_at(name, microseconds, precision, peak):
    events = matmul(microseconds, 4096, 4096, 4096, dtype="float", name=name)
    (only,) = analysis_of(events, **H100).matmuls
    assert (only.precision, only.share_of_roofline) == (precision, approx(1e6 * CUBE / peak / microseconds))


def test_a_call_is_all_its_kernels_and_one_whose_kernel_was_not_recorded_is_left_out():
    whole = [*matmul(200, 64, 64, 64), *launched("Memset", 300, 302, at=3, category="gpu_memset")]
    cut = [
        op("aten::mm", 20, 30, dims=[[64, 64]] * 2),
        *launched("Memset", 400, 402, at=21, category="memset"),
    ]
    (only,) = analysis_of([*whole, *cut]).matmuls
    assert (only.calls, only.seconds) == (1, approx(202e-6))


def test_on_a_cpu_a_matmul_made_of_others_counts_once():
    inner = [op("aten::addmm_", at, at + 30, dims=[[2, 5], [2, 3], [3, 5]]) for at in (10, 50)]
    (only,) = analysis_of([op("aten::bmm", 0, 100, dims=[[2, 2, 3], [2, 3, 5]]), *inner]).matmuls
    assert (only.shape.op, only.calls, only.seconds) == ("aten::bmm", 1, approx(100e-6))
