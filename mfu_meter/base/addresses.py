"""Names a meter's address, and lets `mfu-meter top` find the meters on its host without trying any port."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

RANKS_PATH = "/ranks.json"
# A name in Linux's abstract namespace is no file, and goes with its process however that ends.
_PREFIX, _SOCKETS = "mfu_meter:", Path("/proc/net/unix")
_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_address(host: str, port: int) -> str:
    """For a client that may be on another machine."""
    return address_of(socket.gethostname() if host in _ANY else host, port)


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def announce(host: str, port: int) -> socket.socket | None:
    """The address is listed for as long as the socket is open. It takes no connections."""
    marker = None
    with suppress(OSError, AttributeError):  # as on another system than Linux
        marker = socket.socket(socket.AF_UNIX)
        marker.bind(f"\0{_PREFIX}{_ANY.get(host, host)}:{port}")
    return marker


def announced() -> list[str]:
    """Raises `OSError` on another system than Linux."""
    names = (line.partition(f" @{_PREFIX}")[2] for line in _SOCKETS.read_text(errors="replace").splitlines())
    found = []
    for host, _, port in sorted(name.rpartition(":") for name in names if name):
        # Any user can list any name, so only an address that this host has is taken.
        with (
            suppress(OSError, ValueError),
            socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as own,
        ):
            own.bind((str(ip_address(host)), 0))
            found.append(address_of(host, int(port)))
    return found
