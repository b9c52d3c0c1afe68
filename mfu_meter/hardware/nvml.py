"""Asks NVIDIA's management library about one GPU. Any call may block, so none is for the training thread."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mfu_meter.hardware.telemetry import HARDWARE, NOT_THROTTLED, POWER_CAP, THERMAL, Sample

# NVML's bits, the most telling first: a hardware slowdown for heat also sets the general bit, 0x8.
_REASON_BITS = {THERMAL: 0x20 | 0x40, HARDWARE: 0x8 | 0x80, POWER_CAP: 0x4}
_LONGEST_FORK_DELAY_SECONDS = 0.5  # after a call began
_LONGEST_QUEUE_SECONDS = 30  # behind another meter's call; starting NVML on a large host can take seconds
_ROUNDING = 1.05  # a datasheet's peak may imply a clock a little above the highest


class Unavailable(Exception):
    """NVML has nothing to say of this device here, and that is no fault."""


class _Calls:
    """Keeps calls and forks apart. A child that was forked during a call would inherit its locks, held for good."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # which only its holder can release
        self._began = 0.0

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._lock.acquire(timeout=_LONGEST_QUEUE_SECONDS):
            raise TimeoutError("an earlier call has not returned")
        try:
            self._began = time.monotonic()
            return function(*arguments)
        finally:
            self._lock.release()

    def before_fork(self) -> None:
        """A call that hangs delays one fork, and no later one."""
        self._lock.acquire(timeout=max(self._began + _LONGEST_FORK_DELAY_SECONDS - time.monotonic(), 0))

    def after_fork(self) -> None:
        with suppress(RuntimeError):  # the wait was given up
            self._lock.release()


_calls = _Calls()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_calls.before_fork, after_in_parent=_calls.after_fork, after_in_child=_calls.reset
    )


def rated_megahertz(flops_per_sm: float, highest: float) -> float:
    """The clock that a datasheet's peak is for: 1,830 MHz on an H100 SXM, whose highest is 1,980.

    A multiprocessor does a power of two of FLOPs in each cycle, and only one such power gives a clock near the highest.
    """
    flops_per_cycle = 2.0 ** math.ceil(math.log2(flops_per_sm / (_ROUNDING * highest * 1e6)))
    return flops_per_sm / flops_per_cycle / 1e6


class Gpu:
    """A context manager for one thread. `when_failing` is told of each error, but not of what a card lacks.

    The UUID finds the card, since NVML's numbers are not CUDA's, and ignore `CUDA_VISIBLE_DEVICES`.
    `flops_per_sm` is one multiprocessor's part of the datasheet's peak.
    """

    def __init__(
        self, uuid: str, flops_per_sm: float | None, when_failing: Callable[[Exception], object]
    ) -> None:
        try:
            import pynvml
        except ImportError:
            raise Unavailable from None
        self._nvml: Any = pynvml
        self._uuid, self._flops_per_sm = uuid, flops_per_sm
        self._is_slice = uuid.startswith("MIG-")
        self._when_failing = when_failing
        self._lacking: set[str] = set()  # the functions that this binding, driver or card does not have
        self._handle: Any = None
        self._snapshots: list[Any] = []  # two of its performance counters, the latest first
        self._has_snapshot = False

    def __enter__(self) -> Gpu:
        nvml = self._nvml
        try:
            _calls.run(nvml.nvmlInit)  # NVML counts these, so other users of it are not disturbed
        except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
            raise Unavailable from None
        try:
            self._find()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(self._nvml.NVMLError, TimeoutError):
            while self._snapshots:
                self._call("GpmSampleFree", self._snapshots.pop())
            _calls.run(self._nvml.nvmlShutdown)

    def read(self) -> Sample:
        # The first version of this call counts what the driver reserves as used, which nvidia-smi does not.
        memory = self._ask("MemoryInfo", getattr(self._nvml, "nvmlMemory_v2", None)) or self._ask(
            "MemoryInfo"
        )
        sample = Sample(memory_bytes=memory.used, total_memory_bytes=memory.total) if memory else Sample()
        if self._is_slice:  # all else is the whole card's, which other jobs share
            return sample
        millijoules, rates = self._ask("TotalEnergyConsumption"), self._ask("UtilizationRates")
        now, highest = (self._ask(name, self._nvml.NVML_CLOCK_SM) for name in ("ClockInfo", "MaxClockInfo"))
        rated = highest and self._flops_per_sm and rated_megahertz(self._flops_per_sm, highest)
        return sample._replace(
            joules=None if millijoules is None else millijoules / 1000,
            utilization=rates.gpu / 100 if rates and rates.gpu <= 100 else None,
            throttle_reason=self._throttle_reason(),
            clock_share=now / highest if now and highest else None,
            clock_ratio=now / rated if now and rated else None,
            tensor_share=self._tensor_share(),
        )

    def _find(self) -> None:
        try:
            self._handle = _calls.run(self._nvml.nvmlDeviceGetHandleByUUID, self._uuid.encode())
        except self._nvml.NVMLError:
            if self._is_slice:  # older drivers give CUDA the card's UUID in place of the slice's
                raise Unavailable from None
            raise
        mig_modes = None if self._is_slice else self._ask("MigMode")
        if mig_modes and mig_modes[0]:  # the process has only a slice, and this is the whole card
            raise Unavailable
        support = None if self._is_slice else self._call("GpmQueryDeviceSupport", self._handle)
        if support and support.isSupportedDevice:  # Hopper and later
            self._snapshots = [each for _ in range(2) if (each := self._call("GpmSampleAlloc"))]

    def _throttle_reason(self) -> str | None:
        bits = self._ask("CurrentClocksEventReasons")
        if bits is None:
            bits = self._ask("CurrentClocksThrottleReasons")  # its name in older drivers
        if bits is None:
            return None
        return next((reason for reason, mask in _REASON_BITS.items() if bits & mask), NOT_THROTTLED)

    def _tensor_share(self) -> float | None:
        """Since the last call."""
        if len(self._snapshots) < 2:
            return None
        self._snapshots.reverse()
        nvml, (latest, earlier), has_earlier = self._nvml, self._snapshots, self._has_snapshot
        self._has_snapshot = self._call("GpmSampleGet", self._handle, latest) is not None
        if not (has_earlier and self._has_snapshot):
            return None
        request = nvml.c_nvmlGpmMetricsGet_t(nvml.NVML_GPM_METRICS_GET_VERSION, 1, earlier, latest)
        metric = request.metrics[0]
        metric.metricId = nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        try:
            _calls.run(nvml.nvmlGpmMetricsGet, request)
        except nvml.NVMLError:  # as for two snapshots that are too close, which the last one may be
            return None
        return (
            metric.value / 100
            if metric.nvmlReturn == nvml.NVML_SUCCESS and 0 <= metric.value <= 100
            else None
        )

    def _ask(self, name: str, *arguments: object) -> Any:
        return self._call(f"DeviceGet{name}", self._handle, *arguments)

    def _call(self, name: str, *arguments: object) -> Any:
        """None if there is no answer."""
        nvml, call = self._nvml, f"{name}{[each for each in arguments if isinstance(each, int)]}"
        function = getattr(nvml, f"nvml{name}", None)
        if function is None or call in self._lacking:
            return None
        try:
            return _calls.run(function, *arguments)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NoPermission):
            self._lacking.add(call)
        except nvml.NVMLError as error:
            self._when_failing(error)
        return None
