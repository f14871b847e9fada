"""Saving in Paceline's own format. Replicas are equal, so rank 0 writes.

Only the shards of embedding tables are written by the ranks that hold them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from paceline.checkpoints import format, shards
from paceline.checkpoints.divergence import Divergence
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.saver import Saver
from paceline.checkpoints.snapshot import snapshot
from paceline.checkpoints.writer import Writer, describe_usable
from paceline.reporting.log import logger
from paceline.seams import Request
from paceline.training.loop import Loop


class Checkpointer(Saver):
    """It also saves at the end of the run."""

    def __init__(
        self,
        loop: Loop,
        state: Mapping[str, Any],
        writer: Writer | None,
        *,
        every_seconds: float,
        every_steps: int | None,
    ) -> None:
        """Only rank 0 has a `writer`."""
        optimisers = [item for item in state.values() if isinstance(item, Optimizer)]
        super().__init__(loop, optimisers, every_seconds=every_seconds, every_steps=every_steps)
        self._state, self._writer = state, writer
        self._first_step, self._divergence = loop.step, Divergence(state)

    def before_step(self, request: Request) -> None:
        if self._loop.can_be_resumed and self._writer and self._writer.superseded:
            raise self._writer.superseded
        super().before_step(request)

    def end_run(self) -> None:
        self._save_once()
        self._settle()
        if self._saved_step != self._first_step and self._progress.saved_step != self._loop.step:
            raise CheckpointError(self._loop.peers.from_first(self._writer and self._writer.told()))

    def _keeps_time(self) -> bool:
        return bool(self._writer and not self._writer.busy)

    def _save(self) -> None:
        loop = self._loop
        self._refuse_diverged()
        loop.share_buffers()
        place = loop.capture()
        tables = shards.tables_in(self._state)
        draft = shards.write(tables, loop.peers, self._writer, loop.step) if tables else None
        if self._writer and (draft or not tables):
            state, rest = read_state(self._state), snapshot(place, "the loader").result()
            described = {name: table.describe() for name, table in tables.items()}
            self._writer.submit(lambda: format.contents(state(), rest, described), loop.step, draft)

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

    def _after_update(self) -> None:
        if self._updated_step is None:
            self._hook.remove()
            raise RuntimeError(
                "with checkpoints, the outer loop must be `for epoch in loader.epochs(count)`. "
                "Any other loop would count its epochs from 0 again after a resume."
            )
        super()._after_update()


def read_state(state: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
    """Start copying the state as it is now. The function returned waits for the copy."""
    copies = {
        name: snapshot(item if isinstance(item, dict) else item.state_dict(), name)
        for name, item in state.items()
    }
    return lambda: {name: copy.result() for name, copy in copies.items()}
