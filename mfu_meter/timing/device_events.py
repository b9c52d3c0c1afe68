"""The timing events of a real accelerator."""

from typing import Any

import torch

from mfu_meter.timing.clocks import Events
from mfu_meter.torch_glue.events import open_captures


class _TorchEvents:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = getattr(torch, device.type)
        self._is_stream_capturing = getattr(self._backend, "is_current_stream_capturing", bool)
        self.follow_stream()

    def follow_stream(self) -> None:
        self._stream = self._backend.current_stream(self._device)

    def new(self) -> Any:
        return self._backend.Event(enable_timing=True)

    def record(self, event: Any) -> None:
        event.record(self._stream)

    def is_idle(self) -> bool:
        return bool(self._stream.query())

    def count_unreached(self, events: list[Any]) -> int:
        """With one for whatever follows them. A thread that chose no device would make a context on the first."""
        with self._backend.device(self._device):
            return sum(not event.query() for event in events) + (not self.is_idle())

    def is_capturing(self) -> bool:
        """CUDA forbids every thread to ask about an event while any of them captures a graph."""
        return bool(open_captures.users or self._is_stream_capturing())


def events_of(device: torch.device) -> Events | None:
    """None where the host's clock must do. ROCm is `cuda` too."""
    return _TorchEvents(device) if device.type in ("cuda", "xpu") else None
