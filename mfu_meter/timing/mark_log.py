"""Carries marks from the training thread, through a clock, to the timeline that any thread may read."""

import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from mfu_meter.base.cleanup import locked
from mfu_meter.base.pipeline import Pipeline
from mfu_meter.base.problems import Problems
from mfu_meter.timing import device_events
from mfu_meter.timing.clocks import DeviceClock, Events, HostClock, Time
from mfu_meter.timing.phases import ASIDE
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.timeline import Glance, Lead, Timeline


class MarkLog:
    """Only the training thread marks, which takes no lock. Whoever folds marks into the timeline holds one."""

    def __init__(self, time: Time, started: float, problems: Problems) -> None:
        self._timeline = Timeline(started)
        self.marks = self._timeline.marks  # stamped, and not yet folded
        self.now = time.monotonic
        self._clock = HostClock(self.now, self.marks)
        self.mark, self.follow_stream = self._clock.mark, self._clock.follow_stream
        self.is_on_device = False
        # What a reading holds that no mark tells.
        self.pipeline: Pipeline | None = None
        self.unpadded_share: Callable[[], float | None] = lambda: None
        self.hides_samples: Callable[[], bool] = lambda: False
        self._time = time
        self._problems = problems
        self._device: torch.device | None = None  # the first accelerator
        self._lock = threading.RLock()
        self._is_folding = False
        self._stopped_at: float | None = None

    @property
    def phase(self) -> str:
        """Of the latest mark, for one that changes no phase."""
        return self._clock.phase

    def follow_device(self, device: torch.device, *, is_only_one: bool) -> None:
        """Stamp marks by an accelerator's clock from now on, if it has one. The first accelerator decides."""
        if self._device is not None or device.type == "cpu":
            return
        self._device, phase = device, self.phase
        if events := device_events.events_of(device) if is_only_one else None:
            self._clock, self.is_on_device = (
                DeviceClock(self._time, self.marks, events, self._clock_failed),
                True,
            )
            self.mark, self.follow_stream = self._clock.mark, self._clock.follow_stream
            self.mark(ASIDE, None)  # the first event, from which the rest are measured
            self.mark(phase, None)

    def new_events(self) -> Events | None:
        """For more events on the stream that is timed, if marks are stamped by a device's clock."""
        return self._clock.events

    def catch_up(self, patience_seconds: float = 0) -> bool:
        """For the training thread. False if the device has not got to the host's last mark."""
        return self._clock.catch_up(patience_seconds)

    def fold_if_free(self) -> None:
        if not self._is_folding:  # otherwise a scrape is at it
            with self._problems.guard("booking time"):
                locked(self._lock, self._fold)

    def read(self) -> Reading:
        def read() -> Reading:
            # Before the fold, so that a mark that the clock passes on meanwhile is in one or the other.
            ahead = self._clock.ahead()
            self._fold()
            reading = self._timeline.read(self._stopped_at or self.now(), ahead)
            if pipeline := self.pipeline:
                pipeline = replace(pipeline, stage_seconds=self._timeline.stage_seconds(pipeline.stages))
            sums = replace(reading.sums, samples=None) if self.hides_samples() else reading.sums
            return replace(reading, sums=sums, pipeline=pipeline, unpadded_share=self.unpadded_share())

        return locked(self._lock, read)

    def leading_work(self) -> dict[str, Lead]:
        """By model: what has run before steps, and belongs to them."""
        return locked(self._lock, lambda: dict(self._timeline.leading_work))

    def glance(self) -> Glance:
        def glance() -> Glance:
            self._fold()
            return self._timeline.glance(self._stopped_at or self.now())

        return locked(self._lock, glance)

    def stop(self) -> None:
        """End the wall time, and let go of the device. For any thread, and as often as need be."""
        self._stopped_at = self._stopped_at or self.now()
        if steps := self._clock.release():
            self._problems.count(
                f"the device was not seen to finish the last {steps:,} of the steps, so they are left out.",
                key="unfinished steps",
            )

    def reset_lock(self) -> None:
        """In a forked child, where the thread that held it does not exist."""
        self._lock, self._is_folding = threading.RLock(), False

    def _fold(self) -> None:
        if self._is_folding:  # a signal handler may take a snapshot in the middle of a fold
            return
        try:
            self._is_folding = True
            self._timeline.fold()
            self._is_folding = False
        except BaseException:  # not `finally`, whose own first line a Ctrl-C could cut off
            self._is_folding = False
            raise

    def _clock_failed(self, error: Exception) -> None:
        self._problems.failed("reading the device's clock, so the host's is used from now on", error)
