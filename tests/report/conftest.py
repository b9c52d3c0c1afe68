import pytest


@pytest.fixture
def toy_device(monkeypatch):
    """A toy model's step takes a second only at rates that the options would take for a wrong unit."""
    monkeypatch.setattr("mfu_meter.options.parsers._LOWEST_PEAK_FLOPS", 0)
    monkeypatch.setattr("mfu_meter.base.quantities._SLOWEST_MEMORY", 0)
