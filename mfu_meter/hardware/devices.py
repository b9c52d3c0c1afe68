"""What torch can tell about the device that work runs on."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from mfu_meter.hardware.table import Card, find_card, is_time_shared, possible_cards


@dataclass(frozen=True)
class DeviceInfo:
    device: torch.device
    name: str
    sm_count: int | None = None
    uuid: str = ""
    architecture: str = ""  # of an AMD card, whose name is often only "AMD Radeon Graphics"
    memory_bytes: int | None = None

    @property
    def card(self) -> Card | None:
        return find_card(self.name, self.sm_count, self.architecture, self.memory_bytes)

    @property
    def flops_per_sm(self) -> float | None:
        """One multiprocessor's part of the datasheet's peak."""
        if (card := self.card) is None:
            return None
        peak, count = card.half_peak or card.peaks.get("fp32"), card.sm_count or self.sm_count
        return peak / count if peak and count else None

    @property
    def why_no_card(self) -> str:
        """A clause that follows its name, with the choices if there are any."""
        found = possible_cards(self.name, self.sm_count, self.architecture, self.memory_bytes)
        choices = [f"{card.name} (16-bit peak {(card.half_peak or 0) / 1e12:g}e12)" for card in found]
        if found and is_time_shared(self.name):
            return f"has an unknown share of the time of one {choices[0]}"
        return f"could be {' or '.join(choices)}" if len(found) > 1 else "is not in the table of peaks"


def describe_device(device: torch.device) -> DeviceInfo:
    if device.type == "cuda":  # ROCm too
        properties = torch.cuda.get_device_properties(device)
        uuid = str(getattr(properties, "uuid", ""))
        if uuid and not torch.version.hip and not uuid.startswith(("GPU-", "MIG-")):
            uuid = f"{'MIG' if ' MIG ' in properties.name else 'GPU'}-{uuid}"  # as DCGM writes it
        architecture = getattr(properties, "gcnArchName", "").partition(":")[0]
        if not architecture.startswith("gfx"):  # NVIDIA's cards repeat their name there
            architecture = ""
        name, memory_bytes = properties.name or architecture, getattr(properties, "total_memory", None)
        return DeviceInfo(device, name, properties.multi_processor_count, uuid, architecture, memory_bytes)
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        return DeviceInfo(device, xpu.name, xpu.gpu_eu_count, str(getattr(xpu, "uuid", "")))
    return DeviceInfo(device, _cpu_name() if device.type == "cpu" else device.type)


def default_device() -> torch.device:
    """The accelerator that this machine would train on, or else its CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _cpu_name() -> str:
    model = platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            model = match[1].strip()
    threads = torch.get_num_threads()  # part of the name, because the measured peak depends on it
    return f"CPU ({model}, {threads} thread{'s' * (threads != 1)})"
