"""Which peak a run is held against. Cards are pretended: the work runs on the CPU or on meta tensors."""

from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.base.problems import Problems
from mfu_meter.hardware import devices, measure
from mfu_meter.hardware.bandwidth import bandwidth_of
from mfu_meter.hardware.peak import Peaks
from mfu_meter.hardware.precision import precision_of
from tests.support.device import pretend_card
from tests.support.lin import LIN, Loop, layer, rows
from tests.support.programs import scrape, value

CUDA = torch.device("cuda", 0)


def run(clock, bf16=False, **options):
    with Meter(**options) as meter, torch.autocast("cpu", torch.bfloat16, bf16, cache_enabled=False):
        Loop(clock).steps(meter, 5)
    return meter.snapshot()


def pretend_cuda(monkeypatch, name="NVIDIA A100-SXM4-80GB", major=8, sm_count=108, hip=None, arch="", gb=80):
    sizes = {"multi_processor_count": sm_count, "total_memory": int(0.99 * gb * 2**30)}
    properties = SimpleNamespace(name=name, major=major, uuid="ab-12", gcnArchName=arch, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)


def peaks_on(places, **options):
    peaks = Peaks(options.get("peak_flops"), options.get("precision"), Problems())
    peaks.set_devices(places)
    return peaks


def test_an_unknown_accelerator_has_no_mfu_but_everything_else(clock, monkeypatch, warnings):
    pretend_card(monkeypatch, "Acme X1")
    with Meter(port=0) as meter:
        Loop(clock).steps(meter, 100)
        samples = scrape(meter.port)
    snapshot = meter.snapshot()
    assert snapshot.mfu is snapshot.peak_flops is snapshot.effective_mfu is snapshot.peak_source is None
    assert (value(samples, "flops_per_second"), value(samples, "goodput_ratio")) == approx((LIN, 0.99))
    assert not [s.name for s in samples if "timed" in s.name or s.name.endswith("mfu_ratio")]
    (warning,) = warnings()
    assert "Acme X1" in warning and "peak_flops" in warning


@pytest.mark.parametrize(
    ("name", "arch", "sm_count", "gb", "teraflops", "gb_per_second"),
    [
        ("AMD Radeon Graphics", "gfx942:sramecc+:xnack-", 304, 192, 1307.4, 5300),
        ("AMD Radeon Graphics", "gfx942:sramecc+:xnack-", 304, 256, 1307.4, 6000),
        ("", "gfx942:sramecc+:xnack-", 304, 192, 1307.4, 5300),
        ("", "gfx942", 228, 128, 980.6, 5300),
        ("AMD Radeon Graphics", "gfx90a:sramecc+:xnack-", 110, 64, 191.5, 1640),
        (
            "AMD Radeon Graphics",
            "gfx90a:sramecc+:xnack-",
            104,
            64,
            181,
            None,
        ),  # an MI210, or a die of an MI250
        ("AMD Instinct MI355X", "gfx950:sramecc+:xnack-", 256, 288, 2516.6, 8000),
        ("NVIDIA H100", "NVIDIA H100", 132, 94, 989.4, None),  # whose memory is not the usual one's
        ("NVIDIA A100-PG509-200", "", 108, 40, 312, 1555),
    ],
)
def test_a_card_that_does_not_say_what_it_is(monkeypatch, name, arch, sm_count, gb, teraflops, gb_per_second):
    pretend_cuda(monkeypatch, name, sm_count=sm_count, arch=arch, gb=gb)
    peaks = peaks_on({CUDA})
    assert peaks.of_mix({"bf16": 1}) == approx(teraflops * 1e12) and peaks.device_info.name
    assert bandwidth_of(peaks.device_info, None) == (gb_per_second and (gb_per_second * 1e9, "datasheet"))


@pytest.mark.parametrize(
    ("name", "arch", "sm_count", "said"),
    [
        (
            "AMD Radeon Graphics",
            "gfx950",
            256,
            "MI350X (16-bit peak 2306.9e12) or MI355X (16-bit peak 2516.6e12)",
        ),
        ("GRID A100D-20C", "", 108, "unknown share of the time of one A100 PCIe 80GB (16-bit peak 312e12)"),
        ("AMD Radeon Graphics", "gfx942", 80, "is not in the table"),  # an MI308X
        ("AMD Radeon Graphics", "gfx1103", 6, "is not in the table"),  # a laptop's own
    ],
)
def test_an_ambiguous_card_gets_no_peak_and_the_choices(monkeypatch, warnings, name, arch, sm_count, said):
    pretend_cuda(monkeypatch, name, sm_count=sm_count, arch=arch, gb=288)
    assert peaks_on({CUDA}).of_mix({"bf16": 1}) is None
    (warning,) = warnings()
    assert said in warning and "peak_flops=" in warning


def test_bf16_on_a_t4_names_the_card_and_the_precision(clock, monkeypatch, warnings):
    pretend_card(monkeypatch, "Tesla T4")
    snapshot = run(clock, bf16=True)
    (warning,) = warnings()
    assert "T4" in warning and "bf16" in warning
    assert (snapshot.steps, snapshot.mfu) == (5, None)


@pytest.mark.parametrize(("bf16", "peak"), [(True, 989.4e12), (False, 67e12)])
def test_the_peak_is_that_of_the_precision_that_ran(clock, monkeypatch, bf16, peak):
    pretend_card(monkeypatch, "NVIDIA H100 80GB HBM3", 132)
    snapshot = run(clock, bf16)
    assert (snapshot.peak_flops, snapshot.peak_source) == (approx(peak, rel=2e-3), "datasheet")
    assert snapshot.mfu == approx(LIN / peak, rel=2e-3)
    assert snapshot.bf16_mfu == approx(LIN / 989.4e12)


def test_a_pinned_precision_overrides_the_one_that_ran(clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H200")
    assert run(clock, precision="BF16").peak_flops == approx(989.4e12)


def test_given_flops_still_get_the_observed_precisions_peak(clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H200")
    assert run(clock, bf16=True, flops_per_step=494.7e12).mfu == approx(0.5)


def test_a_mix_of_precisions_has_the_peak_of_its_seconds():
    peaks = peaks_on({torch.device("cpu")}, peak_flops={"fp8": 2e12, "bf16": 1e12})
    assert peaks.of_mix({"fp8": 75, "bf16": 25}) == approx(1.6e12)


def test_a_precision_without_a_figure_matters_from_one_percent_on():
    peaks = peaks_on({torch.device("cpu")}, peak_flops={"bf16": 1e12})
    assert peaks.of_mix({"bf16": 995, "fp64": 5}) == approx(1e12)
    assert peaks.of_mix({"bf16": 985, "fp64": 15}) is None


def test_on_an_a100_fp32_convolutions_default_to_tf32_and_matmuls_do_not(monkeypatch):
    pretend_cuda(monkeypatch)
    peaks = peaks_on({CUDA})
    assert peaks.of_mix({precision_of(torch.float32, CUDA, "conv"): 1}) == approx(156e12)
    assert peaks.of_mix({precision_of(torch.float32, CUDA, "matmul"): 1}) == approx(19.5e12)
    assert peaks.device_info.uuid == "GPU-ab-12"


def test_tf32_follows_the_setting_the_card_and_the_override(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    pretend_cuda(monkeypatch)
    assert precision_of(torch.float32, CUDA, "matmul") == "tf32"
    pretend_cuda(monkeypatch, "Tesla V100-SXM2-16GB", major=7)
    assert precision_of(torch.float32, CUDA, "matmul") == "fp32"
    pretend_cuda(monkeypatch, "AMD Instinct MI250X", major=9, hip="6.4", arch="gfx90a")
    assert precision_of(torch.float32, CUDA, "matmul") == "fp32"
    pretend_cuda(monkeypatch)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert precision_of(torch.float32, CUDA, "matmul") == "fp32"


def test_a_mig_slice_is_detected_by_its_sms(monkeypatch):
    pretend_cuda(monkeypatch, "NVIDIA A100-SXM4-80GB MIG 3g.40gb", sm_count=42)
    assert peaks_on({CUDA}).of_mix({"bf16": 1}) == approx(312e12 * 42 / 108)


def test_rocm_shows_one_die_of_an_mi250x(monkeypatch):
    pretend_cuda(monkeypatch, "AMD Instinct MI250X", sm_count=110, hip="6.4")
    assert peaks_on({CUDA}).of_mix({"bf16": 1}) == approx(383e12 / 2)


def test_an_xpu_is_described_by_its_own_properties(monkeypatch):
    properties = SimpleNamespace(name="Intel(R) Data Center GPU Max 1550", gpu_eu_count=512)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    assert devices.describe_device(torch.device("xpu", 0)).sm_count == 512
    assert peaks_on({torch.device("xpu", 0)}).source == "datasheet"


def test_one_process_on_several_devices_gets_no_peak_and_a_warning(monkeypatch, warnings):
    pretend_cuda(monkeypatch)
    assert peaks_on({CUDA, torch.device("cuda", 1)}, peak_flops=312e12).of_mix({"bf16": 1}) is None
    (warning,) = warnings()
    assert "DataParallel" in warning


def test_data_parallel_gets_no_figure_rather_than_a_part_of_one(clock, monkeypatch, warnings):
    pretend_cuda(monkeypatch)
    loop = Loop(clock)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or it would move to this machine's cards
    wrapper = torch.nn.DataParallel(layer())
    wrapper.device_ids, wrapper.src_device_obj = [0, 1], CUDA
    with Meter(wrapper) as meter:
        loop.steps(meter, 5)
    snapshot = meter.snapshot()
    assert (snapshot.mfu, snapshot.model_flops, snapshot.goodput) == (None, None, approx(4 / 5))
    assert len(warnings()) == 1


def test_a_cpu_is_measured_without_touching_the_rng():
    measure._measure_once.cache_clear()
    model, batch = layer(), rows()
    state = torch.get_rng_state()
    with Meter(model) as meter, meter.step(batch):
        model(batch).sum().backward()
    snapshot = meter.snapshot()
    assert torch.equal(state, torch.get_rng_state())
    assert snapshot.peak_source == "measured" and "1 thread" in snapshot.device
    assert snapshot.peak_flops == approx(measure.measured_peak(torch.device("cpu"), "fp32"))


def test_a_measurement_is_not_misled_by_a_fixed_wait_in_every_matmul(monkeypatch):
    """As on a busy host, where each call waits 10 ms for its threads. The true rate is 100 GFLOP/s."""
    monkeypatch.setattr(measure, "_matmul", lambda size, dtype, device: size)
    monkeypatch.setattr(measure, "_seconds_of", lambda size, device: 0.01 + 2 * size**3 / 100e9)
    assert 60e9 < measure.best_matmul_rate(torch.device("cpu"), "fp32", 0.3) < 100e9


@pytest.mark.parametrize(
    ("major", "hip", "precision"), [(9, None, "tf32"), (7, None, "fp32"), (9, "6.4", "fp32")]
)
def test_fused_attention_in_fp32_is_held_against_the_units_that_it_uses(monkeypatch, major, hip, precision):
    from mfu_meter.hardware.precision import precision_of

    pretend_cuda(monkeypatch, major=major, hip=hip)
    assert precision_of(torch.float32, CUDA, "attention") == precision
    assert precision_of(torch.float32, CUDA, "matmul") == "fp32"
