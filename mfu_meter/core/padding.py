"""The share of a batch that is padding, sampled from attention masks without waiting for the device."""

from typing import Any, NamedTuple

import torch

from mfu_meter.flops.batches import padding_mask
from mfu_meter.timing.device_events import events_of

_TRIES = 8  # batches in a row without a mask, after which only one in this many is searched


class _Copy(NamedTuple):
    """A count on its way from the device. It may be read once `event` has completed."""

    event: Any
    real: torch.Tensor
    positions: int


class Padding:
    """The training thread samples, and any thread may read `share`."""

    def __init__(self) -> None:
        self._real = self._positions = self._misses = 0
        self._in_flight: _Copy | None = None

    @property
    def share(self) -> float | None:
        return 1 - self._real / self._positions if self._positions else None

    def sample(self, batch: Any) -> None:
        self._misses += 1
        if self._misses > _TRIES and self._misses % _TRIES:  # most jobs have no mask, and looking is not free
            return
        mask = padding_mask(batch)
        if mask is None or mask.is_floating_point():  # a float mask may be additive, where zero means real
            return
        self._misses = 0
        if mask.is_cpu:
            self._add(mask.count_nonzero(), mask.numel())
            return
        events = events_of(mask.device)
        if events is None or events.is_capturing():
            return
        if self._in_flight is not None:
            event, real, positions = self._in_flight
            if not event.query():
                return
            self._add(real, positions)
        self._in_flight = _Copy(events.new(), mask.count_nonzero().to("cpu", non_blocking=True), mask.numel())
        events.record(self._in_flight.event)

    def release(self) -> None:
        """Drop the device's event."""
        self._in_flight = None

    def _add(self, real: torch.Tensor, positions: int) -> None:
        self._positions += positions
        self._real += int(real)
