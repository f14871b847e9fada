"""Noticing that the job's members have changed, and agreeing on who goes on."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

from paceline.common.log import logger
from paceline.common.lost import PeerLostError
from paceline.compat import internals
from paceline.compat.internals import Store, TCPStore
from paceline.job.peers import Peers
from paceline.job.presence import Presence, State, Status
from paceline.job.roster import Chain, Member, Roster
from paceline.reporting import process
from paceline.startup import addresses, groups
from paceline_core.contract import env

_SILENCE_SECONDS = 30.0

# Calls that all ranks have answered get so long to end by themselves.
_GRACE_SECONDS = 0.2
_POLL_SECONDS = 0.1


def silence_seconds() -> float:
    text = os.environ.get(env.SILENCE_SECONDS, "").strip() or str(_SILENCE_SECONDS)
    if not (text.replace(".", "", 1).isdecimal() and 1 <= float(text) <= 3600):
        raise ValueError(f"{env.SILENCE_SECONDS} must be a number from 1 to 3600, not {text!r}")
    return float(text)


def states_of(roster: Roster, heard: Mapping[Member, Status]) -> dict[Member, State]:
    """One that was ready for this roster is forming it, which counts as training."""

    def state_of(status: Status) -> State:
        behind = status.roster and status.roster.generation < roster.generation
        return State.TRAINING if behind and status.state is State.READY else status.state

    return {m: state_of(heard.get(m, Status(State.TRAINING))) for m in roster.members}


def going_on(states: Mapping[Member, State], callers: Collection[Member]) -> tuple[Member, ...]:
    """Nobody, if those that cannot be heard are more, since they may go on themselves."""
    ready = [member for member, state in states.items() if state is State.READY]
    unheard = sum(state in (State.SILENT, State.TRAINING) for state in states.values())
    return tuple(sorted({*ready, *callers})) if len(ready) >= unheard else ()


class Members:
    """This process among the others. It begins with `found` or with `knock`."""

    def __init__(self, seat: int) -> None:
        self.silence, self._host = silence_seconds(), addresses.for_peers()
        self._presence = Presence(self._host, self.silence)
        self.me = Member(seat, 0, self._host, self._presence.port)
        self.roster = Roster(-1, ())
        self.is_broken = False
        """Whether this roster's groups have been severed. A device's results are then garbage."""
        self._chain: Chain | None = None
        self._known: set[Member] = set()
        self._state = State.READY
        self._server: TCPStore | None = None

    @property
    def has_callers(self) -> bool:
        return bool(self._callers())

    @property
    def is_replaced(self) -> bool:
        return any(m.seat == self.me.seat and m > self.me for m in self.roster.members)

    def found(self, peers: Peers, root: Path | None, run: dict[str, Any]) -> None:
        """Collective. `run` is rank 0's. Without a `root` they can notice a loss, but not go on."""
        first, token = Roster(0, tuple(peers.gather(self.me))), secrets.token_hex(16)

        def begin() -> Chain | None:
            return Chain.begin(root, token, run, first) if root and not peers.rank else None

        self._chain, token = peers.from_first((peers.together(begin, OSError), token))
        self._open(first, token)
        self._adopt(first)

    def knock(self, chain: Chain, gives_up: Callable[[], bool]) -> bool:
        """Wait until the members take this process in. False if they have gone."""
        self._chain, roster, presence = chain, chain.newest(), self._presence
        self.me = self.me._replace(since=roster.generation + 1)
        self._open(roster, chain.token)
        while self.me not in roster.members:
            presence.follow(roster.members)
            with presence.changed:
                presence.changed.wait_for(lambda r=roster: self._newer(r), _POLL_SECONDS)  # type: ignore[misc]
                states = states_of(roster, presence.heard).values()
                newer = self._newer(roster)
            is_deserted = not (newer or State.TRAINING in states or State.READY in states)
            if gives_up() or (is_deserted and (newer := chain.newest()) == roster):
                return False
            roster = newer or roster
        self._adopt(roster)
        return True

    def agree(self, patience: float = math.inf) -> None:
        """Take up the next roster, for which the others have so many seconds to get ready."""
        presence, deadline = self._presence, time.monotonic() + patience
        with presence.changed:
            self._tell(State.READY)
            while not (newer := self._newer(self.roster)):
                states = states_of(self.roster, presence.heard) | {self.me: State.READY}
                if {State.DONE, State.ENDED} & {*states.values()}:
                    raise PeerLostError("another rank has stopped, so none can go on")
                if State.TRAINING not in states.values() or time.monotonic() > deadline:
                    break
                presence.changed.wait(_POLL_SECONDS)
        newer = newer or self._propose(going_on(states, self._callers()))
        if self.me not in newer.members:
            self._exit("the other ranks have gone on without it")
        self._adopt(newer)

    def store(self) -> Store:
        return TCPStore(*self.roster.store, timeout=timedelta(seconds=self.silence))

    def sever(self) -> None:
        """From any thread. No call to the present groups waits any longer, here or on a peer."""
        with self._presence.changed:
            self.is_broken, present = True, internals.process_groups()
        groups.sever(present)

    def close(self, *, others_go_on: bool) -> None:
        if self._state not in (State.GONE, State.DONE):
            self._tell(State.GONE if others_go_on else State.DONE)
            self._presence.close()
            if self._chain and not others_go_on and self.me in self.roster.members[:1]:
                self._chain.remove()

    def _open(self, roster: Roster, token: str) -> None:
        self._presence.tell(State.READY, Roster(roster.generation - 1, ()))
        self._presence.open(self.me, token)
        threading.Thread(target=self._watch, name="paceline-members", daemon=True).start()

    def _propose(self, members: tuple[Member, ...]) -> Roster:
        assert self._chain is not None
        if not members:
            self._exit("it is cut off from most other ranks")
        server = TCPStore(self._host, 0, is_master=True, wait_for_workers=False)
        own = Roster(self.roster.generation + 1, members, (self._host, server.port))
        try:
            agreed = self._chain.add(own)
        except OSError as error:
            raise PeerLostError(f"the ranks cannot agree on who goes on: {error}") from error
        self._server = server if agreed == own else None
        return agreed

    def _adopt(self, roster: Roster) -> None:
        if roster.generation and not self.is_broken:
            groups.sever(internals.process_groups())
        with self._presence.changed:
            self.roster, self.is_broken = roster, False
            self._known.update(roster.members)
            self._tell(State.TRAINING)
        self._presence.follow(set(roster.members) - {self.me})

    def _tell(self, state: State) -> None:
        with self._presence.changed:
            self._state = state
            self._presence.tell(state, self.roster)
            self._presence.changed.notify_all()

    def _callers(self) -> set[Member]:
        with self._presence.changed:
            return set(self._presence.callers.values()) - self._known

    def _newer(self, than: Roster) -> Roster | None:
        told = (status.roster for status in self._presence.heard.values() if status.roster)
        newest = max(told, key=lambda roster: roster.generation, default=than)
        return newest if newest.generation > than.generation else None

    def _is_alarmed(self) -> bool:
        states = set(states_of(self.roster, self._presence.heard).values())
        changes = states - {State.TRAINING, State.DONE} or self._newer(self.roster)
        return self._state is State.TRAINING and bool(changes)

    def _watch(self) -> None:
        """The main thread may be waiting for a rank that will not come."""
        changed = self._presence.changed
        while self._state not in (State.GONE, State.DONE):
            with changed:
                if not self._is_alarmed():
                    changed.wait()
                    continue
                roster = self.roster
            time.sleep(_GRACE_SECONDS)
            with changed:
                if roster is not self.roster or not self._is_alarmed():
                    continue
                newer, self.is_broken = self._newer(roster), True
                present = internals.process_groups()
            if newer and self.me not in newer.members:
                self._exit("the other ranks have gone on without it")
            groups.sever(present)

    def _exit(self, why: str) -> NoReturn:
        """At once, so that the script can write nothing over what the others do."""
        error = PeerLostError(f"rank {self.me.seat} stops, since {why}")
        logger.error("%s", error)
        process.mark_failed(error)
        os._exit(1)
