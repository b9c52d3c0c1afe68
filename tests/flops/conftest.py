import pytest
import torch

from mfu_meter.flops.formulas import custom


@pytest.fixture(autouse=True)
def nothing_compiled_or_registered(monkeypatch):
    monkeypatch.setattr(custom, "OPS", {})
    monkeypatch.setattr(custom, "CLASSES", {})
    yield
    torch.compiler.reset()
