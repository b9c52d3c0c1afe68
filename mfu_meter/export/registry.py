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
        scrapes = [member.scrape() for member in self.members]
        newest = {(scrape.details.run, scrape.details.rank): scrape for scrape in scrapes}
        merged: dict[str, Metric] = {}
        for family in (family for scrape in newest.values() for family in scrape.collect()):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()


_joined: WeakKeyDictionary[CollectorRegistry, _MergedCollector] = WeakKeyDictionary()
_lock = threading.Lock()


def join(registry: CollectorRegistry, collector: MeterCollector) -> None:
    """A closed meter's last figures stay until the next meter joins."""
    with _lock:
        if registry not in _joined:
            registry.register(merged := _MergedCollector())
            _joined[registry] = merged
        merged = _joined[registry]
        merged.members = [
            *(member for member in merged.members if not member.details().closed),
            collector,
        ]
