"""Serves /metrics from one daemon thread, however many clients come."""

import io
import math
import os
import selectors
import socket
import socketserver
import threading
import time
from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import MetricsHandler

from mfu_meter.base.problems import Problems, log
from mfu_meter.export import connections
from mfu_meter.export.connections import Connections, Response, sockets_lock

_LONGEST_LINGER_SECONDS = 20  # enough for the usual scrape interval of 15 s
# Closing a meter blocks only for a scrape that is due this soon. For a later one, the process's exit waits.
_LONGEST_WAIT_SECONDS = 1
_GRACE_SECONDS = 1  # how late a scrape may come, or the server's thread may be in stopping
_LONGEST_POLL_SECONDS = 3600  # stands for "no deadline", as the selector refuses an infinite timeout
_PAUSE_SECONDS = 0.25  # between tries to accept, while the process has no descriptor to spare
# Not epoll, which takes a descriptor and shares its state with forked children. Windows has only select.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_running: set["Server"] = set()


class _Handler(MetricsHandler):
    """Answers a request that has arrived in full. It works on bytes, so no client can make it wait."""

    def __init__(self, registry: CollectorRegistry, request: bytes) -> None:
        self.registry = registry
        self.is_prometheus = False
        self.rfile = io.BytesIO(request)
        self.wfile = self.response = io.BytesIO()
        self.handle_one_request()

    def do_GET(self) -> None:
        super().do_GET()
        self.is_prometheus = "X-Prometheus-Scrape-Timeout-Seconds" in self.headers


class _Listener(socketserver.TCPServer):
    """Only binds and listens. It is not an HTTPServer, which asks DNS for its own name and can hang there."""

    allow_reuse_address = os.name == "posix"  # on Windows this would let two meters share a port
    request_queue_size = 128

    def __init__(self, family: socket.AddressFamily, address: str, port: int) -> None:
        self.address_family = family
        super().__init__((address, port), socketserver.BaseRequestHandler)
        self.socket.setblocking(False)


def _listen_on_first_free(family: socket.AddressFamily, address: str, port: int, spares: int) -> _Listener:
    for each in range(port, port + spares):
        with suppress(OSError):
            return _Listener(family, address, each)
    return _Listener(family, address, port + spares)


class Server:
    """Its own thread does all the serving. Any thread may call `linger` and `close`, in any order."""

    def __init__(
        self, registry: CollectorRegistry, host: str, port: int, problems: Problems, spare_ports: int = 0
    ) -> None:
        self._registry = registry
        self._scrapes: tuple[float, ...] = ()  # the times of Prometheus's last two scrapes
        self._closed_at = self._deadline = math.inf
        self._is_stopping = False
        self._selector: selectors.BaseSelector = _Selector()
        self._connections = Connections(self._selector, self._respond)
        self._thread = threading.Thread(target=self._serve, name="mfu_meter", daemon=True)
        for lingering in [server for server in tuple(_running) if server.is_lingering]:
            lingering.close()  # its port may be the one that is wanted
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        port_error = None
        with sockets_lock:
            try:
                self._listener = _listen_on_first_free(family, str(address[0]), port, spare_ports)
            except (OSError, OverflowError) as error:
                self._listener, port_error = _Listener(family, str(address[0]), 0), error
            self._wake, self._waker = socket.socketpair()
            self._waker.setblocking(False)
            _running.add(self)
        self.port = int(self._listener.server_address[1])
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

    @property
    def is_lingering(self) -> bool:
        return self._closed_at < math.inf

    def linger(self) -> bool:
        """Give Prometheus time to see that the run has finished. True if the server goes on by itself."""
        if len(scrapes := self._scrapes) < 2:
            return False
        before, last = scrapes
        due_in_seconds = last + (last - before) - time.monotonic()
        if not -_GRACE_SECONDS < due_in_seconds < _LONGEST_LINGER_SECONDS:
            return False
        self._closed_at = time.monotonic()
        self._deadline = self._closed_at + due_in_seconds + _GRACE_SECONDS
        self._wake_up()
        if due_in_seconds < _LONGEST_WAIT_SECONDS:
            self.join(due_in_seconds + 2 * _GRACE_SECONDS)
        return self._thread.is_alive() and not self._is_stopping

    def close(self) -> None:
        self._is_stopping = True
        self._wake_up()
        self.join(_GRACE_SECONDS)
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
            for each in (self._listener.socket, self._wake, self._waker):
                each.close()

    def _serve(self) -> None:
        try:
            while not self._is_stopping and (left := self._deadline - time.monotonic()) > 0:
                timeout_seconds = self._connections.seconds_to_next_timeout()
                self._serve_ready(min(left, timeout_seconds, _LONGEST_POLL_SECONDS))
                self._connections.close_older_than(connections.LONGEST_SECONDS)
        except (OSError, ValueError):
            if not self._is_stopping:  # or else `close` has taken the sockets away
                raise
        finally:
            self.close_sockets()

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

    def _respond(self, request: bytes) -> Response:
        began = time.monotonic()
        try:
            handler = _Handler(self._registry, request)
        except Exception:
            log.debug("mfu_meter: a scrape failed", exc_info=True)
            return Response(b"HTTP/1.0 500 Internal Server Error\r\n\r\n")
        when_sent = partial(self._note_scrape, began) if handler.is_prometheus else None
        return Response(handler.response.getvalue(), when_sent)

    def _note_scrape(self, began: float) -> None:
        self._scrapes = (*self._scrapes[-1:], began)
        if began > self._closed_at:
            self._is_stopping = True


def wait_for_last_scrapes() -> None:
    """At exit, wait for the servers that linger, since their daemon threads would die with the process."""
    with suppress(KeyboardInterrupt):
        for server in tuple(_running):
            server.join(_LONGEST_LINGER_SECONDS + _GRACE_SECONDS if server.is_lingering else 0)


def disown_all() -> None:
    """Close a forked child's copies of the sockets, or it would hold the port after its parent had gone."""
    for server in tuple(_running):
        server.close_sockets()


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
