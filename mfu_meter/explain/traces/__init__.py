"""Reads the traces that torch's profiler exports, without importing torch."""

from pathlib import Path

from mfu_meter.base.breakdown import Profile
from mfu_meter.explain.traces.analysis import analyze
from mfu_meter.explain.traces.events import BadTrace
from mfu_meter.explain.traces.files import read_trace
from mfu_meter.explain.traces.verdict import next_action

__all__ = ["BadTrace", "next_action", "profile_of"]


def profile_of(path: Path) -> Profile:
    """Where the time of one trace went. Raises `BadTrace` for a file that cannot be used."""
    return analyze(read_trace(path)).profile
