"""Live MFU and goodput for PyTorch training, on Prometheus."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["Meter", "Snapshot", "attach", "lookup_peak", "register_op", "trace_flops"]

if TYPE_CHECKING:
    from mfu_meter.adapters.hooks.attach import attach
    from mfu_meter.flops.formulas.custom import register_op
    from mfu_meter.flops.tracing.trace import trace_flops
    from mfu_meter.hardware.table import lookup_peak
    from mfu_meter.meter import Meter
    from mfu_meter.snapshot import Snapshot

# Loaded on first use, so that the commands that need no torch answer at once.
_HOMES = {
    "Meter": "meter",
    "Snapshot": "snapshot",
    "attach": "adapters.hooks.attach",
    "lookup_peak": "hardware.table",
    "register_op": "flops.formulas.custom",
    "trace_flops": "flops.tracing.trace",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mfu_meter' has no attribute {name!r}")
    return getattr(import_module(f"mfu_meter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
