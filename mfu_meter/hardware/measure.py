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
_QUICK_BANDWIDTH_SECONDS = (
    0.05  # a few passes of each kernel on a CPU; filling the buffer takes as long again
)
# The buffer must outgrow the caches. A CPU has about 32 MiB for each group of cores, so it gets 64 to 256 MiB.
_BUFFER_BYTES_PER_THREAD = 2**25
_MOST_BUFFER_THREADS = 8
_DEVICE_BUFFER_BYTES = 2**29  # twice the 256 MiB cache of an MI300X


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


def measured_bandwidth(device: torch.device) -> float | None:
    """A quick measurement, made once per process for each device and thread count."""
    return _measure_bandwidth_once(device, torch.get_num_threads())


@cache
def _measure_bandwidth_once(device: torch.device, threads: int) -> float | None:
    return best_memory_rate(device, _QUICK_BANDWIDTH_SECONDS)


def best_memory_rate(device: torch.device, seconds: float) -> float | None:
    """The most bytes read plus written per second within about `seconds`, or None if there is no memory for it.

    A copy alone would read low: a CPU loads each line that it is about to overwrite, which is traffic that the
    copy gets no credit for. An update in place needs that load anyway, and measures up to twice as fast.
    """
    size = _DEVICE_BUFFER_BYTES
    if device.type == "cpu":
        size = _BUFFER_BYTES_PER_THREAD * min(max(torch.get_num_threads(), 2), _MOST_BUFFER_THREADS)
    try:
        buffer = torch.ones(size // 4, dtype=torch.float32, device=device)
        first, second = buffer.chunk(2)
        kernels: list[tuple[Callable[[], object], int]] = [  # each with the bytes that it moves
            (buffer.neg_, 2 * size),
            (partial(first.copy_, second), size),
            (buffer.sum, size),
        ]
        deadline = time.perf_counter() + seconds
        best = 0.0
        while not best or time.perf_counter() < deadline:
            best = max(best, *(moved / _seconds_of(kernel, device) for kernel, moved in kernels))
    except (RuntimeError, MemoryError):
        return None
    return best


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
