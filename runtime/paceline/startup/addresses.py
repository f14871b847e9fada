"""Which address and interface a process should use to meet its peers."""

import contextlib
import fcntl
import ipaddress
import logging
import os
import socket
import struct
import sys
import time
from datetime import timedelta
from pathlib import Path

log = logging.getLogger(__name__)

_SIOCGIFADDR = 0x8915


def host_id() -> str:
    """Equal for processes that share a loopback. Pods share a kernel, and some a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/net").readlink()))
    return " ".join(parts)


def resolve(name: str, timeout: timedelta) -> str:
    """Wait for `name` to resolve: a pod's DNS record appears some seconds after the pod."""
    started = time.monotonic()
    warned = False
    while True:
        try:
            return str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
        except socket.gaierror as error:
            waited = time.monotonic() - started
            if waited >= timeout.total_seconds():
                raise TimeoutError(
                    f"MASTER_ADDR {name!r} did not resolve in {waited:.0f} s: {error}"
                ) from error
            if waited > 30 and not warned:
                log.warning("still waiting for MASTER_ADDR %r to resolve", name)
                warned = True
            time.sleep(0.25)


def own() -> str | None:
    """An address of this host that is not loopback, preferring the one that its name has."""
    return _of_hostname() or next((a for a in _interfaces() if not _is_loopback(a)), None)


def for_peers() -> str:
    """The address at which Gloo listens."""
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    of_interface = next((a for a, name in _interfaces().items() if name == named), None)
    return of_interface or _of_hostname() or "127.0.0.1"


def towards(peer: str) -> str | None:
    """This host's IPv4 address on the way to `peer`, unless that is loopback."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # only consults the routing table; nothing is sent
        address: str = probe.getsockname()[0]
        return None if _is_loopback(address) else address
    return None


def steer_gloo(peer: str) -> None:
    """Name the interface that leads to `peer`, where Gloo would otherwise offer loopback.

    Gloo listens on the address of the host's name, which many distributions map to 127.0.1.1.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or _of_hostname():
        return
    if interface := _interfaces().get(towards(peer) or ""):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _of_hostname() -> str | None:
    """The address of this host's name, if peers could use it."""
    try:
        family, _, _, _, found = socket.getaddrinfo(socket.gethostname(), None)[0]
        address = str(found[0])
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError:
        return None
    return None if _is_loopback(address) else address


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> dict[str, str]:
    """Interface names by IPv4 address."""
    found: dict[str, str] = {}
    if sys.platform == "linux":
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):
                    reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                    found[socket.inet_ntoa(reply[20:24])] = name
    return found
