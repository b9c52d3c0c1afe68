"""A device's memory bandwidth, and where that figure came from."""

from typing import NamedTuple

from mfu_meter.hardware.devices import DeviceInfo
from mfu_meter.hardware.measure import measured_bandwidth


class Bandwidth(NamedTuple):
    bytes_per_second: float
    source: str  # "user", "datasheet" or "measured"


def bandwidth_of(info: DeviceInfo, given: float | None, *, measure: bool = False) -> Bandwidth | None:
    """The given figure, or else the table's. Failing both, a CPU is measured, and with `measure` any device."""
    if given is not None:
        return Bandwidth(given, "user")
    card = info.card
    if card and card.memory_bytes_per_second:
        return Bandwidth(card.memory_bytes_per_second, "datasheet")
    if info.device.type == "cpu" or (measure and info.device.type != "meta"):
        rate = measured_bandwidth(info.device)
        return Bandwidth(rate, "measured") if rate else None
    return None
