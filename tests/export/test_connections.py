"""Clients on loopback that stay idle, trickle their request or never read the response."""

import os
import select
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from prometheus_client import CollectorRegistry, Gauge

from mfu_meter.base.problems import Problems
from mfu_meter.export import connections
from mfu_meter.export.connections import MOST_CONNECTIONS
from mfu_meter.export.scrapers import Sender
from mfu_meter.export.server import Server
from tests.support.programs import listens, run_python, scrape, value
from tests.support.time import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts sockets in /dev/fd")

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n"
LARGE_BYTES = 2**24  # more than a connection's buffers hold


class Served:
    def __init__(self, cleanup):
        self.cleanup, self.registry = cleanup, CollectorRegistry()
        self.gauge = Gauge("mfu_meter_up", "", registry=self.registry)
        self.descriptors, self.threads = descriptors(), set(threading.enumerate())
        self.server = Server(self.registry, "127.0.0.1", 0, Problems())
        cleanup.callback(self.server.close)

    def connect(self, sent=b""):
        client = self.cleanup.enter_context(socket.create_connection(("127.0.0.1", self.server.port), 30))
        client.sendall(sent)
        return client

    def enlarge(self):
        Gauge("large", "x" * LARGE_BYTES, registry=self.registry)

    def new_threads(self):
        return set(threading.enumerate()) - self.threads

    def new_descriptors(self):
        return len(descriptors() - self.descriptors)


@pytest.fixture
def served():
    with ExitStack() as cleanup:
        yield Served(cleanup)


def descriptors():
    """The sockets that this process has open."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            found.add(os.readlink(f"/dev/fd/{name}"))
    return {target for target in found if target.startswith("socket:")}


def read_to_end(client):
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := client.recv(2**20):
            data += chunk
    return bytes(data)


@pytest.mark.parametrize("sent", [b"", REQUEST[:-2]])
def test_idle_clients_are_capped_and_a_scrape_gets_through(served, monkeypatch, sent):
    monkeypatch.setattr(connections, "LONGEST_SECONDS", 1000)
    clients = [served.connect(sent) for _ in range(100)]
    assert value(scrape(served.server.port), "up") == 0
    assert len(served.new_threads()) == 1
    assert served.new_descriptors() <= 100 + MOST_CONNECTIONS + 3  # the listener, and a pair that wakes it
    assert [read_to_end(client) for client in clients[: 100 - MOST_CONNECTIONS]] == [b""] * 68


def test_idle_trickling_and_unread_connections_are_dropped(served, monkeypatch):
    monkeypatch.setattr(connections, "LONGEST_SECONDS", 0.5)
    served.enlarge()
    idle, trickling, unread = served.connect(), served.connect(b"GET /"), served.connect(REQUEST)

    select.select([unread], [], [], 30)  # by then the server has accepted all three

    def are_dropped():
        with suppress(OSError):
            trickling.send(b"a")
        return served.new_descriptors() == 3 + 3  # the clients' ends, and the server's own

    eventually(are_dropped)
    assert read_to_end(idle) == read_to_end(trickling) == b""
    assert len(read_to_end(unread)) < LARGE_BYTES


def test_a_client_that_does_not_read_holds_up_no_other_and_loses_nothing(served):
    served.enlarge()
    slow = served.connect(REQUEST)
    select.select([slow], [], [], 30)
    for client in (served.connect(REQUEST), slow):
        assert read_to_end(client).endswith(b"large 0.0\n")


def test_a_request_may_come_in_pieces(served):
    client = served.connect()
    for byte in REQUEST:
        client.send(bytes([byte]))
        time.sleep(0.001)
    assert read_to_end(client).endswith(b"mfu_meter_up 0.0\n")


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01\xff\n\n",
        b"POST / HTTP/1.1\r\n\r\n",
        b"\r\n\r\n",
        pytest.param(b"a" * 70_000, id="endless"),
    ],
)
def test_what_is_no_scrape_gets_no_metrics_and_the_server_goes_on(served, sent):
    assert b"mfu_meter_up" not in read_to_end(served.connect(sent))
    assert value(scrape(served.server.port), "up") == 0


def test_a_collector_that_fails_costs_one_scrape(served):
    results = iter([lambda: 1 / 0, lambda: 7])
    served.gauge.set_function(lambda: next(results)())
    assert read_to_end(served.connect(REQUEST)).startswith(b"HTTP/1.0 500")
    assert value(scrape(served.server.port), "up") == 7


@pytest.mark.parametrize("closer", ["other threads", "its own thread"])
def test_close_leaves_no_connection_and_no_thread(served, closer):
    served.enlarge()
    clients = [served.connect(sent) for sent in (b"", b"GET /", REQUEST)]
    select.select(clients[-1:], [], [], 30)
    if closer == "its own thread":
        served.gauge.set_function(lambda: served.server.close() or 0)
        clients.append(served.connect(REQUEST))
        eventually(lambda: not served.new_threads())
    else:
        threads = [threading.Thread(target=served.server.close) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (served.new_threads(), served.new_descriptors()) == (set(), len(clients))
    served.server.scrapers.note(Sender("127.0.0.1", "Prometheus", 10), time.monotonic())
    assert not served.server.linger(20) and not listens(served.server.port)


def test_close_frees_the_sockets_while_a_collector_hangs(served):
    entered, released = threading.Event(), threading.Event()
    served.gauge.set_function(lambda: entered.set() or released.wait(60))
    client = served.connect(REQUEST)
    entered.wait(60)
    served.server.close()
    assert (read_to_end(client), served.new_descriptors()) == (b"", 1)
    released.set()
    eventually(lambda: not served.new_threads())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_no_socket_and_leaves_the_parents_alone(served):
    clients = [served.connect(REQUEST[:-2]) for _ in range(5)]
    eventually(lambda: served.new_descriptors() == 3 + 2 * 5)
    if not (child := os.fork()):
        os._exit(served.new_descriptors())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5  # the clients' ends
    for client in clients:
        client.sendall(REQUEST[-2:])
        assert b"mfu_meter_up" in read_to_end(client)


def test_with_no_descriptor_to_spare_the_server_pauses_and_then_answers():
    script = f"""
import contextlib, os, resource, socket, time
from prometheus_client import CollectorRegistry
from mfu_meter.export.server import Server
from mfu_meter.base.problems import Problems

tries, accept = [], socket.socket.accept
socket.socket.accept = lambda listener: tries.append(time.monotonic()) or accept(listener)
server, client, files = Server(CollectorRegistry(), "127.0.0.1", 0, Problems()), socket.socket(), []
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with contextlib.suppress(OSError):
    while True:
        files.append(os.open(os.devnull, os.O_RDONLY))
client.connect(("127.0.0.1", server.port))
client.sendall({REQUEST})
while len(tries) < 3:
    time.sleep(0.01)
os.close(files.pop())
print(tries[2] - tries[0] >= 0.4, client.recv(12))
for file in files:  # glibc opens a library to end the server's thread
    os.close(file)
"""
    assert run_python("-c", script).stdout == "True b'HTTP/1.0 200'\n"  # two pauses of 0.25 s
