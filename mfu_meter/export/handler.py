"""Turns the bytes of a request into those of its response: the metrics, unless it asks for a page."""

import io
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import MetricsHandler
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from mfu_meter.base.addresses import RANKS_PATH, is_loopback
from mfu_meter.export.scrapers import Sender

_TIMEOUT_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"
_SCRAPED_FORMATS = ("openmetrics", "version=0.0.4")  # what scrapers ask for, and curl and browsers do not
# These say how a scraper will be told of the run's end, so they would be untrue for any other client.
_FOR_SCRAPERS_ONLY = ("mfu_meter_exit_wait_seconds", "mfu_meter_discovery_only")


class Pages(Protocol):
    def html(self, *, with_stacks: bool) -> bytes: ...

    def ranks(self, *, with_stacks: bool) -> bytes: ...


class Site(NamedTuple):
    """What a server has beside its metrics."""

    pages: Pages
    host: str  # as the user named it
    is_on_loopback: bool


class Handler(MetricsHandler):
    """Answers a request that has arrived in full. It works on bytes, so no client can make it wait."""

    def __init__(self, collector: Collector, site: Site | None, request: bytes, client_address: str) -> None:
        self.scraper: Sender | None = None
        self._collector, self._site = collector, site
        self._address = client_address
        self.rfile = io.BytesIO(request)
        self.wfile = self.response = io.BytesIO()
        self.handle_one_request()

    def do_GET(self) -> None:
        accepted, site, path = self.headers.get("Accept", ""), self._site, self.path.partition("?")[0]
        is_for_html = path == "/" and "text/html" in accepted.lower()
        is_for_page = is_for_html or path == RANKS_PATH
        # A site can point its own name at 127.0.0.1, and a browser then lets it read the answers. A scraper may
        # well use another name, as from a container.
        is_from_browser = is_for_page or self.headers.get("User-Agent", "").startswith("Mozilla/")
        if site and site.is_on_loopback and is_from_browser and not self._names_this_host(site):
            self._answer(
                HTTPStatus.FORBIDDEN, "text/plain", b"This meter answers only to localhost and 127.0.0.1.\n"
            )
        elif site and is_for_page:
            with_stacks = is_loopback(self._address) and self._names_this_host(site)
            kind, make = (
                ("text/html", site.pages.html) if is_for_html else ("application/json", site.pages.ranks)
            )
            self._answer(HTTPStatus.OK, kind, make(with_stacks=with_stacks))
        else:
            self._serve_metrics(accepted)

    def _names_this_host(self, site: Site) -> bool:
        try:
            name = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name == site.host.lower()

    def _answer(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def _serve_metrics(self, accepted: str) -> None:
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
