"""Serves its port from one daemon thread, however many clients come, and until scrapers have seen the end."""

import math
import os
import selectors
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from prometheus_client.registry import Collector

from mfu_meter.base.addresses import address_of, announce, is_loopback
from mfu_meter.base.problems import Problems, log
from mfu_meter.export import connections
from mfu_meter.export.connections import Connections, Response, sockets_lock
from mfu_meter.export.handler import Handler, Pages, Site
from mfu_meter.export.merging import Merged
from mfu_meter.export.scrapers import GRACE_SECONDS, Scrapers

# Closing a meter blocks only for scrapes that are due this soon. For later ones, the process's exit waits.
_LONGEST_WAIT_SECONDS = 1
_STOPPING_SECONDS = 1  # how long the server's thread gets to stop
_LONGEST_POLL_SECONDS = 3600  # stands for "no deadline", as the selector refuses an infinite timeout
_PAUSE_SECONDS = 0.25  # between tries to accept, while the process has no descriptor to spare
# Not epoll, which takes a descriptor and shares its state with forked children. Windows has only select.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_running: set["Server"] = set()


class _Finish(NamedTuple):
    """A run that has finished, and whose last figures some scraper has yet to see."""

    collector: Collector
    at: float
    limit: float  # when it is given up
    when_over: Callable[[], None]


class _Listener(socketserver.TCPServer):
    """Only binds and listens. It is not an HTTPServer, which asks DNS for its own name and can hang there."""

    allow_reuse_address = os.name == "posix"  # on Windows this would let two meters share a port
    request_queue_size = 128

    def __init__(self, family: socket.AddressFamily, address: str, port: int) -> None:
        self.address_family = family
        super().__init__((address, port), socketserver.BaseRequestHandler)
        self.socket.setblocking(False)


def _listen_on_first_free(family: socket.AddressFamily, address: str, ports: Sequence[int]) -> _Listener:
    for each in ports[:-1]:
        with suppress(OSError):
            return _Listener(family, address, each)
    return _Listener(family, address, ports[-1])


class Server:
    """Its own thread does all the serving. Any thread may call `linger` and `close`, in any order.

    It serves its own meter, and the finished runs in `_finishes`. It stops once it has neither.
    """

    def __init__(
        self,
        collector: Collector,
        host: str,
        port: int,
        problems: Problems,
        spare_ports: int = 0,
        other_ports: range = range(0),
        pages: Pages | None = None,
    ) -> None:
        """If its ports are taken, it tries `other_ports` from the last, which other ranks are least likely to need."""
        self.scrapers = Scrapers()
        self._own: Collector | None = collector
        self._finishes: tuple[_Finish, ...] = ()  # it and `_own` change only under `sockets_lock`
        self._problems = problems
        self._is_stopping = False
        self._selector: selectors.BaseSelector = _Selector()
        self._connections = Connections(self._selector, self._respond)
        self._thread = threading.Thread(target=self._serve, name="mfu_meter", daemon=True)
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self._site = Site(pages, host, is_loopback(str(address[0]))) if pages else None
        for earlier in tuple(_running):
            if earlier.is_lingering and port <= earlier.port <= port + spare_ports:
                self.scrapers, self._finishes = earlier.hand_over()
                port, spare_ports = earlier.port, port + spare_ports - earlier.port
                break
        listen, port_error = partial(_listen_on_first_free, family, str(address[0])), None
        with sockets_lock:
            try:
                self._listener = listen(range(port, port + spare_ports + 1))
            except (OSError, OverflowError) as error:
                self._listener, port_error = listen([*reversed(other_ports), 0]), error
            self._wake, self._waker = socket.socketpair()
            self._waker.setblocking(False)
            self._marker = announce(str(address[0]), self._listener.server_address[1]) if pages else None
            _running.add(self)
        self.port: int = int(self._listener.server_address[1])
        self._selector.register(self._listener.socket, selectors.EVENT_READ)
        self._selector.register(self._wake, selectors.EVENT_READ)
        try:
            self._thread.start()
        except RuntimeError:  # the process may have no more threads
            self.close_sockets()
            raise
        if port_error:
            reason = getattr(port_error, "strerror", port_error)
            problems.warn(
                f"port {port} cannot be used ({reason}), so the metrics are at "
                f"http://{address_of(host, self.port)}/metrics instead. Choose another with port=."
            )

    def hand_over(self) -> tuple[Scrapers, tuple[_Finish, ...]]:
        """The next trial of a sweep gets the port at once, and serves the last trial's end beside its own."""
        with sockets_lock:
            finishes, self._finishes = self._finishes, ()
        self.close()
        return self.scrapers, finishes

    @property
    def is_lingering(self) -> bool:
        return self._own is None

    def linger(self, seconds: float = 0, when_over: Callable[[], None] = lambda: None) -> bool:
        """Its meter has closed. Serve its last figures to the scrapers that are due within `seconds`.

        True if there are any, and the server's thread then calls `when_over`. The server stops by itself.
        """
        now = time.monotonic()
        with sockets_lock:
            own, self._own = self._own, None
            is_awaited = not self._is_stopping and self.scrapers.awaited_until(now, now + seconds) > now
            if own is not None and is_awaited:
                self._finishes += (_Finish(own, now, now + seconds, when_over),)
        self._wake_up()
        if not self._finishes:
            self.close()
        elif (left := self._awaited_until() - now) < _LONGEST_WAIT_SECONDS + GRACE_SECONDS:
            self.wait_for_scrapers(left)
        return own is not None and is_awaited

    def wait_for_scrapers(self, longest_seconds: float = math.inf) -> None:
        now = time.monotonic()
        seconds = min(max((each.limit for each in self._finishes), default=now) - now, longest_seconds)
        if self._awaited_until() > now:
            self._problems.warn(
                f"waiting up to {math.ceil(seconds)} s for Prometheus to scrape the end of the run. To exit at "
                "once, set exit_wait_seconds=0 or MFU_METER_EXIT_WAIT_SECONDS=0."
            )
        self.join(max(seconds, 0) + _STOPPING_SECONDS)

    def _awaited_until(self) -> float:
        times = (self.scrapers.awaited_until(each.at, each.limit) for each in self._finishes)
        return max(times, default=-math.inf)

    def close(self) -> None:
        self._is_stopping = True
        self._wake_up()
        self.join(_STOPPING_SECONDS)
        self.close_sockets()  # the thread has done so, unless it is held up in making a response

    def join(self, seconds: float) -> None:
        if threading.current_thread() is not self._thread:  # a finalizer can run on any thread
            self._thread.join(seconds)

    def _wake_up(self) -> None:
        with sockets_lock, suppress(OSError):  # it has stopped already
            self._waker.send(b"\0")

    def close_sockets(self) -> None:
        with sockets_lock:
            self._is_stopping = True
            _running.discard(self)
            self._connections.close_all()
            for each in filter(None, (self._listener.socket, self._wake, self._waker, self._marker)):
                each.close()

    def _serve(self) -> None:
        try:
            while not self._is_stopping:
                left = self._drop_finishes_until(time.monotonic()) - time.monotonic()
                with sockets_lock:
                    if self.is_lingering and not self._finishes:
                        break
                timeout_seconds = self._connections.seconds_to_next_timeout()
                self._serve_ready(min(left, timeout_seconds, _LONGEST_POLL_SECONDS))
                self._connections.close_older_than(connections.LONGEST_SECONDS)
        except (OSError, ValueError):
            if not self._is_stopping:  # or else `close` has taken the sockets away
                raise
        finally:
            self._is_stopping = True
            self._drop_finishes_until(math.inf)
            self.close_sockets()

    def _drop_finishes_until(self, now: float) -> float:
        """Drop those that no scraper is awaited for after `now`. Returns when the next one's time is up."""
        with sockets_lock:
            until = {each: self.scrapers.awaited_until(each.at, each.limit) for each in self._finishes}
            self._finishes = tuple(each for each, at in until.items() if at > now)
        for each, at in until.items():
            if at <= now:
                each.when_over()
        return min((at for at in until.values() if at > now), default=math.inf)

    def _serve_ready(self, timeout_seconds: float) -> None:
        ready = [key.fileobj for key, _ in self._selector.select(timeout_seconds)]
        for each in ready:
            if isinstance(each, socket.socket) and not self._is_stopping:
                self._connections.advance(each)
        if self._wake in ready:
            self._wake.recv(64)
        # Accept last, and only one, so that a waiting request is answered before a new client can displace it.
        if self._listener.socket in ready:
            self._accept()

    def _accept(self) -> None:
        try:
            self._connections.accept(self._listener.socket)
        except (BlockingIOError, ConnectionError):  # the client has given up
            pass
        except OSError:
            # Out of descriptors or memory. The listener stays readable, so trying again at once would spin.
            self._connections.close_older_than(_PAUSE_SECONDS * 2)
            if not self._is_stopping:
                time.sleep(_PAUSE_SECONDS)

    def _respond(self, request: bytes, client_address: str) -> Response:
        with sockets_lock:
            began = time.monotonic()
            served = [*(each.collector for each in self._finishes), self._own]
        try:
            handler = Handler(
                Merged(each for each in served if each is not None), self._site, request, client_address
            )
        except Exception:
            log.debug("mfu_meter: a scrape failed", exc_info=True)
            return Response(b"HTTP/1.0 500 Internal Server Error\r\n\r\n")
        when_sent = partial(self.scrapers.note, handler.scraper, began) if handler.scraper else None
        return Response(handler.response.getvalue(), when_sent)


def wait_for_last_scrapes() -> None:
    lingering = [server for server in tuple(_running) if server.is_lingering]
    try:
        for server in lingering:
            server.wait_for_scrapers()
    except KeyboardInterrupt:
        for server in lingering:
            server.close()


def disown_all() -> None:
    """Close a forked child's copies of the sockets, or it would hold the port after its parent had gone."""
    for server in tuple(_running):
        server.close_sockets()
