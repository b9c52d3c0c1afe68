"""Pushes to a Pushgateway, grouped by run and rank."""

import base64
from functools import partial
from urllib.parse import unquote, urlsplit

from prometheus_client import delete_from_gateway, push_to_gateway
from prometheus_client.exposition import basic_auth_handler

from mfu_meter.export.collector import MeterCollector
from mfu_meter.snapshot import Details

_JOB = "mfu_meter"
_TIMEOUT_SECONDS = 2  # under the 3 s for which a closing meter waits for its last push


class Push:
    """Each call pushes once. Only its worker's thread calls it."""

    def __init__(self, url: str, collector: MeterCollector) -> None:
        parts = urlsplit(url)
        # Credentials leave the URL here, so that no error can quote them.
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self.url = bare._replace(path=bare.path.rstrip("/").removesuffix("/metrics")).geturl()
        username = None if parts.username is None else unquote(parts.username)  # None sends no credentials
        self._handler = partial(basic_auth_handler, username=username, password=unquote(parts.password or ""))
        self._collector = collector
        self._group: dict[str, str] | None = None

    def __call__(self) -> None:
        scrape = self._collector.scrape()
        group = _grouping_key(scrape.details)
        earlier, self._group = self._group, group
        push_to_gateway(self.url, _JOB, scrape, group, _TIMEOUT_SECONDS, self._handler)
        if earlier is not None and earlier != group:  # a resume has restored the run's name
            delete_from_gateway(self.url, _JOB, earlier, _TIMEOUT_SECONDS, self._handler)


def _grouping_key(details: Details) -> dict[str, str]:
    # The name always goes in the gateway's base64 form, which needs no padding. Left to itself,
    # prometheus-client 0.21 sends a space as `+`, which the gateway keeps, and `..` as a step up the path.
    run = base64.urlsafe_b64encode(details.run.encode()).decode().rstrip("=")
    return {"run@base64": run, "rank": str(details.rank)}
