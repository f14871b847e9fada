"""When to save, and stopping together on SIGTERM.

A save happens only between two steps, after the optimiser has used all gradients, so parameters,
optimiser and the place in the data always belong together. Replicas are equal: rank 0 writes.
Only the shards of embedding tables are written by the ranks that hold them.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.checkpoints import format, shards
from paceline.checkpoints.divergence import Divergence
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.snapshot import snapshot
from paceline.checkpoints.writer import Writer, describe_usable
from paceline.reporting import process
from paceline.reporting.log import logger
from paceline.seams import Request, StepParticipant
from paceline.training.loop import Loop
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE


class Checkpointer(StepParticipant):
    """Saves when it is time, when a rank is told to stop, and after the last epoch."""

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
        self._loop, self._state, self._writer = loop, state, writer
        self._every_seconds, self._every_steps = every_seconds, every_steps
        self._progress = loop.session.progress
        self._pending = Request.NONE
        self._terminated = False
        self._pid = os.getpid()
        self._previous_handler: Any = None
        self._saved_at, self._saved_step = time.monotonic(), loop.step
        self._optimisers = [item for item in state.values() if isinstance(item, Optimizer)]
        self._updated_step: int | None = None
        """The last step in which an optimiser used the model's gradients."""
        self._started = False
        self._first_step, self._divergence = loop.step, Divergence(state)
        self._hook = register_optimizer_step_post_hook(self._after_update)

    def begin_epochs(self) -> None:
        self._hook.remove()  # Or it is gone already, if this is a second call of `epochs`.
        self._hook = register_optimizer_step_post_hook(self._after_update)
        self._started, self._updated_step = True, self._loop.step
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        else:
            logger.warning("training is not on the main thread, so SIGTERM will not cause a save")

    def request(self) -> Request:
        if self._terminated:
            return Request.STOP
        due = time.monotonic() - self._saved_at >= self._every_seconds
        return Request.SAVE if due and self._writer and not self._writer.busy else Request.NONE

    def before_step(self, request: Request) -> None:
        step = self._loop.step
        self._pending |= request
        if not self._loop.can_be_resumed:
            return
        if self._writer and self._writer.superseded:
            raise self._writer.superseded
        if self._every_steps and step // self._every_steps > self._saved_step // self._every_steps:
            self._pending |= Request.SAVE
        accumulating = self._optimisers and self._updated_step != step
        if not self._pending or accumulating:
            return
        if Request.STOP in self._pending:
            self._stop()
        self._pending = Request.NONE
        self._save(in_pass=True)

    def end_epochs(self) -> None:
        self._save(in_pass=False)
        self._settle()
        if self._saved_step != self._first_step and self._progress.saved_step != self._loop.step:
            raise CheckpointError(self._loop.peers.from_first(self._writer and self._writer.told()))

    def leave_epochs(self) -> None:
        self._hook.remove()
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)
            self._previous_handler = None

    def _save(self, *, in_pass: bool) -> None:
        loop = self._loop
        if loop.step == self._saved_step:
            return
        self._refuse_diverged()
        loop.share_buffers()
        place = loop.capture(in_pass=in_pass)
        tables = shards.tables_in(self._state)
        draft = shards.write(tables, loop.peers, self._writer, loop.step) if tables else None
        if self._writer and (draft or not tables):
            state, rest = read_state(self._state), snapshot(place, "the loader").result()
            described = {name: table.describe() for name, table in tables.items()}
            self._writer.submit(lambda: format.contents(state(), rest, described), loop.step, draft)
        self._saved_at, self._saved_step = time.monotonic(), loop.step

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
        """Wait until the disk has the last save or has refused it, and tell every rank which."""
        if self._writer:
            self._writer.wait()
            if self._writer.superseded:
                raise self._writer.superseded
        self._progress.saved_step = self._loop.peers.from_first(self._progress.saved_step)

    def _stop(self) -> None:
        step = self._loop.step
        self._save(in_pass=True)
        self._settle()
        if self._writer and self._progress.saved_step == step:
            logger.info("stopping on SIGTERM: step %d is saved", step)
        elif self._writer:
            logger.error("stopping on SIGTERM, but step %d could not be saved", step)
        process.mark_interrupted()
        self._loop.peers.gather(None)  # No rank exits before all have written their summary.
        raise SystemExit(INTERRUPTED_EXIT_CODE)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._terminated = True
        else:  # A forked child inherits the handler, and its parent must be able to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _after_update(self, optimiser: Optimizer, *_: Any) -> None:
        if not any(optimiser is known for known in self._optimisers):
            if not self._trains_the_model(optimiser):
                return
            self._optimisers.append(optimiser)
            if self._writer and len(self._optimisers) == 1:
                logger.warning(
                    "the optimiser is not in the state given to paceline.checkpoint, so a resume "
                    'will lose its momentum. Pass {"optimizer": optimizer}.'
                )
        if not self._started:
            self._hook.remove()
            raise RuntimeError(
                "with checkpoints, the outer loop must be `for epoch in loader.epochs(count)`. "
                "Any other loop would count its epochs from 0 again after a resume."
            )
        self._updated_step = self._loop.step

    def _trains_the_model(self, optimiser: Optimizer) -> bool:
        own = {id(parameter) for parameter in self._loop.model.parameters()}
        return any(id(p) in own for group in optimiser.param_groups for p in group["params"])


def read_state(state: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
    """Start copying the state as it is now. The function returned waits for the copy."""
    copies = {
        name: snapshot(item if isinstance(item, dict) else item.state_dict(), name)
        for name, item in state.items()
    }
    return lambda: {name: copy.result() for name, copy in copies.items()}
