import pytest
import torch

from mfu_meter.timing import clocks
from tests.card.state import simulated_card
from tests.gpu.comparison import Comparison


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def compare(device, record_property):
    return Comparison(device, record_property)


@pytest.fixture
def host(request):
    """The host's `monotonic` and `sleep`. On the simulated card they are driven, so no load can disturb a stopwatch."""
    if simulated_card() and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("card_clock")
    return clocks.system_time()


@pytest.fixture(autouse=True)
def nothing_compiled_or_queued():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel's error surfaces here, in the case that launched it
    torch.compiler.reset()
