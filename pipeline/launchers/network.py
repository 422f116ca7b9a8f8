"""Discovering a node's address, a free port, and whether another node is reachable. Only IPv4 is supported."""

import fcntl
import socket
import struct
from contextlib import suppress

SIOCGIFADDR = 0x8915  # The ioctl that returns an interface's address in a `struct ifreq`.
IFREQ_ADDRESS_BYTES = slice(20, 24)  # After the interface name (16 bytes), the address family (2) and the port (2).


def _list_interface_addresses() -> dict[str, str]:
    """Map the name of each interface that has an IPv4 address to that address."""
    addresses = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = struct.pack("256s", name.encode())
                ifreq = fcntl.ioctl(probe, SIOCGIFADDR, request)
                addresses[name] = socket.inet_ntoa(ifreq[IFREQ_ADDRESS_BYTES])
    return addresses


def find_local_address(interface: str | None, peers: list[str]) -> tuple[str, str] | None:
    """Find the address at which other nodes can reach this one.

    The host name is not used, since it often resolves to a loopback address.

    Args:
        interface: The interface to use, or None for the one that has a route to a peer.
        peers: The other hosts, each as `host` or `user@host`.

    Returns:
        The interface's name and address, or None if there is no such interface.
    """
    addresses = _list_interface_addresses()
    if interface:
        if interface not in addresses:
            return None
        return interface, addresses[interface]
    for peer in peers:
        host = peer.rpartition("@")[2]
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # For UDP, this selects a route and sends nothing.
            source_address = probe.getsockname()[0]
            for name, address in addresses.items():
                if address == source_address:
                    return name, address
    return None


def find_free_port() -> int:
    """Return a TCP port that is currently unused. It is not reserved."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def is_host_reachable(address: str, port: int, timeout_seconds: float) -> bool:
    """Return True if the host accepts or rejects a connection. It rejects one until torchrun is listening."""
    try:
        socket.create_connection((address, port), timeout_seconds).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
