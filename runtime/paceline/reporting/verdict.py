"""Telling whether a run's work can move, and whether it will resume, as soon as that is known."""

import os
from collections.abc import Callable

from paceline.common.log import logger
from paceline.reporting.progress import Progress
from paceline_core.contract import env

listeners: list[Callable[[bool], None]] = []


def moves(progress: Progress, way: str) -> None:
    if progress.rank == 0:
        logger.info("%s", way)
    _settle(progress, balanced=True)


def holds(progress: Progress, reason: str, remedy: str = "", outcome: str = "stay even") -> None:
    if progress.rank == 0:
        logger.warning("%s, so the shares %s%s", reason, outcome, remedy and f". {remedy}")
    _settle(progress, balanced=False)


def will_not_resume(progress: Progress, reason: str) -> None:
    """Only a job is restarted without being asked, so only a job is told."""
    in_job = os.environ.get(env.CHECKPOINT_DIR) or os.environ.get(env.JOB_UID)
    if in_job and progress.rank == 0 and progress.resumable is not False:
        logger.warning(
            "this job will not resume by itself: %s. Unless the script saves and loads its own "
            "state, a restart begins from nothing.",
            reason,
        )
    progress.resumable = False if in_job else None


def _settle(progress: Progress, *, balanced: bool) -> None:
    progress.balanced = balanced
    for listener in listeners:
        listener(balanced)


def sum_up(progress: Progress) -> None:
    if not progress.is_first or len(progress.ranks) < 2:
        return
    shares = [rank.share for rank in progress.ranks]
    even, now = progress.even_seconds, progress.latest_seconds
    if len(set(shares)) == 1:
        logger.info("the run ended with even shares")
        return
    listed = ", ".join(f"{share:.0%}" for share in shares)
    told = listed if len(shares) <= 8 else f"{min(shares):.1%} to {max(shares):.1%}"
    saved = ""
    if even and now:
        change = f"{abs(1 - now / even):.0%} {'less' if now <= even else 'more'}"
        saved = f". A step took {now:.3g} s, {change} than the {even:.3g} s of its last even ones"
    logger.info("the run ended with shares of %s%s", told, saved)
