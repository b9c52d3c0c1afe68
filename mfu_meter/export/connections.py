"""A server's open connections: few, short-lived, and never waited for."""

import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

MOST_CONNECTIONS = 32  # a small share of the usual limits of 256 and 1,024 descriptors
LONGEST_SECONDS = 10.0  # for the request and the response together; Prometheus's default timeout
_LONGEST_REQUEST_BYTES = 2**16  # http.server's limit for one line; a scrape's request is under 1 kB

# Held while a socket is opened or closed, so that a forked child knows of every socket that it has inherited.
sockets_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=sockets_lock.acquire, after_in_parent=sockets_lock.release, after_in_child=sockets_lock.release
    )


class Response(NamedTuple):
    data: bytes
    when_sent: Callable[[], None] | None = None


@dataclass
class _Exchange:
    opened_at: float
    client_address: str
    request: bytes = b""
    response: Response | None = None
    sent_bytes: int = 0


class Connections:
    """One request and one response on each. The server's thread drives it, and any thread may `close_all`."""

    def __init__(self, selector: selectors.BaseSelector, respond: Callable[[bytes, str], Response]) -> None:
        self._selector = selector
        self._respond = respond
        self._open: dict[socket.socket, _Exchange] = {}  # oldest first

    def accept(self, listener: socket.socket) -> None:
        """At the limit the oldest connection is closed. A real scrape is answered long before it is the oldest."""
        with sockets_lock:
            if len(self._open) >= MOST_CONNECTIONS:
                self._close(next(iter(self._open)))
            connection, client = listener.accept()
            self._open[connection] = _Exchange(time.monotonic(), client[0])
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)

    def advance(self, connection: socket.socket) -> None:
        """Read or write as much as the socket takes without waiting."""
        if (exchange := self._open.get(connection)) is None:
            return
        try:
            if exchange.response is None:
                self._receive(connection, exchange)
            if exchange.response is not None:
                self._send(connection, exchange, exchange.response)
        except BlockingIOError:
            pass
        except OSError:  # the client has gone
            self._close(connection)

    def close_older_than(self, seconds: float) -> None:
        for connection, exchange in list(self._open.items()):
            if time.monotonic() - exchange.opened_at >= seconds:
                self._close(connection)

    def seconds_to_next_timeout(self) -> float:
        opened_at = min((exchange.opened_at for exchange in list(self._open.values())), default=float("inf"))
        return opened_at + LONGEST_SECONDS - time.monotonic()

    def close_all(self) -> None:
        for connection in list(self._open):
            self._close(connection)

    def _receive(self, connection: socket.socket, exchange: _Exchange) -> None:
        received = connection.recv(_LONGEST_REQUEST_BYTES)
        request = exchange.request = exchange.request + received
        if not request or len(request) > _LONGEST_REQUEST_BYTES:
            self._close(connection)
        elif not received or b"\n\r\n" in request or b"\n\n" in request:  # a blank line ends the headers
            exchange.response = self._respond(request, exchange.client_address)
            with sockets_lock:
                if connection in self._open:
                    self._selector.modify(connection, selectors.EVENT_WRITE)

    def _send(self, connection: socket.socket, exchange: _Exchange, response: Response) -> None:
        exchange.sent_bytes += connection.send(memoryview(response.data)[exchange.sent_bytes :])
        if exchange.sent_bytes == len(response.data):
            if response.when_sent:
                response.when_sent()
            self._close(connection)

    def _close(self, connection: socket.socket) -> None:
        with sockets_lock:
            if self._open.pop(connection, None):
                with suppress(KeyError):  # it failed before it was registered
                    self._selector.unregister(connection)
                with suppress(OSError):
                    connection.close()
