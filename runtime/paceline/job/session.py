"""All that a process holds for the job that it has joined."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from paceline.compat import internals
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job.peers import Peers
from paceline.reporting import process
from paceline.reporting.progress import Progress
from paceline.startup import world
from paceline.startup.world import World

T = TypeVar("T")

# Long enough for a peer to load a data set or write a checkpoint; NCCL's own default.
DEFAULT_TIMEOUT = timedelta(minutes=10)


class Session:
    """The process groups, the device and the parts that use them. Constructing it is collective."""

    def __init__(self, place: World) -> None:
        self.world = place
        self.device = devices.of(place.device)
        self.peers = Peers(place)
        self.clock: Clock | None = None
        """That of the step in which the script is, if it is in one."""
        self._parts: dict[Callable[[Session], Any], Any] = {}
        process.joined(place)

    @property
    def progress(self) -> Progress:
        return process.current()

    def part(self, make: Callable[["Session"], T]) -> T:
        """What `make` gave on the first call, kept until `close`. It may have its own `close`."""
        if make not in self._parts:
            self._parts[make] = make(self)
        made: T = self._parts[make]
        return made

    def close(self) -> None:
        """Collective. `init` then starts a new session, in the same default process group."""
        global _session
        for made in (*reversed(self._parts.values()), self.peers):
            if hasattr(made, "close"):
                made.close()
        self._parts.clear()
        process.stop()
        _session = None


_session: Session | None = None


def init(*, timeout: float | timedelta = DEFAULT_TIMEOUT) -> World:
    """Join the job, pick this process's device, and return its place.

    `timeout`, in seconds or as a timedelta, bounds the wait for peers, both here and in every
    later collective. A second call returns the same record. A default process group that the
    script made itself is adopted.
    """
    global _session
    if _session is None:
        limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if limit <= timedelta(0):
            raise ValueError(f"timeout must be positive, not {timeout}")
        internals.check_torch()
        _session = Session(world.join(limit))
    return _session.world


def current() -> Session:
    """The open session. It joins the job first if the script has not."""
    if _session is None:
        # The script's own process group shows how long it means its ranks to wait.
        own = internals.timeout_of_default_group() if dist.is_initialized() else None
        init(timeout=own or DEFAULT_TIMEOUT)
    assert _session is not None
    return _session
