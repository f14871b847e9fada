"""All that a process holds for the job that it has joined."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from paceline.common.attributes import replaced
from paceline.compat import internals
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job.members import Members
from paceline.job.obstacles import Obstacles, is_newcomer
from paceline.job.peers import Peers
from paceline.job.void import Void
from paceline.job.waiting import OwnCollectives
from paceline.reporting import process
from paceline.reporting.progress import Progress
from paceline.startup import groups, world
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
        self.timeout = place.timeout
        """That of a group which is made now."""
        self.void, self.obstacles = Void(), Obstacles(place, self.peers)
        self.world_of_script = self.obstacles.watched(place)
        self._parts: dict[Callable[[Session], Any], Any] = {}
        self._parts_of_members: dict[Callable[[Session], Any], Any] = {}
        process.joined(place)
        if self.obstacles.are_sought:
            self.part(OwnCollectives)

    @property
    def has_peers(self) -> bool:
        """Or may get some."""
        return self.peers.size > 1 or self.obstacles.allow_changes

    @property
    def progress(self) -> Progress:
        return process.current()

    def part(self, make: Callable[["Session"], T]) -> T:
        """What `make` gave on the first call, kept until `close`. It may have its own `close`."""
        if make not in self._parts:
            self._parts[make] = make(self)
        made: T = self._parts[make]
        return made

    def part_of_members(self, make: Callable[["Session"], T]) -> T:
        """The same, kept until the members change."""
        if make not in self._parts_of_members:
            self._parts_of_members[make] = make(self)
        made: T = self._parts_of_members[make]
        return made

    @contextlib.contextmanager
    def regrouping(self, members: Members) -> Iterator[None]:
        """Collective for a new roster. Groups that are made inside wait only briefly to form."""
        roster, place = members.roster.members, self.world
        rank, seats = roster.index(members.me), tuple(member.seat for member in roster)
        if not (self.peers.generation or self.peers.is_outside):
            _release_launchers(dist.group.WORLD)
        for made in self._parts_of_members.values():
            with contextlib.suppress(RuntimeError, ValueError):  # Its group may have gone already.
                made.close()
        self._parts_of_members.clear()
        self.timeout = timedelta(seconds=members.silence)
        try:
            device = (
                place.device if place.backend == "nccl" and devices.is_gpu(place.device) else None
            )
            groups.restart_default(store := members.store(), rank, len(seats), device, self.timeout)
            self.peers.regroup(rank, seats, self.timeout)
            yield
        finally:
            self.timeout = place.timeout
        store.set_timeout(self.timeout)
        groups.set_timeout(self.timeout)

    def close(self) -> None:
        """Collective. `init` then starts a new session, in the same default process group."""
        global _session
        for made in (*reversed(self._parts.values()), *self._parts_of_members.values(), self.peers):
            if hasattr(made, "close"):
                made.close()
        self._parts.clear()
        self._parts_of_members.clear()
        process.stop()
        _session = None


def _release_launchers(first_group: Any) -> None:
    """In a thread, since the machine of their store may be the one that is silent."""

    def release(store: internals.Store) -> None:
        with contextlib.suppress(RuntimeError):
            internals.release_exit_barrier(store)

    if first_group:
        threading.Thread(target=release, args=(first_group.get_group_store(),), daemon=True).start()


_session: Session | None = None
_until_opened = contextlib.ExitStack()

_HAD_MET = dist.is_initialized()
"""Before this was imported. A newcomer would by then have taken itself for rank 0."""


def init(*, timeout: float | timedelta = DEFAULT_TIMEOUT) -> World:
    """Join the job, pick this process's device, and return its place.

    `timeout`, in seconds or as a timedelta, bounds the wait for peers, both here and in every
    later collective. A second call returns the same record. A default process group that the
    script made itself is adopted.
    """
    session = _session or _open(timeout, for_trainer=False)
    return session.world_of_script


def current(*, for_trainer: bool = False) -> Session:
    """The open session. It joins the job first if the script has not."""
    if _session:
        return _session
    # The script's own process group shows how long it means its ranks to wait.
    own = internals.timeout_of_default_group() if dist.is_initialized() else None
    return _open(own or DEFAULT_TIMEOUT, for_trainer=for_trainer)


def opened() -> Session | None:
    return _session


def _open(timeout: float | timedelta, *, for_trainer: bool) -> Session:
    global _session
    limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if limit <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout}")
    internals.check_torch()
    _until_opened.close()
    is_adopted = dist.is_initialized()
    _session = Session(world.join(limit))
    for reason, holds in {
        "makes its own process group": is_adopted and not for_trainer,
        "imports paceline after its ranks have met": _HAD_MET,
        "runs over MPI": _session.world.backend == "mpi",
    }.items():
        if holds:
            _session.obstacles.add(f"the script {reason}")
    return _session


def _stand_alone(*_: Any, timeout: timedelta | None = None, **__: Any) -> None:
    _open(timeout or DEFAULT_TIMEOUT, for_trainer=True)


# A trainer that makes the default group would wait for ranks that have long since met.
if is_newcomer():
    _until_opened.enter_context(replaced(dist, init_process_group=_stand_alone))
