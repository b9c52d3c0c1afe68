"""Times many short stretches of one step, by the host's clock or by a device's events. It never waits."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Generic, TypeVar

from mfu_meter.timing.clocks import Events

Label = TypeVar("Label")

# A model with 5,000 calls of modules in a step takes this many. It bounds the events that are alive at once.
_MOST_LAPS = 20_000


class Laps(Generic[Label]):
    """Each lap lasts until the next begins. One thread at a time uses it, and only the training thread reads it."""

    def __init__(self, now: Callable[[], float], events: Events | None) -> None:
        self.labels: list[Label | None] = []  # None for time that is left out
        self._stamps: list[Any] = []
        self._now = now
        self._events = events

    def begin(self, label: Label | None) -> bool:
        """False if it cannot, after which the laps say nothing."""
        events = self._events
        if len(self._stamps) >= _MOST_LAPS or (events is not None and events.is_capturing()):
            return False
        if events is None:
            stamp = self._now()
        else:
            events.record(stamp := events.new())
        self._stamps.append(stamp)
        self.labels.append(label)
        return True

    def seconds(self) -> dict[Label, float] | None:
        """By label, up to the beginning of the last lap. None until the device has got there."""
        stamps, events = self._stamps, self._events
        if events is not None and (events.is_capturing() or not stamps[-1].query()):
            return None
        seconds: dict[Label, float] = defaultdict(float)
        for label, (start, end) in zip(self.labels, pairwise(stamps), strict=False):
            if label is not None:
                seconds[label] += end - start if events is None else start.elapsed_time(end) / 1000
        return seconds

    def release(self) -> None:
        """Let go of the events, which must not outlive the meter: CUDA aborts a forked child that frees one."""
        self._stamps.clear()
