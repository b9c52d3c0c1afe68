"""Reads numbers off a device without waiting for it: each is copied, and handed on once it has arrived."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mfu_meter.timing import device_events
from mfu_meter.timing.clocks import Events

_MOST_IN_FLIGHT = 256  # as many as a device's clock allows itself


class LateReads:
    """One for a meter. It is for the training thread, except `release`."""

    def __init__(self) -> None:
        self._in_flight: deque[tuple[Events, Any, Tensor, Callable[[Any], object]]] = deque()

    def can_read(self, tensor: Tensor) -> bool:
        """Not from a device without events, nor during a CUDA graph's capture. Ask before computing on it."""
        if tensor.is_cpu:
            return True
        self.collect()
        events = device_events.events_of(tensor.device)
        return events is not None and not events.is_capturing() and len(self._in_flight) < _MOST_IN_FLIGHT

    def ask(self, number: Tensor, then: Callable[[Any], object]) -> None:
        if number.is_cpu:
            then(number.tolist())  # unlike `item`, it is no op that a mode of the user's would see
        elif events := device_events.events_of(number.device):
            copy = number.to("cpu", non_blocking=True)
            events.record(event := events.new())
            self._in_flight.append((events, event, copy, then))

    def collect(self) -> bool:
        """Hand on those that have arrived, and say whether any had."""
        in_flight, before = self._in_flight, len(self._in_flight)
        while in_flight and not in_flight[0][0].is_capturing() and in_flight[0][1].query():
            *_, copy, then = in_flight.popleft()
            then(copy.tolist())
        return len(in_flight) < before

    def release(self) -> None:
        """Drop the device's events, which must not outlive the meter: CUDA aborts a forked child that frees one."""
        self._in_flight.clear()
