import weakref

import pytest
import torch

from mfu_meter.hardware import measure
from mfu_meter.hardware.bandwidth import bandwidth_of
from mfu_meter.hardware.devices import DeviceInfo, describe_device

CPU, CUDA = describe_device(torch.device("cpu")), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def nothing_measured():
    measure._measure_bandwidth_once.cache_clear()
    yield
    measure._measure_bandwidth_once.cache_clear()


@pytest.mark.parametrize(
    ("name", "sm_count", "gigabytes"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 3350),
        ("NVIDIA A100-SXM4-40GB", 108, 1555),
        ("NVIDIA A100-SXM4-80GB", 108, 2039),
        ("NVIDIA A800 80GB PCIe", 108, 1940),
        ("Tesla V100-SXM2", 80, 900),  # both sizes have the same
    ],
)
def test_a_card_has_its_datasheets_bandwidth(name, sm_count, gigabytes):
    assert bandwidth_of(DeviceInfo(CUDA, name, sm_count), None) == (gigabytes * 1e9, "datasheet")


@pytest.mark.parametrize(
    ("name", "sm_count"),
    [
        ("Acme X1", 100),
        ("NVIDIA GeForce RTX 3060", 28),  # 240 GB/s with 8 GB, and 360 with 12
        ("NVIDIA GeForce RTX 3080", 70),  # the 12 GB model, whose row is the 10 GB model's
        ("NVIDIA A100-SXM4", 108),
        ("Tesla P100-PCIE-12GB", 56),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 14),
    ],
)
def test_a_bandwidth_is_never_guessed(name, sm_count):
    info = DeviceInfo(CUDA, name, sm_count)
    assert bandwidth_of(info, None) is None
    assert bandwidth_of(info, 1e12) == (1e12, "user")


def test_the_meta_device_has_none():
    assert bandwidth_of(describe_device(torch.device("meta")), None, measure=True) is None


def test_a_card_is_measured_only_on_request_and_if_the_table_lacks_it(monkeypatch):
    monkeypatch.setattr(measure, "best_memory_rate", lambda device, seconds: 5e11)
    assert bandwidth_of(DeviceInfo(CUDA, "Acme X1"), None, measure=True) == (5e11, "measured")
    assert bandwidth_of(DeviceInfo(CUDA, "NVIDIA H200"), None, measure=True) == (4.8e12, "datasheet")


def test_a_cpu_is_measured_once_by_its_best_kernel_and_leaves_nothing(monkeypatch):
    buffers = []

    def one_second(work, device):
        buffers.append(weakref.ref(work()))
        return 1

    monkeypatch.setattr(measure, "_seconds_of", one_second)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    rng = torch.get_rng_state()
    assert bandwidth_of(CPU, None) == (2 * 2**26, "measured")  # in place, 64 MiB is read and written
    assert torch.equal(torch.get_rng_state(), rng) and all(buffer() is None for buffer in buffers)
    buffers.clear()
    assert bandwidth_of(CPU, None) and not buffers
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert bandwidth_of(CPU, None) == (2 * 3 * 2**25, "measured")


def test_there_is_no_figure_without_the_memory_to_measure_it(monkeypatch):
    monkeypatch.setattr(measure, "_BUFFER_BYTES_PER_THREAD", 2**58)
    assert bandwidth_of(CPU, None) is None
