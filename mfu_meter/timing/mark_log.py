"""Carries marks from the training thread, through a clock, to the timeline that any thread may read."""

import threading

import torch

from mfu_meter.base.cleanup import locked
from mfu_meter.base.problems import Problems
from mfu_meter.timing import device_events
from mfu_meter.timing.clocks import DeviceClock, HostClock, Time
from mfu_meter.timing.marks import AnyNote
from mfu_meter.timing.phases import ASIDE
from mfu_meter.timing.reading import Reading
from mfu_meter.timing.sums import Sums
from mfu_meter.timing.timeline import Closing, Timeline


class MarkLog:
    """Only the training thread marks, which takes no lock. Whoever folds marks into the timeline holds one."""

    def __init__(self, time: Time, started: float, problems: Problems) -> None:
        self.timeline = Timeline(started)
        self.marks = self.timeline.marks  # stamped, and not yet folded
        self.now = time.monotonic
        self.clock = HostClock(self.now, self.marks)
        self.mark = self.clock.mark
        self.ending = Closing()  # for the readings after `stop`
        self._time, self._problems = time, problems
        self._has_accelerator = self._is_folding = False
        self._lock = threading.RLock()
        self._stopped_at: float | None = None

    def note(self, note: AnyNote) -> None:
        """A mark that changes no phase."""
        self.mark(self.clock.phase, note)

    def follow_device(self, device: torch.device, *, is_only_one: bool) -> None:
        """Stamp marks by an accelerator's clock from now on, if it has one. The first accelerator decides."""
        if self._has_accelerator or device.type == "cpu":
            return
        self._has_accelerator, phase = True, self.clock.phase
        if is_only_one and (events := device_events.events_of(device)):
            self.clock = DeviceClock(self._time, self.marks, events, self._clock_failed)
            self.mark = self.clock.mark
            self.mark(ASIDE, None)  # the first event, from which the rest are measured
            self.mark(phase, None)

    def fold_if_free(self) -> None:
        if not self._is_folding:  # otherwise a scrape is at it
            with self._problems.guard("booking time"):
                locked(self._lock, self._fold)

    def read(self) -> Reading:
        def read() -> Reading:
            # Before the fold, so that a mark that the clock passes on meanwhile is in one or the other.
            ahead = self.clock.ahead()
            return self.timeline.read(self._fold(), ahead, self.ending if self._stopped_at else None)

        return locked(self._lock, read)

    def glance(self) -> tuple[Sums, float, float]:
        return locked(self._lock, lambda: self.timeline.glance(self._fold()))

    def stop(self) -> None:
        """End the wall time, and let go of the device. For any thread, and as often as need be."""
        self._stopped_at = self._stopped_at or self.now()
        if steps := self.clock.release():
            self._problems.count(
                f"the device was not seen to finish the last {steps:,} of the steps, so they are left out.",
                key="unfinished steps",
            )

    def reset_lock(self) -> None:
        """In a forked child, where the thread that held it does not exist."""
        self._lock, self._is_folding = threading.RLock(), False

    def _fold(self) -> float:
        """Returns the time to read the timeline at."""
        if not self._is_folding:  # a signal handler may take a snapshot in the middle of a fold
            try:
                self._is_folding = True
                self.timeline.fold()
                self._is_folding = False
            except BaseException:  # not `finally`, whose own first line a Ctrl-C could cut off
                self._is_folding = False
                raise
        return self._stopped_at or self.now()

    def _clock_failed(self, error: Exception) -> None:
        self._problems.failed("reading the device's clock, so the host's is used from now on", error)
