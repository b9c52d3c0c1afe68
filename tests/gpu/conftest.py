import pytest
import torch

from tests.gpu.comparison import Comparison


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def compare(device, record_property):
    return Comparison(device, record_property)


@pytest.fixture(autouse=True)
def nothing_compiled_or_queued():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel's error surfaces here, in the case that launched it
    torch.compiler.reset()
