"""Joins a registry of the user's. All meters in one registry share a collector, so no series repeats."""

import threading
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry

from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.merging import Merged

_joined: WeakKeyDictionary[CollectorRegistry, Merged[MeterCollector]] = WeakKeyDictionary()
_lock = threading.Lock()


def join(registry: CollectorRegistry, collector: MeterCollector) -> None:
    """A closed meter's last figures stay until the next meter joins."""
    with _lock:
        if registry not in _joined:
            registry.register(merged := Merged[MeterCollector]())
            _joined[registry] = merged
        merged = _joined[registry]
        merged.members = [
            *(member for member in merged.members if not member.details().closed),
            collector,
        ]
