"""A simulated asynchronous device: work is queued at once, and runs in order on a fake clock."""

import sys
import weakref

import numpy
import torch

from mfu_meter.hardware import peak
from mfu_meter.hardware.devices import DeviceInfo
from mfu_meter.timing import device_events


class SimulatedDevice:
    def __init__(self, clock):
        self.clock = clock
        self.busy_until = 0.0
        self.rate = 1.0  # of its own clock against the host's
        self.latency = 10e-6  # an event completes this long after it is recorded, at the earliest
        self.events = weakref.WeakSet()
        self.events_made = self.calls = 0
        self.capturing = self.broken = self.on_side_stream = self.records_on_side_stream = False

    def launch(self, device_seconds, host_seconds):
        self.busy_until = max(self.busy_until, self.clock.now) + device_seconds
        self.clock.sleep(host_seconds)

    def drain(self):
        """What `.item()` does."""
        self.clock.now = max(self.clock.now, self.busy_until)

    def new(self):
        self.events_made += 1
        self.events.add(event := _Event(self))
        return event

    def follow_stream(self):
        self.records_on_side_stream = self.on_side_stream

    def record(self, event):
        self.touch()
        event.at = max(0 if self.records_on_side_stream else self.busy_until, self.clock.now + self.latency)

    def is_idle(self):
        self.touch()
        return self.records_on_side_stream or self.busy_until <= self.clock.now

    def is_capturing(self):
        return self.capturing

    def touch(self):
        self.calls += 1
        assert not self.capturing, "an event was used during graph capture"
        if self.broken:
            raise RuntimeError("CUDA error: unspecified launch failure")


class _Event:
    def __init__(self, device):
        self.device = device

    def query(self):
        self.device.touch()
        return self.at <= self.device.clock.now

    def elapsed_time(self, later):
        assert self.query() and later.query(), "an event was read before it completed"
        return float(numpy.float32((later.at - self.at) * 1000 * self.device.rate))


def pretend_card(monkeypatch, name, sm_count=None, device=None, *, has_nvml=False):
    """Work on the CPU is taken for this card's, and timed by `device`, or else by the host."""
    if not has_nvml:  # a real driver would not know its UUID
        monkeypatch.setitem(sys.modules, "pynvml", None)
    use = peak.Peaks.set_devices
    monkeypatch.setattr(peak.Peaks, "set_devices", lambda self, devices: use(self, {torch.device("cuda", 0)}))
    monkeypatch.setattr(peak, "describe_device", lambda used: DeviceInfo(used, name, sm_count, "GPU-1234"))
    monkeypatch.setattr(device_events, "events_of", lambda used: device)
