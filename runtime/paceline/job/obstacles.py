"""Why workers cannot come and go in this job, once something shows it. The job then restarts."""

import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import NoReturn

from paceline.common.log import logger
from paceline.common.lost import PeerLostError
from paceline.job.peers import Peers
from paceline.reporting import process
from paceline.startup import launchers
from paceline.startup.world import World
from paceline_core.contract import env
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

_TRAINERS = """accelerate lightning lightning_fabric pytorch_lightning torch torchmetrics
    transformers trl""".split()  # noqa: SIM905
"""They ask for the ranks again whenever a trainer's loop is entered."""


class Stage(Enum):
    OUTSIDE = auto()
    """Before the run, after an epoch's batches, or after the run."""
    BEFORE_BATCHES = auto()
    """At the top of an epoch, which a newcomer goes through while the others are further on."""
    IN_STEP = auto()


def is_newcomer() -> bool:
    return bool(launchers.seat_of_newcomer(os.environ))


def are_sought() -> bool:
    """Whether the launcher replaces single workers."""
    return os.environ.get(env.IN_PLACE, "").strip() not in ("", "0") or is_newcomer()


class Obstacles:
    def __init__(self, world: World, peers: Peers) -> None:
        self._world, self._peers, self.are_sought = world, peers, are_sought()
        self._trainers_calls: set[str] | None = set()
        """What a trainer's library has done, which counts only against a plain loop."""
        self.reason: str | None = None
        self.stage: Callable[[], Stage] = lambda: Stage.OUTSIDE
        self.has_split = False
        """Whether a loader was divided for evaluation since the last step."""

    @property
    def allow_changes(self) -> bool:
        """So far."""
        return self.are_sought and not self.reason

    def add(self, reason: str) -> None:
        """Not collective."""
        if not self.allow_changes:
            return
        if self._peers.is_outside:
            turn_away(reason)
        self.reason = reason
        process.current().regroups = False
        if self._peers.rank == 0:
            logger.info("a change of workers restarts this job, since %s", reason)

    def expect_plain_loop(self) -> None:
        reasons, self._trainers_calls = self._trainers_calls, None
        for reason in reasons or ():
            self.insist(reason)

    def see_call(self, name: str, package: str = "") -> None:
        """To other ranks, from the script or from a package that it uses."""
        waits_only = "barrier" in name and self.stage() is Stage.OUTSIDE
        if not (waits_only or (self.has_split and name.replace("_", "") == "allreduce")):
            # A newcomer that is still alone would get no true answer.
            trusted = "" if self._peers.is_outside else package
            self._see("the script has collectives of its own", trusted)

    def insist(self, reason: str) -> None:
        """For one that may count on the ranks with which the script started."""
        self.add(reason)
        if self._peers.seats != tuple(range(self._world.size)):
            raise PeerLostError(f"the job must restart: workers have come or gone, and {reason}")

    def see_size(self, reader: FrameType | None) -> None:
        """A script that knows it may divide other work by it, and would miss an absent part."""
        while reader and reader.f_code.co_name in ("_get_group_size", "get_world_size"):
            reader = reader.f_back
        package = reader.f_globals.get("__name__", "").partition(".")[0] if reader else "torch"
        if package not in ("torch", "paceline"):
            self._see("the script asks how many ranks there are", package)

    def _see(self, reason: str, package: str) -> None:
        if package in _TRAINERS and self._trainers_calls is not None:
            self._trainers_calls.add(reason)
        else:
            self.insist(reason)

    def watched(self, world: World) -> World:
        """The record as the script gets it."""
        see_size = self.see_size

        class Watched(World):
            def __getattribute__(self, name: str) -> object:
                if name == "size":
                    see_size(sys._getframe(1))
                return super().__getattribute__(name)

        return Watched(**vars(world)) if self.are_sought else world

    def see_split(self) -> None:
        self.has_split = True
        if self.stage() is Stage.BEFORE_BATCHES:
            self.add("the script evaluates before an epoch's batches")


def turn_away(reason: str) -> NoReturn:
    """A newcomer that cannot join must not train by itself."""
    logger.warning("this worker cannot join the others, since %s", reason)
    process.mark_left()
    sys.exit(INTERRUPTED_EXIT_CODE)
