"""Leaving, joining and regrouping, whatever the loop and wherever the state then comes from."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from paceline.checkpoints import likeness
from paceline.checkpoints.checkpointer import Checkpointer
from paceline.checkpoints.sigterm import Sigterm
from paceline.common.log import logger
from paceline.common.lost import PeerLostError, is_lost_peer
from paceline.job.members import Members
from paceline.job.obstacles import turn_away
from paceline.job.roster import Chain
from paceline.job.seams import Request
from paceline.job.session import Session
from paceline.reporting import process
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

SECONDS_TO_LEAVE = 1.0
"""After SIGTERM. If the whole job is being stopped, the others have had theirs by then."""

MOST_RANKS = 256
"""Each keeps two connections to every other."""

UPDATES_IN_DOUBT = 4
"""The guards look at the first steps."""

_MOST_TRIES = 8


class PlannedChange(RuntimeError):
    """Closes the pass for a change that all have agreed on."""


class _Intent(NamedTuple):
    was_told_to_stop: bool
    is_replaced: bool
    has_callers: bool
    can_regroup: bool


class Membership:
    """This process's place among the others. It begins with `found` or with `knock`."""

    def __init__(self, session: Session) -> None:
        self._session, self._peers = session, session.peers
        self.members, self.sigterm = Members(session.world.rank), Sigterm()
        self.is_proven = self._has_lost_sibling = False
        self.stalled_at = math.inf
        self._before: tuple[int, ...] | None = None
        """The seats before a change from which training has not gone on yet."""

    @property
    def can_regroup(self) -> bool:
        return self.is_proven and not self._session.obstacles.reason

    def found(self, root: Path, own: dict[str, Any]) -> None:
        """Collective. `own` is what a newcomer must have in common with this process."""
        if self._peers.size > MOST_RANKS:
            self._session.obstacles.add(f"it has more than {MOST_RANKS} ranks")
        try:
            self.members.found(self._peers, root, own)
        except OSError as error:
            self._session.obstacles.add(f"it cannot keep a list of its members: {error}")
            self.members.found(self._peers, None, own)

    def knock(self, root: Path, own: dict[str, Any]) -> None:
        """Wait until the members take this process in, or else end it."""
        try:
            chain = Chain.find(root)
            if difference := chain and likeness.difference(own, chain.run):
                turn_away(f"it has {difference}")
            is_taken_in = chain and self.members.knock(chain, lambda: self.sigterm.came)
        except FileNotFoundError:  # The members remove their list as they finish.
            is_taken_in = False
        if not is_taken_in:
            turn_away("it was told to stop" if self.sigterm.came else "they are not training")
        self.stalled_at, self.is_proven = time.monotonic(), True

    def accepts(self, error: RuntimeError) -> bool:
        """Whether it is a loss after which the others go on. No call waits any longer then."""
        if self.can_regroup and self._is_loss(error):
            self.stalled_at = time.monotonic()
            self.members.sever()
            return True
        return False

    def regroup(self, cause: RuntimeError | None, take_up: Callable[[], str | None]) -> str | None:
        """Form new groups, and `take_up` the state in them. Returns why they cannot go on.

        A newcomer has no `cause`, and has agreed on the members already.
        """
        session, before = self._session, self._peers.seats
        limit = session.world.timeout.total_seconds()
        for _ in range(_MOST_TRIES):
            # A rank may be evaluating by itself, unless the others have waited that long already.
            hangs = session.progress.hang or "Timed out" in str(cause)
            try:
                if cause:
                    self.members.agree(min(self.members.silence, limit) if hangs else limit)
            except PeerLostError as refusal:
                return str(refusal)
            try:
                problem = take_up()
                break
            except RuntimeError as failure:
                if not self._is_loss(failure):
                    raise
                self.members.sever()
                cause, problem = failure, f"regrouping keeps failing: {failure}"
        world, gone = session.world, set(before) - set(self._peers.seats)
        siblings = {world.rank - world.local_rank + n for n in range(world.local_size)}
        self._has_lost_sibling |= bool(gone & siblings) and not isinstance(cause, PlannedChange)
        self._before, session.progress.seats = self._before or before, self._peers.seats
        return problem

    def go_on(self, step: int) -> None:
        """Training is about to, perhaps after a change."""
        if before := self._before:
            seconds = self._session.progress.regroup_seconds = time.monotonic() - self.stalled_at
            if self._peers.rank == 0:
                logger.info(
                    "ranks %s go on from step %d (they were %s), after %.2f s",
                    *([*self._peers.seats], step, [*before], seconds),
                )
        self._before = None

    def leave(self, step: int) -> NoReturn:
        logger.info("rank %d leaves after step %d", self.members.me.seat, step)
        self.members.close(others_go_on=True)
        if self._has_lost_sibling:  # Its launcher ends the pod, and that death is the cause.
            self._session.progress.has_failed = True
        else:
            process.mark_left()
        raise SystemExit(INTERRUPTED_EXIT_CODE)

    def _is_loss(self, error: RuntimeError) -> bool:
        return is_lost_peer(error) or isinstance(error, dist.DistError) or self.members.is_broken


class Regrouping(Checkpointer, ABC):
    """Whenever the members cannot go on, they save and stop as in any other job."""

    def __init__(self, *args: Any, membership: Membership, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._session, self._peers = self._loop.session, self._loop.peers
        self._membership, self.members = membership, membership.members
        self._obstacles, self._sigterm = self._session.obstacles, membership.sigterm
        self._is_asked, self._told_at = False, math.inf

    def request(self) -> Request:
        request = super().request()
        if not self._membership.can_regroup:
            return request | (Request.STOP_REGROUPING if self._obstacles.reason else Request.NONE)
        changes = self.members.has_callers or self.members.is_replaced
        if Request.STOP in request:
            self._told_at = min(self._told_at, time.monotonic())
            request, changes = Request.NONE, time.monotonic() > self._told_at + SECONDS_TO_LEAVE
        return request | (Request.REGROUP if changes else Request.NONE)

    def before_step(self, request: Request) -> None:
        if Request.STOP_REBALANCING in request:
            self._obstacles.add("the ranks keep something of one batch for the next")
        if Request.STOP_REGROUPING in request:
            self._obstacles.add("the script does something on another rank that needs it")
        super().before_step(request)
        self._is_asked |= Request.REGROUP in request
        if self._is_asked and not self._step.is_accumulating:
            self._is_asked = False
            self._change()
        self._progress.regroups = self._membership.can_regroup and self._can_spare_any()

    @abstractmethod
    def _can_spare_any(self) -> bool:
        """Whether the others' memory holds a batch without any one rank."""

    @abstractmethod
    def _change(self) -> None:
        """Collective. Unless nothing is to change, it ends the pass or the process."""

    def _leaving(self, can_spare: Callable[[Sequence[int]], bool]) -> list[int] | None:
        """Collective. The ranks that are to leave. None if nothing changes."""
        members, self._membership.stalled_at = self.members, time.monotonic()
        own = self._sigterm.came, members.is_replaced, members.has_callers
        intents = self._peers.gather(_Intent(*own, self._membership.can_regroup))
        leaving = [r for r, each in enumerate(intents) if each.was_told_to_stop or each.is_replaced]
        can_regroup = all(each.can_regroup for each in intents)
        if not (can_regroup and can_spare(leaving)):
            if any(each.was_told_to_stop for each in intents):
                self._stop()
            leaving = []
        has_callers = can_regroup and any(each.has_callers for each in intents)
        return leaving if leaving or has_callers else None
