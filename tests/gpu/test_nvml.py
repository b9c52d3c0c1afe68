"""What the card says through NVML, against nvidia-smi and torch. On a CPU it must all be absent."""

import subprocess
import time

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from tests.gpu.test_timing import Work

pytestmark = [pytest.mark.exclusive, pytest.mark.real_card("NVML")]

BUSY_SECONDS = 6


def nvidia_smi(uuid, field):
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def test_a_busy_card_reports_its_energy_memory_and_utilisation(device, record_property):
    pytest.importorskip("pynvml")
    work = Work(device)
    with Meter(work.model) as meter:
        work.steps(meter, 5)
        uuid, until = meter._core.details().gpu_uuid, time.monotonic() + BUSY_SECONDS
        if uuid.startswith("MIG-"):
            pytest.skip("a MIG slice has no energy or utilisation of its own")
        while device == "cuda" and time.monotonic() < until:
            work.steps(meter, 20)
            work.backend.synchronize()
        work.steps(meter, 300)  # which keep it busy while nvidia-smi starts
        if device == "cuda":
            watts, mebibytes = (nvidia_smi(uuid, field) for field in ("power.draw", "memory.used"))
    card, joules = meter._core.details().telemetry, meter.snapshot().joules
    if device == "cpu":
        assert (card, joules, meter.snapshot().errors) == (None, None, 0)
        return
    record_property("power", f"{card.watts:.0f} W, and {watts:.0f} W by nvidia-smi")
    record_property("utilisation", f"{card.utilization:.0%}")
    record_property("clock held down", f"{card.throttled_shares}, by {card.clock_loss:.0%}")
    assert meter.snapshot().errors == 0 and joules >= BUSY_SECONDS * card.watts * 0.8
    assert card.watts == approx(watts, rel=0.25) and card.utilization > 0.8
    assert torch.cuda.memory_reserved() <= card.peak_memory_bytes == approx(mebibytes * 2**20, rel=0.05)
    assert card.latest_throttle_reason is not None
