"""Saving in Paceline's own format. Replicas are equal, so rank 0 writes.

Only embedding tables and sharded state are written by the ranks that hold them.
"""

import atexit
import sys
from collections.abc import Callable
from pathlib import Path

from torch.optim import Optimizer

from paceline.checkpoints.divergence import Divergence
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.leaving import Leaving
from paceline.checkpoints.saver import Saver
from paceline.checkpoints.shard_writer import ShardWriter
from paceline.checkpoints.state import State
from paceline.checkpoints.store import Draft, Store
from paceline.checkpoints.survival import DIVIDED
from paceline.checkpoints.writer import Writer, describe_usable
from paceline.common.log import logger
from paceline.job.seams import DataPlace, Request
from paceline.reporting import process
from paceline.training.loop import Loop

# A rank that has failed alone waits this long before it exits.
_SECONDS_TO_LEAVE = 5.0


class Checkpointer(Saver):
    """It also saves when the run ends, or is left between two steps."""

    def __init__(
        self,
        loop: Loop,
        state: State,
        store: Store,
        writer: Writer | None,
        *,
        every_seconds: float,
        every_steps: int | None,
    ) -> None:
        """Only rank 0 has a `writer`."""
        optimisers = [item for item in state.items.values() if isinstance(item, Optimizer)]
        super().__init__(loop, optimisers, every_seconds=every_seconds, every_steps=every_steps)
        self._state, self._store, self._writer = state, store, writer
        self._first_step, self._divergence = loop.step, Divergence(state.items)
        self._leaving, self._ended = Leaving(loop, state.items), False
        self._shards = ShardWriter(loop.session, writer) if state.has_shards else None

    def begin_run(self) -> None:
        super().begin_run()
        self._ended = self.is_saving = False
        self.outlive_peers(self._state.items, self._store.own, DIVIDED if self._shards else "")

    def before_step(self, request: Request) -> None:
        if self._loop.can_be_resumed and self._writer and self._writer.superseded:
            raise self._writer.superseded
        super().before_step(request)
        self._leaving.before_step(accumulating=self.accumulating)

    def before_update(self, optimiser: Optimizer) -> None:
        if self._loop.in_run:
            self._leaving.before_update(optimiser)
        super().before_update(optimiser)

    def after_step(self, step: int) -> None:
        self._leaving.after_step()

    def leave_pass(self) -> None:
        if not (self._ended or self._loop.failed):
            self._leaving.leave_pass(accumulating=self.accumulating)
        super().leave_pass()

    def end_run(self) -> None:
        self._ended = True
        self._save_once()
        self.is_saving = True
        self._finish()

    def draft_alone(self, place: DataPlace, folder: Path) -> Callable[[], None]:
        self._divergence.refuse_on_host()
        contents = self._state.copy(place, {}, pinned=False)()
        return lambda: self._store.add_beside(contents, Draft(folder / "draft"))

    def _leave_together(self) -> None:
        """It may run while an iterator is being freed, from where no error can be raised."""
        try:
            if not (self._ended or self._loop.failed or sys.is_finalizing()):
                self._save_what_is_left()
        except CheckpointError as error:
            atexit.register(process.fail_at_exit, error)

    def _save_what_is_left(self) -> None:
        loop, place = self._loop, self._leaving.place()
        if (place or {"step": loop.step})["step"] == self._saved_step:
            return
        if place and self._all_leave(place):
            self._write(place)
            self._saved_step = place["step"]
            self._finish()
        elif loop.peers.rank == 0:
            logger.warning(
                "the loop was left in the middle of step %d, or not by all ranks, so the steps "
                "since %d are not saved",
                *(loop.step, self._saved_step),
            )

    def _all_leave(self, place: DataPlace) -> bool:
        peers, where = self._loop.peers, (place["step"], place["epoch"], place["position"])
        try:
            return peers.size == 1 or peers.all_come(f"leave {where}", _SECONDS_TO_LEAVE)
        except RuntimeError:  # The rank that kept the store has gone.
            return False

    def _finish(self) -> None:
        self._settle()
        if self._saved_step not in (self._first_step, self._progress.saved_step):
            raise CheckpointError(self._loop.peers.from_first(self._writer and self._writer.told()))

    def _keeps_time(self) -> bool:
        return bool(self._writer) and not any(w and w.busy for w in (self._writer, self._shards))

    def _save(self) -> None:
        self._write(self._loop.place())

    def _write(self, own: DataPlace) -> None:
        loop, step = self._loop, own["step"]
        self._refuse_diverged()
        loop.share_buffers()
        place, frozen = loop.join(own), self._state.frozen_base()
        if self._shards:
            self._shards.wait()
            self._shards.submit(*self._state.divide(place, frozen), step)
        elif self._writer:
            self._writer.submit(self._state.copy(place, frozen), step)

    def _refuse_diverged(self) -> None:
        if name := next(filter(None, self._loop.peers.gather(self._divergence.find())), None):
            self._settle()
            saved, since = self._progress.saved_step, self._progress.loss_not_finite_since
            raise CheckpointError(
                f"training diverged between steps {self._saved_step} and {self._loop.step}: "
                f"{name!r} is not finite, and is not saved. "
                + ("" if since is None else f"The loss stopped being finite near step {since}. ")
                + describe_usable(saved)
            )

    def _settle(self) -> None:
        if self._shards:
            self._shards.wait()
        if self._writer:
            self._writer.wait()
            if self._writer.superseded:
                raise self._writer.superseded
        super()._settle()

    def _meet(self, optimiser: Optimizer) -> None:
        if self._writer and len(self._optimisers) == 1:
            logger.warning(
                "the optimiser is not in the state given to paceline.checkpoint, so a resume "
                'will lose its momentum. Pass {"optimizer": optimizer}.'
            )

    def _note_update(self, optimiser: Optimizer) -> None:
        if self._updated_step is None:
            self._follows_updates = False
            raise RuntimeError(
                "with checkpoints, the outer loop must be `for epoch in loader.epochs(count)` or "
                "`for batch in loader.steps(count)`. Any other would count from 0 after a resume."
            )
        super()._note_update(optimiser)
        self._leaving.after_update(optimiser)
