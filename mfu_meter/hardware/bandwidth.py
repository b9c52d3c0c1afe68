"""A device's memory bandwidth, and where that figure came from."""

from typing import NamedTuple

from mfu_meter.hardware.devices import DeviceInfo
from mfu_meter.hardware.measure import best_copy_rate
from mfu_meter.hardware.table import find_card


class Bandwidth(NamedTuple):
    bytes_per_second: float
    source: str  # "user", "datasheet" or "measured"


def bandwidth_of(info: DeviceInfo, given: float | None) -> Bandwidth | None:
    if given is not None:
        return Bandwidth(given, "user")
    if info.device.type == "cpu":
        return Bandwidth(best_copy_rate(info.device, 0), "measured")
    card = find_card(info.name, info.sm_count)
    rate = card.memory_bytes_per_second if card else None
    return Bandwidth(rate, "datasheet") if rate else None
