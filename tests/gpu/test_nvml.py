"""What the card says through NVML, against nvidia-smi and torch. On a CPU it must all be absent."""

import subprocess
import time

import pytest
import torch
from pytest import approx

from mfu_meter import Meter
from mfu_meter.report.as_json import report_data
from tests.gpu.test_precision import require_capability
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


@pytest.mark.gpu
@pytest.mark.parametrize("is_hidden", [False, True])
def test_the_tensor_pipes_agree_with_the_count_unless_it_is_low(is_hidden, record_property):
    """A third of the true FLOPs is given, where the work is hidden."""
    pytest.importorskip("pynvml")
    require_capability("cuda", (9, 0))
    work = Work("cuda")
    with Meter(work.model, flops_per_step=work.flops / 3 if is_hidden else None) as meter:
        until = time.monotonic() + BUSY_SECONDS
        while time.monotonic() < until:
            work.steps(meter, 20)
            work.backend.synchronize()
    got, report = meter.snapshot(), report_data(meter._core.job())
    if meter._core.details().gpu_uuid.startswith("MIG-"):
        pytest.skip("a MIG slice has no clock of its own")
    record_property("clock ratio", f"{got.clock_ratio:.3f}")
    record_property("tensor utilisation", f"{got.tensor_utilization:.1%}, at an HFU of {got.hfu:.1%}")
    record_property("verdict", report["verdict"])
    assert got.tensor_utilization == approx(got.hfu * (3 if is_hidden else 1), rel=0.1)
    assert got.tensor_utilization <= got.clock_ratio < 1.15 and got.errors == 0
    assert ("unseen_work" in {each["kind"] for each in report["findings"]}) == is_hidden
    assert is_hidden or got.mfu <= report["possible_mfu"] < 1.25 * got.mfu
