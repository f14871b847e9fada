"""What only a script's own loop needs: it may be left at any point, and nobody is told why."""

import sys
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.checkpoints.checkpointer import Checkpointer
from paceline.checkpoints.format import CheckpointError
from paceline.common import shutdown
from paceline.common.log import logger
from paceline.job.seams import DataPlace, Request
from paceline.reporting import process
from paceline.training.step import Phase

# A rank that has failed alone waits this long before it exits.
_SECONDS_TO_LEAVE = 5.0


class LoopCheckpointer(Checkpointer):
    """It also saves a loop that is left between two steps, and raises if the last save fails."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._first_step, self._items = self._loop.step, [*self._format.items.values()]
        self._has_begun = self._has_ended = False
        self._left_at: DataPlace | None = None
        self._scheduled_before = self._scheduled_in_a_step = self._updates = 0

    def begin_run(self) -> None:
        super().begin_run()
        self._has_begun, self._has_ended, self._left_at = True, False, None

    def before_step(self, request: Request) -> None:
        super().before_step(request)
        self._scheduled_before = self._scheduled()

    def after_update(self, optimiser: Optimizer) -> None:
        if not self._step.is_by(optimiser):
            return
        if not self._has_begun:
            self._has_begun = True
            raise RuntimeError(
                "with checkpoints, the outer loop must be `for epoch in loader.epochs(count)` or "
                "`for batch in loader.steps(count)`. Any other would count from 0 after a resume."
            )
        if self._loop.peers.rank == 0 and not any(isinstance(i, Optimizer) for i in self._items):
            self._items.append(optimiser)
            logger.warning(
                "the optimiser is not in the state given to paceline.checkpoint, so a resume "
                'will lose its momentum. Pass {"optimizer": optimizer}.'
            )

    def after_step(self, step: int) -> None:
        if not self._step.is_accumulating:
            self._scheduled_in_a_step = self._scheduled() - self._scheduled_before

    def leave_pass(self) -> None:
        loop, step = self._loop, self._step
        scheduled, self._left_at = self._scheduled() - self._scheduled_before, None
        if self._has_ended or loop.failed:
            pass
        elif step.phase is Phase.DRAWN:
            self._left_at = None if step.was_accumulating else loop.place_before_step()
        elif step.phase is Phase.IDLE or scheduled >= self._scheduled_in_a_step:
            self._left_at = None if step.is_accumulating else loop.place()
        self._scheduled_before, self._updates = self._scheduled(), step.updates
        super().leave_pass()

    def end_run(self) -> None:
        self._has_ended = True
        super().end_run()
        self._raise_unless_saved()

    def _leave_together(self) -> None:
        """It may run while an iterator is being freed, from where no error can be raised."""
        try:
            if not (self._has_ended or self._loop.failed or sys.is_finalizing()):
                self._save_what_is_left()
        except RuntimeError as error:
            process.fail(error)

    def _save_what_is_left(self) -> None:
        loop, place = self._loop, self._left_at if self._updates == self._step.updates else None
        if place and (self._scheduled() != self._scheduled_before or loop.epoch > place["epoch"]):
            # The code that follows the epoch has run.
            place = place | {"epoch": place["epoch"] + 1, "position": 0, "source": None}
        if place and self._all_leave(place):
            if place["step"] != self._saved_step:
                self._folder.note(left=place["step"])
                shutdown.at_exit(self._trust_what_was_left)
            if self._writer:
                self._writer.keep = max(self._keep, 2)  # A restart goes back to the one before.
            self._save(place)
            self._settle()
            self._raise_unless_saved()
        elif loop.peers.rank == 0 and (place or {"step": loop.step})["step"] != self._saved_step:
            logger.warning(
                "the loop was left in the middle of step %d, or not by all ranks, so the steps "
                "since %d are not saved",
                *(loop.step, self._saved_step),
            )

    def _trust_what_was_left(self) -> None:
        """Whoever starts a script again after it ended well means it to go on. No job does."""
        own = self._folder.record
        if not shutdown.crash():
            in_job = own.job or own.attempt is not None
            self._folder.note(finished=own.left, left=own.left if in_job else None)

    def _all_leave(self, place: DataPlace) -> bool:
        peers, where = self._loop.peers, (place["step"], place["epoch"], place["position"])
        try:
            return peers.size == 1 or peers.all_come(f"leave {where}", _SECONDS_TO_LEAVE)
        except RuntimeError:  # The rank that kept the store has gone.
            return False

    def _raise_unless_saved(self) -> None:
        if self._saved_step not in (self._first_step, self._progress.saved_step):
            raise CheckpointError(
                self._loop.peers.from_first(self._writer and self._writer.failure)
            )

    def _scheduled(self) -> int:
        return sum(item.last_epoch for item in self._items if isinstance(item, LRScheduler))
