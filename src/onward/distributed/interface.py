"""Tells Gloo which network interface reaches the other hosts.

Left alone, it offers them the address of this host's name, which is often a loopback address.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface(store: Any, rank: int, size: int) -> None:
    """The one by which this process reaches the store. All processes must call this."""
    server = store
    while hasattr(server, "underlying_store"):
        server = server.underlying_store
    if not hasattr(server, "host"):
        return
    own = _address_towards(server.host)
    store.set(f"onward/address/{rank}", own)
    if os.environ.get(_VARIABLE):
        return
    if not own:  # the store is on this host, so only the others know the way
        others = store.multi_get([f"onward/address/{other}" for other in range(size)])
        own = _address_towards(other.decode()) if (other := next(filter(None, others), None)) else ""
    if own and (name := _interface_with(own)):
        os.environ[_VARIABLE] = name


def _address_towards(host: str) -> str:
    """This host's, or nothing if that is loopback. To connect a UDP socket sends no packet."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own: str = probe.getsockname()[0]
                return "" if ip_address(own).is_loopback else own
    return ""


def _interface_with(address: str) -> str | None:
    import psutil

    owners = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    return owners.get(address)
