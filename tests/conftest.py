import logging
import os

import pytest
import torch

from mfu_meter.core.process import open_cores
from mfu_meter.goodput.names import TakenNumbers
from mfu_meter.timing import clocks
from tests.support import device_thread
from tests.support.time import FakeTime

# Two test workers share the machine, and a run's bits must not depend on its threads.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--device-thread", action="store_true", help="run backward on a device's thread, as a GPU does"
    )
    parser.addoption("--loops", type=int, default=100, help="how many random loops to try")


def pytest_configure(config):
    if config.getoption("--device-thread"):
        device_thread.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test has its own folder, no launcher's variables, and quiet, strict meters that serve nothing."""
    for name in list(os.environ):
        is_launchers = name.startswith(("SLURM_", "KUBERNETES_", "MASTER_"))
        if is_launchers or name.startswith("MFU_METER_") or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MFU_METER_PORT", "none")
    monkeypatch.setenv("MFU_METER_SUMMARY", "0")
    monkeypatch.setenv("MFU_METER_STRICT", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("mfu_meter.goodput.run.taken_numbers", TakenNumbers())
    monkeypatch.chdir(tmp_path)
    yield
    for left_open in open_cores.newest_first():
        left_open.close(failed=False)


@pytest.fixture
def clock(monkeypatch):
    """Meters made in this test see only the time that `clock.sleep` lets pass."""
    fake = FakeTime()
    monkeypatch.setattr(clocks, "system_time", fake.as_time)
    return fake


@pytest.fixture
def warnings(caplog):
    """A function that gives the meter's warnings so far."""
    caplog.set_level(logging.WARNING, logger="mfu_meter")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "mfu_meter"]
