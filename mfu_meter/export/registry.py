"""Joins a registry of the user's. All meters in one registry share a collector, so no series repeats."""

import threading
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from mfu_meter.export.collector import MeterCollector


class _MergedCollector(Collector):
    def __init__(self) -> None:
        self.members: list[MeterCollector] = []

    def describe(self) -> Iterable[Metric]:
        return []

    def collect(self) -> Iterable[Metric]:
        moments = [member.moment() for member in self.members]
        newest = {(moment.details.run, moment.details.rank): moment for moment in moments}
        merged: dict[str, Metric] = {}
        for family in (family for moment in newest.values() for family in moment.collect()):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()


_joined: WeakKeyDictionary[CollectorRegistry, _MergedCollector] = WeakKeyDictionary()
_lock = threading.Lock()


def join(registry: CollectorRegistry, collector: MeterCollector) -> None:
    """A closed meter's last figures stay until the next meter joins."""
    with _lock:
        if registry not in _joined:
            registry.register(together := _MergedCollector())
            _joined[registry] = together
        together = _joined[registry]
        together.members = [
            *(member for member in together.members if not member.details().closed),
            collector,
        ]
