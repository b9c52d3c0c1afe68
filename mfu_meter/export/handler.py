"""Turns the bytes of a request for /metrics into those of its response."""

import io
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import MetricsHandler
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from mfu_meter.export.scrapers import Sender

_TIMEOUT_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"
_SCRAPED_FORMATS = ("openmetrics", "version=0.0.4")  # what scrapers ask for, and curl and browsers do not
# These say how a scraper will be told of the run's end, so they would be untrue for any other client.
_FOR_SCRAPERS_ONLY = ("mfu_meter_exit_wait_seconds", "mfu_meter_discovery_only")


class Handler(MetricsHandler):
    """Answers a request that has arrived in full. It works on bytes, so no client can make it wait."""

    def __init__(self, collector: Collector, request: bytes, client_address: str) -> None:
        self.scraper: Sender | None = None
        self._collector = collector
        self._address = client_address
        self.rfile = io.BytesIO(request)
        self.wfile = self.response = io.BytesIO()
        self.handle_one_request()

    def do_GET(self) -> None:
        accepted = self.headers.get("Accept", "")
        if _TIMEOUT_HEADER in self.headers or any(name in accepted for name in _SCRAPED_FORMATS):
            self.scraper = Sender(self._address, self.headers.get("User-Agent", ""), self._timeout_seconds())
        families = self._collector.collect()
        shown = [family for family in families if self.scraper or family.name not in _FOR_SCRAPERS_ONLY]
        # `?name[]=` finds only the names that a registry saw at registration, and a meter's series come and go.
        self.registry = registry = CollectorRegistry(auto_describe=True)
        registry.register(_Collected(shown))
        super().do_GET()

    def _timeout_seconds(self) -> float:
        with suppress(ValueError):
            if 0 < (seconds := float(self.headers.get(_TIMEOUT_HEADER, ""))) < math.inf:
                return seconds
        return 0


@dataclass(eq=False)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
