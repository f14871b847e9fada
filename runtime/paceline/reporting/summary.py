"""The summary that a process leaves as its container's termination message.

Python tells an exit handler of an exception, but not of an exit code. So `finished` only says that
there was no exception, and whoever reads it looks at the code too.
"""

import contextlib
import fcntl
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from paceline.common import shutdown
from paceline.common.log import logger
from paceline.common.lost import is_lost_peer
from paceline.reporting.progress import Progress
from paceline_core.contract.worker import Outcome, RankSummary, Summary, parse_summary


class SummaryFile:
    """The file that a pod's processes share."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier: Summary | None = None
        """What an earlier command of the container left."""
        with contextlib.suppress(OSError):
            self._earlier = parse_summary(path.read_text(errors="replace"))

    def write_at_exit(self, progress: Progress) -> None:
        if progress.has_left:
            self.write(summarise(progress, Outcome.LEFT))
        elif progress.interrupted:
            self.write(summarise(progress, Outcome.INTERRUPTED))
        elif error := shutdown.crash():
            self.write(summarise(progress, Outcome.FAILED, error))
        elif progress.local_rank == 0 and not progress.has_failed:
            self.write(summarise(progress, Outcome.FINISHED))

    def write(self, summary: Summary) -> None:
        """Unless the file says more."""

        def gives_way(present: Summary) -> bool:
            lead = _priority(summary) - _priority(present)
            is_update = lead == 0 and present.rank == summary.rank and present.lost_peer
            return is_update or lead > 0 or present == self._earlier

        self._replace(summary, gives_way)

    def suspect(self, progress: Progress) -> None:
        """Name the rank that hangs, or take that back."""
        self._replace(summarise(progress, Outcome.FAILED) if progress.hang else None, _is_suspicion)

    def withdraw(self, rank: int) -> None:
        self._replace(None, lambda present: present.rank == rank and present.lost_peer)

    def _replace(self, summary: Summary | None, gives_way: Callable[[Summary], bool]) -> None:
        try:
            # In place: the file is a mount point, shared by the pod's processes.
            with self._path.open("a+", encoding="ascii", errors="replace") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                text = file.read()
                present = parse_summary(text)
                if not text or (present and gives_way(present)):
                    file.truncate(0)
                    file.write(summary.encode() if summary else "")
        except OSError as error:
            logger.warning("cannot write the final summary to %s: %s", self._path, error)


def summarise(progress: Progress, outcome: Outcome, error: BaseException | None = None) -> Summary:
    hang = progress.hang if outcome is not Outcome.FINISHED else None
    # Any other MemoryError is the host's, and says nothing of the device.
    refused = isinstance(error, MemoryError) and progress.unit_bytes is not None
    return Summary(
        outcome=outcome,
        rank=progress.rank,
        world_size=progress.world_size,
        error=_describe(error) if error else None,
        out_of_memory=refused or isinstance(error, torch.OutOfMemoryError),
        lost_peer=bool(hang) or (error is not None and is_lost_peer(error)),
        hung_rank=hang.rank if hang else None,
        hung_stack=hang.stack if hang else None,
        device=progress.devices[progress.rank],
        step=progress.step,
        total_steps=progress.total_steps,
        saved_step=progress.claim(progress.saved_step),
        resumed_step=progress.claim(progress.resumed_step),
        loss=progress.loss,
        metrics=progress.metrics,
        step_seconds=progress.step_seconds,
        global_batch=progress.global_batch,
        gradient_bytes=progress.gradient_bytes,
        gathered_bytes=progress.gathered_bytes,
        sharded_bytes=progress.sharded_bytes,
        unit_bytes=progress.unit_bytes,
        balanced=progress.balanced,
        ranks=tuple(
            RankSummary(seat, entry.share, entry.samples_per_second)
            for seat, entry in sorted(progress.by_seat().items())
        ),
    )


def _describe(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-3, chain=False)).rstrip()


def _is_suspicion(summary: Summary) -> bool:
    """One that a process left while it waited, in case it would be killed."""
    return summary.outcome is Outcome.FAILED and summary.error is None


def _priority(summary: Summary) -> int:
    if _is_suspicion(summary):
        return -1
    if summary.outcome is Outcome.FAILED:
        return 2 if summary.lost_peer else 4
    return {Outcome.INTERRUPTED: 3, Outcome.LEFT: 1}.get(summary.outcome, 0)
