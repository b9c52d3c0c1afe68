"""Pushes to a Pushgateway, grouped by run and rank."""

import base64
import socket
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from prometheus_client import delete_from_gateway, push_to_gateway
from prometheus_client.parser import text_fd_to_metric_families

from mfu_meter.base.problems import Problems
from mfu_meter.export.collector import MeterCollector
from mfu_meter.export.stale import STALE_SECONDS, Period

_JOB = "mfu_meter"
_TIMEOUT_SECONDS = 2  # under the 3 s for which a closing meter waits for its last push
_SHORTEST_PERIOD_SECONDS = 5
# A large job's ranks push less often, so that the gateway gets under this many pushes a second from them all.
_MOST_PUSHES_PER_SECOND = 100
_LONGEST_PERIOD_SECONDS = 60  # from 5,500 ranks on, fresh figures come before that limit
_MOST_RANKS = 128  # beyond this a gateway's check soon takes a whole core: see benchmarks/gateway.py


def period_seconds(world_size: int) -> float:
    return min(_SHORTEST_PERIOD_SECONDS + world_size / _MOST_PUSHES_PER_SECOND, _LONGEST_PERIOD_SECONDS)


class Push:
    """Each call pushes once. Only its worker's thread calls it, and another worker's calls `sweep`."""

    def __init__(self, url: str, collector: MeterCollector, problems: Problems | None = None) -> None:
        parts = urlsplit(url)
        # Credentials leave the URL here, so that no error can quote them.
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self.url = bare._replace(path=bare.path.rstrip("/").removesuffix("/metrics")).geturl()
        self._headers: dict[str, str] = {}
        if parts.username is not None:
            credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        # A proxy cannot reach this machine's own addresses, and would only be handed the password.
        self._proxies = {} if _is_this_machine(bare.hostname or "") else urllib.request.getproxies()
        self._gateway_checks = True  # until it answers a push with 202, as it does with its check off
        self._collector = collector
        self._problems = problems or Problems()
        # Each run and rank that may be on the gateway. A push that timed out may still have arrived.
        self._groups: dict[tuple[str, int], None] = {}
        self._sweeps, self._has_pushed = Period(), False
        self.is_withdrawn = False  # so a call deletes them all

    @property
    def route(self) -> str:
        """The gateway, and the proxy that the environment puts before it."""
        gateway = urlsplit(self.url)
        proxy = self._proxies.get(gateway.scheme)
        if not proxy or urllib.request.proxy_bypass(gateway.netloc):
            return self.url
        shown = proxy.rpartition("@")[2].rpartition("://")[2]  # without its credentials
        return (
            f"{self.url} through the proxy {shown.rstrip('/')}, which {gateway.scheme}_proxy names and "
            f"no_proxy={gateway.hostname} would avoid"
        )

    def __call__(self) -> None:
        if self.is_withdrawn:
            self._delete_groups(but=None)
            return
        scrape = self._collector.scrape()
        group = scrape.details.run, scrape.details.rank
        self._groups[group] = None
        try:
            push_to_gateway(self.url, _JOB, scrape, _grouping_key(*group), _TIMEOUT_SECONDS, self._handler)
            self._has_pushed = True
        finally:
            if self._gateway_checks and scrape.details.rank == 0 and scrape.details.world_size > _MOST_RANKS:
                self._warn_of_size(scrape.details.world_size)
            self._delete_groups(but=group)  # a resume may have restored the run's name

    def sweep(self) -> None:
        """Delete the meters' groups that have long been still. A gateway that only takes pushes keeps them."""
        if not self._has_pushed or self._collector.details().closed or not self._sweeps.is_due():
            return
        with suppress(OSError, HTTPException, ValueError):
            with self._open(f"{self.url}/metrics", "GET") as response:
                lines = [line.decode() for line in response if line.startswith(b"push_time_seconds{")]
            pushes = [each for family in text_fd_to_metric_families(iter(lines)) for each in family.samples]  # type: ignore[arg-type]
            now = max((each.value for each in pushes), default=0)  # by the gateway's clock
            for _, labels, at, *_ in pushes:
                is_ours = labels.get("job") == _JOB and labels.get("run") and labels.get("rank")
                if is_ours and now - at > STALE_SECONDS:
                    key = _grouping_key(labels["run"], int(labels["rank"]))
                    delete_from_gateway(self.url, _JOB, key, _TIMEOUT_SECONDS, self._handler)

    def _delete_groups(self, *, but: tuple[str, int] | None) -> None:
        """A group is forgotten only once its deletion has gone through."""
        for group in [each for each in self._groups if each != but]:
            delete_from_gateway(self.url, _JOB, _grouping_key(*group), _TIMEOUT_SECONDS, self._handler)
            del self._groups[group]

    def _handler(
        self, url: str, method: str, timeout: float, headers: Sequence[tuple[str, str]], data: bytes
    ) -> Callable[[], None]:
        """In place of prometheus-client's, which does not tell the response's status."""

        def send() -> None:
            with self._open(url, method, headers, data) as response:
                if method == "PUT":
                    self._gateway_checks = response.status != HTTPStatus.ACCEPTED

        return send

    def _open(
        self, url: str, method: str, headers: Sequence[tuple[str, str]] = (), data: bytes | None = None
    ) -> HTTPResponse:
        request = urllib.request.Request(url, data, {**dict(headers), **self._headers}, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler(self._proxies))
        return opener.open(request, timeout=_TIMEOUT_SECONDS)  # type: ignore[no-any-return]

    def _warn_of_size(self, ranks: int) -> None:
        self._problems.warn(
            f"{ranks:,} ranks push to {self.url}. A Pushgateway rechecks all that it holds on each push, which "
            "takes a whole core at 130 to 250 ranks. Start it with --push.disable-consistency-check, or let "
            "Prometheus scrape the ranks instead."
        )


def _is_this_machine(host: str) -> bool:
    """By its spelling alone, since looking a name up can block."""
    host = host.removesuffix(".")
    try:
        address = ip_address(host if ":" in host else socket.inet_aton(host))  # which also reads 127.1
    except (OSError, ValueError):
        return host.rpartition(".")[2] == "localhost" or host == socket.gethostname().lower()
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _grouping_key(run: str, rank: int) -> dict[str, str]:
    # The name always goes in the gateway's base64 form, which needs no padding. Left to itself,
    # prometheus-client 0.21 sends a space as `+`, which the gateway keeps, and `..` as a step up the path.
    return {"run@base64": base64.urlsafe_b64encode(run.encode()).decode().rstrip("="), "rank": str(rank)}
