"""Measures a device's best matmul rate and memory bandwidth, without touching the global RNG."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

from mfu_meter.hardware.precision import DTYPES, Kernel, precision_of
from mfu_meter.torch_glue import private

_QUICK_SECONDS = 0.3  # for each precision; short, because training waits while it is measured
_SMALLEST_SIZE = 128  # the first side to try, which then doubles
_LARGEST_SIZE = 8192  # bounds the memory that is taken from training: 256 MiB for each fp32 matrix
_LARGEST_CPU_SIZE = 1024  # 2 GFLOP a call. Over `_FEW_THREADS` threads get twice the side, to keep them busy.
_FEW_THREADS = 4
_COPIED_FLOATS = 2**26  # 256 MiB


def measured_peak(device: torch.device, precision: str) -> float | None:
    """A quick measurement, made once per process for each device, precision and thread count."""
    can_run = _kernel_for(device, precision) is not None  # not cached: a program may allow TF32 later
    return _measure_once(device, precision, torch.get_num_threads()) if can_run else None


@cache
def _measure_once(device: torch.device, precision: str, threads: int) -> float | None:
    return best_matmul_rate(device, precision, _QUICK_SECONDS)


def best_matmul_rate(device: torch.device, precision: str, seconds: float) -> float | None:
    """The best FLOP/s of square matmuls within about `seconds`, or None where the precision cannot run."""
    if (kernel := _kernel_for(device, precision)) is None:
        return None
    make = _matmul if kernel == "matmul" else partial(_convolution, allow_tf32=precision == "tf32")
    largest = _LARGEST_SIZE
    if device.type == "cpu":
        largest = _LARGEST_CPU_SIZE * (2 if torch.get_num_threads() > _FEW_THREADS else 1)
    size, best = _SMALLEST_SIZE, 0.0
    deadline = time.perf_counter() + seconds
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            # On a busy host a small matmul only measures the wait for its threads, so grow until one is long.
            while size <= largest:
                multiply = make(size, DTYPES[precision], device)
                taken = _seconds_of(multiply, device)
                # Time it again, since the first call also loads kernels and touches pages.
                if taken < seconds or size == _SMALLEST_SIZE:
                    taken = min(taken, _seconds_of(multiply, device))
                if 2 * size**3 / taken > best:
                    best, best_size, fastest = 2 * size**3 / taken, size, multiply
                size = 2 * size if taken < seconds / 8 else largest + 1  # twice the side is 8 times the work
            while time.perf_counter() < deadline:
                best = max(best, 2 * best_size**3 / _seconds_of(fastest, device))
    except (RuntimeError, TypeError, ValueError):  # no such kernel, or no memory for a larger one
        pass
    return best or None


def best_copy_rate(device: torch.device, seconds: float) -> float:
    """Bytes read plus bytes written per second, by a copy too large for any cache."""
    source = torch.ones(_COPIED_FLOATS, dtype=torch.float32, device=device)
    copy = partial(torch.zeros_like(source).copy_, source)
    deadline = time.perf_counter() + seconds
    fastest = _seconds_of(copy, device)
    while time.perf_counter() < deadline:
        fastest = min(fastest, _seconds_of(copy, device))
    return 2 * source.nbytes / fastest


def _kernel_for(device: torch.device, precision: str) -> Kernel | None:
    """The kind of kernel that runs in this precision with torch's settings as they are, or None.

    fp32 and tf32 share a dtype, and a global setting picks one of them for matmuls. That setting must not be
    written: other threads read it, and once it is written, torch's older getters may raise. A convolution
    takes `allow_tf32` in each call, so it measures whichever of the two the setting did not pick.
    """
    if (dtype := DTYPES.get(precision)) is None:
        return None
    if precision_of(dtype, device, "matmul") == precision:
        return "matmul"
    if precision_of(dtype, device, "conv") == precision:
        return "conv"
    if device.type == "xpu":  # oneDNN follows the global setting alone
        return None
    # A convolution can always be held to fp32. If RNNs use TF32, the device has it for convolutions too.
    return "conv" if precision in ("fp32", precision_of(dtype, device, "rnn")) else None


def _values(size: int, device: torch.device) -> torch.Tensor:
    # Varied values, because a GPU draws less power and clocks higher on constants.
    return torch.arange(size * size, dtype=torch.float32, device=device).sin_().view(size, size)


def _convolution(
    size: int, dtype: torch.dtype, device: torch.device, *, allow_tf32: bool
) -> Callable[[], object]:
    """A square matmul as a 1x1 convolution: `size` pixels, with `size` channels in and out."""
    values = _values(size, device).to(dtype)
    image = values.view(1, 8, size // 8, size).permute(0, 3, 1, 2)  # channels last, as tensor cores want
    return partial(
        private.convolution,
        image,
        values.clone().view(size, size, 1, 1),
        bias=None,
        stride=[1, 1],
        padding=[0, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        benchmark=False,
        deterministic=False,
        cudnn_enabled=True,
        allow_tf32=allow_tf32,
    )


def _matmul(size: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    values = _values(size, device)
    left = (values * 100 if dtype == torch.int8 else values).to(dtype)  # unscaled, a sine would truncate to 0
    right = left.clone()
    if dtype == torch.int8:
        return partial(private.int8_matmul, left, right.t())
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), dtype=torch.float32, device=device)
        return partial(private.fp8_matmul, left, right.t(), one, one, out_dtype=torch.bfloat16)
    return partial(torch.mm, left, right, out=torch.empty_like(left))


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    repeats = 4  # hides the launch and the wait behind the kernels
    torch.accelerator.synchronize(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.accelerator.synchronize(device)
    return (time.perf_counter() - started) / repeats
