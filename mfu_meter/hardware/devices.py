"""What torch can tell about the device that work runs on."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class DeviceInfo:
    device: torch.device
    name: str
    sm_count: int | None = None
    uuid: str = ""


def describe_device(device: torch.device) -> DeviceInfo:
    if device.type == "cuda":  # ROCm too
        properties = torch.cuda.get_device_properties(device)
        uuid = str(getattr(properties, "uuid", ""))
        if uuid and not torch.version.hip and not uuid.startswith(("GPU-", "MIG-")):
            uuid = f"{'MIG' if ' MIG ' in properties.name else 'GPU'}-{uuid}"  # as DCGM writes it
        return DeviceInfo(device, properties.name, properties.multi_processor_count, uuid)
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
