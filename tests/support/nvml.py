"""The real nvidia-ml-py, on a stand-in for the driver's library. No card takes part."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from mfu_meter.hardware import peak, sampler
from mfu_meter.hardware.devices import DeviceInfo
from tests.support.device import pretend_card
from tests.support.programs import program

UUIDS = OTHER, OWN, SLICE = "GPU-0000", "GPU-1234", "MIG-5678"
GIB = 2**30
# NVML's bits, and its codes.
IDLE, POWER_CAP, HW_SLOWDOWN, SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x1, 0x4, 0x8, 0x20, 0x40, 0x80
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 15, 18


class Card(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("millijoules", "used_bytes", "reasons", "utilization", "clock", "mig_mode"),
            *("tensor_permille", "tensor_sum", "snapshots"),
        )
    )


def compiled(folder, *flags):
    path = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run([program("cc", "gcc"), "-shared", "-fPIC", *flags, "-o", path, source], check=True)
    return path


class Driver:
    """Each card is fully busy at its top clock, has 60 GiB in use, and has used energy before."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.cards = dict(zip(UUIDS, (Card * 3).in_dll(self.library, "cards"), strict=True))
        for card in self.cards.values():
            card.millijoules, card.used_bytes, card.utilization, card.clock = 10**12, 60 * GIB, 100, 2000

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def draw(self, joules, uuid=OWN):
        self.cards[uuid].millijoules += round(1000 * joules)


def installed_driver(monkeypatch, folder, *flags):
    """Meters then train on `OWN`, and take a sample only as they begin and end, and when `sample` says."""
    pynvml = pytest.importorskip("pynvml")
    driver = Driver(compiled(folder, *flags))
    monkeypatch.setattr(pynvml, "nvmlLib", driver.library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(sampler, "_PERIOD_SECONDS", 3600)
    monkeypatch.setattr(sampler, "_STALE_SECONDS", 3600)
    monkeypatch.setattr(sampler, "_CLOSING_SECONDS", 60)  # for a busy machine
    pretend_card(monkeypatch, "A stand-in", has_nvml=True)
    return driver


def train_on(monkeypatch, uuid, name="A stand-in"):
    monkeypatch.setattr(peak, "describe_device", lambda used: DeviceInfo(used, name, None, uuid))


def sampler_of(meter):
    return meter._core.measurement._sampler


def sample(meter):
    """One more, in place of a second's wait. It returns early if the sampler's thread has ended."""
    own = sampler_of(meter)

    def wait_for_one_after(moment):
        while own._sampled_at == moment and own._thread.is_alive():
            own._thread.join(0.001)

    wait_for_one_after(0)
    before = own._sampled_at
    own._wake.put(None)
    wait_for_one_after(before)
