"""Samples a GPU through NVML on a thread of its own, so that a slow or hung driver holds up nothing."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from mfu_meter.base.problems import Problems, describe
from mfu_meter.hardware.devices import DeviceInfo
from mfu_meter.hardware.nvml import Gpu, Unavailable
from mfu_meter.hardware.telemetry import LoopProgress, Tally, Telemetry

_PERIOD_SECONDS = 1.0  # NVML's own utilisation covers from a sixth of a second to a whole one
_STALE_SECONDS = 10.0  # without a sample, after which the driver is taken to hang
_CLOSING_SECONDS = 1.0  # for the last sample


class Sampler:
    """It runs from when it is made until `stop`. Any thread may read `figures`, which never waits."""

    def __init__(
        self,
        device: DeviceInfo,
        work: Callable[[], LoopProgress],
        now: Callable[[], float],
        problems: Problems,
    ) -> None:
        self.uuid, self._flops_per_sm = device.uuid, device.flops_per_sm
        self._work = work
        self._now = now
        self._problems = problems
        self._figures: Telemetry | None = None
        self._sampled_at = 0.0
        self._is_stopping = self._is_frozen = self._has_failed = False
        self._is_sampling = False  # and not starting or ending NVML, which may well be slow
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe to use in a signal handler
        self._thread = threading.Thread(target=self._run, name="mfu_meter", daemon=True)
        self._thread.start()

    @property
    def figures(self) -> Telemetry | None:
        is_stale = not self._is_frozen and time.monotonic() - self._sampled_at > _STALE_SECONDS
        return None if is_stale else self._figures

    def begin_stopping(self) -> None:
        self._is_stopping = True
        self._wake.put(None)

    def stop(self) -> None:
        """Takes a last sample, and keeps the figures from then on. For any thread, and as often as need be."""
        if self._is_frozen:
            return
        self.begin_stopping()
        self._thread.join(_CLOSING_SECONDS)
        self._figures, self._is_frozen = self.figures, True
        if self._is_sampling and self._thread.is_alive():
            self._failed(TimeoutError(f"no answer in {_CLOSING_SECONDS:g} s"))

    def disown(self) -> None:
        """In a forked child, which does not have the thread."""
        self._figures, self._is_frozen = None, True

    def _run(self) -> None:
        try:
            with Gpu(self.uuid, self._flops_per_sm, self._failed) as gpu:
                self._is_sampling = True
                self._sample_until_stopped(gpu)
                self._is_sampling = False
        except Unavailable:
            return
        except Exception as error:
            self._figures = None
            self._failed(error)

    def _sample_until_stopped(self, gpu: Gpu) -> None:
        tally = Tally()
        while True:
            is_last = self._is_stopping
            sample = gpu.read()
            tally.add(self._now(), sample, self._work(), is_last=is_last)
            if not self._is_frozen:
                self._figures, self._sampled_at = tally.figures(), time.monotonic()
            if is_last:
                return
            with suppress(Empty):
                self._wake.get(timeout=_PERIOD_SECONDS)

    def _failed(self, error: Exception) -> None:
        """Counted once, since a card that has one call fail has it fail every second."""
        if not self._has_failed:
            self._has_failed = True
            self._problems.count(
                f"NVML failed for {self.uuid} ({describe(error)}), so some of the card's own figures may be "
                "missing. Training goes on.",
                key="nvml",
            )
