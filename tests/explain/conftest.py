import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled():
    yield
    torch.compiler.reset()
