"""Gives the CPU's work another device's name, for tests of peaks and reports. tests/card/ simulates a whole card."""

import sys

import torch

from mfu_meter.hardware import peak
from mfu_meter.hardware.devices import DeviceInfo
from mfu_meter.timing import device_events


def pretend_card(monkeypatch, name, sm_count=None, *, has_nvml=False):
    """Work on the CPU is taken for this card's, and timed by the host."""
    if not has_nvml:  # a real driver would not know its UUID
        monkeypatch.setitem(sys.modules, "pynvml", None)
    use = peak.Peaks.set_devices
    monkeypatch.setattr(peak.Peaks, "set_devices", lambda self, devices: use(self, {torch.device("cuda", 0)}))
    monkeypatch.setattr(peak, "describe_device", lambda used: DeviceInfo(used, name, sm_count, "GPU-1234"))
    monkeypatch.setattr(device_events, "events_of", lambda used: None)


def read_through_the_card(monkeypatch):
    """Tensors on the CPU, which have values, are read as late as if they were on the simulated card."""
    events = device_events.events_of(torch.device("cuda", 0))
    monkeypatch.setattr(device_events, "events_of", lambda used: events)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
