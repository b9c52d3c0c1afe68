import gc
import logging
import os
import tempfile

import pytest
import torch

from mfu_meter.core.process import open_cores
from mfu_meter.flops.counting import kernels
from mfu_meter.goodput.names import TakenNumbers
from mfu_meter.timing import clocks
from tests.card import build
from tests.card.state import simulated_card
from tests.support import device_thread, fork_server
from tests.support.time import CardTime, FakeTime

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
    if not hasattr(config, "workerinput"):  # the workers of pytest-xdist share the fork servers
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ |= {fork_server.FOLDER: folder.name, fork_server.OWNER: str(os.getpid())}


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Or each garbage collection in a test walks all that the libraries' imports have made."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if (real := item.get_closest_marker("real_card")) and (
            simulated_card() or not torch.cuda.is_available()
        ):
            pytest.skip(f"needs a real card, for {real.args[0]}")
        if not torch.cuda.is_available():
            lacks_card()


def lacks_card():
    reason = build.why_unavailable() or "pytest was not started on it, as `make test` does"
    (pytest.fail if os.environ.get("NEEDS_CARD") else pytest.skip)(f"needs the simulated card, but {reason}")


@pytest.fixture(autouse=True)
def card_has_no_complaints():
    """On the simulated card, each test finds it idle, and fails for a call that CUDA forbids or the card lacks."""
    if card := simulated_card():
        card.reset()
    yield
    if card and (complaints := card.take_complaints()):
        pytest.fail(f"the simulated card complains: {sorted(set(complaints))}")


@pytest.fixture
def card():
    """The simulated card's tallies and settings."""
    return simulated_card() or lacks_card()


@pytest.fixture
def card_clock(card, monkeypatch):
    """Like `clock`, for meters and the simulated card together. Time also passes while the host waits for the card."""
    driven = CardTime(card)
    monkeypatch.setattr(clocks, "system_time", driven.as_time)
    return driven


@pytest.fixture
def on_card(card_clock):
    """The same, and new tensors are made on the simulated card."""
    with torch.device("cuda"):
        yield card_clock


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
    monkeypatch.setattr(
        open_cores, "has_had_a_run", True
    )  # or a first meter would start with the test worker
    monkeypatch.chdir(tmp_path)
    yield
    for left_open in open_cores.newest_first():
        left_open.close(failed=False)
    kernels.remove_if_unused()  # which stay if a test's own thread had multiplied when its meter closed


@pytest.fixture(autouse=True)
def tf32_as_it_was():
    """On a GPU, a Trainer that compiles turns it on for the whole process."""
    owners = torch.backends, torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [owner.fp32_precision for owner in owners]
    yield
    for owner, precision in zip(owners, before, strict=True):
        if owner.fp32_precision != precision:
            owner.fp32_precision = precision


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
