"""Measuring fp32 and TF32 side by side. Which kernels use TF32 is pretended, and the work runs on the CPU."""

import pytest
import torch
from pytest import approx
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from mfu_meter import Meter
from mfu_meter.hardware import measure, precision
from tests.support.programs import run_python

CPU = torch.device("cpu")
RATES = {"fp32": 1e9, "tf32": 8e9, "bf16": 16e9}


@pytest.fixture
def tf32(monkeypatch):
    """The set of kernels that use TF32. Each measured call takes the time that RATES gives for its FLOPs."""
    kernels, seconds = set(), []

    class Timer(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            is_tf32 = args[-1] if op is torch.ops.aten._convolution.default else "matmul" in kernels
            name = "bf16" if result.dtype == torch.bfloat16 else "tf32" if is_tf32 else "fp32"
            seconds.append(2 * result.numel() * args[0].shape[1] / RATES[name])
            return result

    def seconds_of(work, device):
        with Timer():
            work()
        return seconds.pop()

    monkeypatch.setattr(precision, "_uses_tf32", lambda device, kernel: kernel in kernels)
    monkeypatch.setattr(measure, "_seconds_of", seconds_of)
    monkeypatch.setattr(measure, "_QUICK_SECONDS", 0.001)
    measure._measure_once.cache_clear()
    yield kernels
    measure._measure_once.cache_clear()


@pytest.mark.parametrize("kernels", ["conv rnn", "matmul conv rnn", "matmul", "conv", "rnn"])
def test_both_precisions_are_measured_whichever_kernels_use_tf32(tf32, kernels):
    tf32.update(kernels.split())
    assert {name: measure.measured_peak(CPU, name) for name in RATES} == approx(RATES)


def test_tf32_has_no_peak_until_it_is_allowed(tf32):
    assert measure.measured_peak(CPU, "tf32") is None
    tf32.add("matmul")
    assert measure.measured_peak(CPU, "tf32") == approx(8e9)


@pytest.mark.parametrize("kernels", ["conv rnn", "matmul conv rnn"])
def test_a_step_that_mixes_them_is_held_against_both(tf32, kernels):
    tf32.update(kernels.split())
    conv, linear, x = torch.nn.Conv2d(4, 4, 1), torch.nn.Linear(8, 8), torch.ones(2, 4, 8, 8)
    with Meter(peak_flops="measure", memory_bandwidth=1e10) as meter, meter.step(x):
        scaled_dot_product_attention(linear(conv(x)), x, x).sum().backward()
    flops = meter.snapshot().flops_by_precision
    assert flops.keys() == {"fp32", "tf32"}
    assert meter.snapshot().peak_flops == approx(
        sum(flops.values()) / (flops["fp32"] / 1e9 + flops["tf32"] / 8e9)
    )


def test_torchs_settings_and_both_of_its_apis_stay_as_they_were():
    """In another process, since a setting that has been written cannot be put back."""
    script = """
import contextlib, torch
from torch.backends import cuda, cudnn
from mfu_meter.hardware import measure, precision

def settings():
    getters = ["torch.get_float32_matmul_precision()", "cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cudnn.enabled"]
    getters += [f"{owner}.fp32_precision" for owner in ("torch.backends", "cuda.matmul", "cudnn.conv", "cudnn.rnn")]
    found = {}
    for getter in [*getters, "torch.is_grad_enabled()"]:
        with contextlib.suppress(RuntimeError):
            found[getter] = eval(getter)
    return found

def seconds_of(work, device):
    work()
    seen.append(settings())
    if error:
        raise error
    return 1

owners = {"matmul": cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}
precision._uses_tf32 = lambda device, kernel: owners[kernel].fp32_precision == "tf32"
measure._seconds_of = seconds_of
for setup in ("", "torch.set_float32_matmul_precision('high')", "cudnn.conv.fp32_precision = 'ieee'"):
    exec(setup)
    before = settings()
    for name in ("fp32", "tf32"):
        for error in (None, MemoryError, KeyboardInterrupt):
            seen = []
            with contextlib.suppress(MemoryError, KeyboardInterrupt):
                measure.best_matmul_rate(torch.device("cpu"), name, 0)
            assert settings() == before, (setup, name, error)
            assert seen[0] == {**before, "torch.is_grad_enabled()": False}, (setup, name, error)
"""
    run_python("-c", script)
