"""The global batch of a script for several ranks, when it resumes on another number of them."""

import os
from typing import NamedTuple

from torch.optim import Optimizer

from paceline.checkpoints.format import CheckpointError
from paceline.common.log import logger
from paceline.job.seams import DataPlace, StepParticipant
from paceline.job.session import Session
from paceline.sampling.source import length
from paceline.training.loop import Loop
from paceline_core.contract import env

OWN_BATCHES = "its loader's batches depend on the number of ranks"


class GlobalBatch(NamedTuple):
    ranks: int
    each: int | None
    """One rank's samples in a step, if its loader says."""

    def __str__(self) -> str:
        return f"{self.ranks} x {self.each or 'a batch'}"


def ranks_for(
    before: GlobalBatch, now: GlobalBatch, session: Session, obstacle: str | None, *, is_own: bool
) -> int | None:
    """The ranks whose batches are to make a step. None if the global batch changes.

    `is_own` is whether the run trains on by itself, and so must end as if undisturbed.
    """
    if before == now:
        return now.ranks
    if not obstacle and before.ranks * (before.each or 0) == now.ranks * (now.each or 0):
        return now.ranks
    if not obstacle and before.each == now.each and not _may_change():
        _say(session, f"the global batch stays that of {before.ranks} ranks, now on {now.ranks}")
        return before.ranks
    if is_own and before.ranks != now.ranks and not _may_change():
        raise _refusal(before.ranks, obstacle or f"its global batch of {before} would be {now}")
    say_changed(before, now, session)
    return None


def say_changed(before: GlobalBatch, now: GlobalBatch, session: Session) -> None:
    _say(
        session,
        f"the global batch has changed from {before} to {now}, and the learning rate has not. "
        "This epoch may repeat or skip samples.",
    )


def may_resize(session: Session, resized_from: int | None) -> bool:
    """Whether it has been resized or may be, and must then train as before."""
    is_elastic = os.environ.get(env.ELASTIC) or session.obstacles.are_sought
    return bool(resized_from or is_elastic) and not _may_change()


def keep_size(loop: Loop, resized_from: int | None, reason: str) -> None:
    """A run that has been resized stops. Any other tells the scheduler and its checkpoints."""
    if resized_from and not _may_change():
        raise _refusal(resized_from, reason)
    loop.sizing["fixed_by"] = reason
    note_fixed_size(loop.session, reason)


def note_fixed_size(session: Session, reason: str) -> None:
    """The scheduler resizes what it may restart."""
    session.obstacles.add(reason)
    if os.environ.get(env.ELASTIC) and not _may_change():
        session.progress.has_fixed_size = True
        _say(
            session,
            f"this job will not resume by itself at another size, since {reason}. Remove "
            f"minWorkers, or set {env.BATCH_MAY_CHANGE}=1.",
        )


class SameAccumulation(StepParticipant):
    """A script may make up for fewer ranks with more batches, which are already the larger ones."""

    def __init__(self, loop: Loop, saved: DataPlace, ranks: int) -> None:
        self._loop, self._ranks = loop, ranks
        self._expected = saved.get("sizing", {}).get("accumulated", 0)
        self._unchecked = 2 if self._expected else 0  # The first may end a longer group.

    def before_update(self, optimiser: Optimizer) -> None:
        loop, step, expected = self._loop, self._loop.current_step, self._expected
        if not (self._unchecked and step.is_by(optimiser) and (batches := step.waiting_batches)):
            return
        if batches == expected:
            self._unchecked -= 1
        elif batches > expected or loop.position != length(loop.loader):
            reason = f"it now takes {batches} batch(es) for an update, and took {expected}"
            raise _refusal(self._ranks, reason)


def _refusal(ranks: int, reason: str) -> CheckpointError:
    return CheckpointError(
        f"at another size this run would train differently, since {reason}. Resume with {ranks} "
        f"ranks, or set {env.BATCH_MAY_CHANGE}=1 to give each rank the script's own batch."
    )


def _may_change() -> bool:
    return os.environ.get(env.BATCH_MAY_CHANGE, "").strip() not in ("", "0")


def _say(session: Session, message: str) -> None:
    if session.peers.rank == 0:
        logger.warning("%s", message)
