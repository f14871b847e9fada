"""Hearing from each other member over a connection of its own, whatever the main threads do.

Nothing is sent while nothing changes. A process that ends closes its connections, and the kernel's
keepalive finds a machine that has fallen silent, so a busy Python is never taken for a lost one.
"""

import contextlib
import hmac
import json
import os
import socket
import threading
import weakref
from collections.abc import Iterable
from dataclasses import asdict
from enum import StrEnum, auto
from typing import NamedTuple

from paceline.job.roster import Member, Roster

_HELLO_BYTES = 1024

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class State(StrEnum):
    TRAINING = auto()
    READY = auto()
    """It waits for the next roster."""
    GONE = auto()
    """It has left or died, and the others may go on."""
    DONE = auto()
    """It has left the run, so the others cannot go on either."""
    ENDED = auto()
    """Its process has ended since."""
    SILENT = auto()
    """It may be training with others, beyond a broken link."""


class Status(NamedTuple):
    state: State
    roster: Roster | None = None


class Presence:
    """`heard` and `callers` change only under `changed`, which is then notified."""

    def __init__(self, host: str, silence: float) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.port: int = self._server.getsockname()[1]
        self.changed = threading.Condition()
        self.heard: dict[Member, Status] = {}
        self.callers: dict[socket.socket, Member] = {}
        self._silence, self._followed = silence, set[Member]()
        self._hello = self._token = self._told = b""
        self._own = weakref.WeakSet([self._server])
        _sockets.add(self._server)

    def open(self, me: Member, token: str) -> None:
        self._token, self._hello = token.encode(), _line([token, me])
        threading.Thread(target=self._accept, name="paceline-presence", daemon=True).start()

    def tell(self, state: State, roster: Roster) -> None:
        with self.changed:
            self._told = _line([state, asdict(roster)])
            for connection in self.callers:
                self._send(connection)

    def follow(self, members: Iterable[Member]) -> None:
        for member in set(members) - self._followed:
            self._followed.add(member)
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()

    def close(self) -> None:
        """Those that follow this process still hear when it ends."""
        with self.changed:
            for each in self._own:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._server.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            self._adopt(connection)
            with connection.makefile("rb") as lines:
                token, member = json.loads(lines.readline(_HELLO_BYTES))
            if hmac.compare_digest(token.encode(), self._token):
                with self.changed:
                    self.callers[connection] = Member(*member)
                    self._send(connection)
                connection.settimeout(None)
                connection.recv(1)
        with self.changed:
            self.callers.pop(connection, None)

    def _listen(self, member: Member) -> None:
        ending = State.GONE
        try:
            with socket.create_connection((member.host, member.port), self._silence) as connection:
                self._adopt(connection)
                with self.changed:
                    self._own.add(connection)
                connection.sendall(self._hello)
                connection.settimeout(None)
                for line in connection.makefile("rb"):
                    state, roster = json.loads(line)
                    self._hear(member, Status(State(state), Roster.of(roster)))
        except (ConnectionRefusedError, ValueError):  # A line may be cut short by a death.
            pass
        except OSError:  # A reset too: it may have given this one up, and be training on.
            ending = State.SILENT
        last = self.heard.get(member, Status(ending))
        ending = {State.GONE: State.GONE, State.DONE: State.ENDED}.get(last.state, ending)
        self._hear(member, Status(ending, last.roster))

    def _hear(self, member: Member, status: Status) -> None:
        with self.changed:
            self.heard[member] = status
            self.changed.notify_all()

    def _send(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.sendall(self._told, socket.MSG_DONTWAIT)

    def _adopt(self, connection: socket.socket) -> None:
        _sockets.add(connection)
        connection.settimeout(self._silence)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        pause = max(int(self._silence / 6), 1)
        for name, value in (
            ("TCP_NODELAY", 1),
            ("TCP_KEEPIDLE", pause),
            ("TCP_KEEPINTVL", pause),
            ("TCP_USER_TIMEOUT", int(1000 * self._silence)),
        ):
            if hasattr(socket, name):  # Only Linux has them all.
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _let_go() -> None:
    """Or a loader's workers would keep the connections of a dead rank open."""
    for each in [*_sockets]:
        if (descriptor := each.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_let_go)
