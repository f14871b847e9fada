"""Measures the round trip to another agent, and how fast it can send to us.

The server answers one byte: go ahead, or busy. It then echoes a few bytes, and sends zeros until
the client hangs up. An agent is in one probe at a time, since two would halve each other.
"""

import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_GO, _BUSY, _PINGS = b"G", b"B", 4
# The first moments show a shaper's burst and TCP's slow start, not the link.
_WARM_SECONDS, _TIMED_SECONDS = 0.03, 0.07
_SERVE_SECONDS = 2.0
_CHUNK = 1 << 18


class BusyError(Exception):
    """One end is in another probe, or its link is in use."""


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    round_trip_seconds: float


class Server(socketserver.TCPServer):
    allow_reuse_address = True

    def __init__(
        self,
        address: tuple[str, int],
        turn: threading.Lock,
        admits: Callable[[str], bool],
        in_use: Callable[[], bool],
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._turn, self._admits, self._in_use = turn, admits, in_use
        super().__init__(address, socketserver.BaseRequestHandler)

    def verify_request(self, request: object, client_address: tuple[str, int] | str) -> bool:
        return self._admits(client_address[0])

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(_SERVE_SECONDS)
        with suppress(OSError):  # hanging up is how a client ends the probe
            if self._in_use() or not self._turn.acquire(blocking=False):
                request.sendall(_BUSY)
                return
            try:
                _serve(request)
            finally:
                self._turn.release()


def measure(address: str, port: int, turn: threading.Lock) -> Link:
    if not turn.acquire(blocking=False):
        raise BusyError
    try:
        with socket.create_connection((address, port), timeout=_SERVE_SECONDS) as peer:
            # Close with a reset, so that what is still queued is dropped and not sent.
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if peer.recv(1) != _GO:  # a peer that does not know us yet just hangs up
                raise BusyError
            round_trip = min(_ping(peer) for _ in range(_PINGS))
            peer.sendall(_GO)
            _receive(peer, max(_WARM_SECONDS, min(0.5, 10 * round_trip)))
            return Link(_receive(peer, _TIMED_SECONDS), round_trip)
    finally:
        turn.release()


def _serve(client: socket.socket) -> None:
    client.sendall(_GO)
    for _ in range(_PINGS):
        client.sendall(client.recv(1))
    if client.recv(1) == _GO:
        zeros, end = bytes(_CHUNK), time.monotonic() + _SERVE_SECONDS
        while time.monotonic() < end:
            client.sendall(zeros)


def _ping(peer: socket.socket) -> float:
    began = time.perf_counter()
    peer.sendall(b".")
    peer.recv(1)
    return time.perf_counter() - began


def _receive(peer: socket.socket, seconds: float) -> float:
    """Bytes a second. MSG_TRUNC has the kernel drop the data, which spares a slow processor."""
    buffer, total = bytearray(4 * _CHUNK), 0
    began = now = time.perf_counter()
    while now < began + seconds:
        if not (count := peer.recv_into(buffer, 0, socket.MSG_TRUNC)):
            raise ConnectionError("the peer hung up in mid-probe")
        total, now = total + count, time.perf_counter()
    return total / (now - began)
