"""When to save, and stopping together on SIGTERM.

A save happens only between two steps, after the optimiser has used all gradients, so parameters,
optimiser and the place in the data always belong together.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from paceline.checkpoints.sigterm import Sigterm
from paceline.checkpoints.survival import Survival
from paceline.common.log import logger
from paceline.job.seams import DataPlace, Request, StepParticipant
from paceline.reporting import process
from paceline.training.loop import Loop
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE


class Saver(StepParticipant, ABC):
    """Saves when it is time, when a rank is told to stop, and when one is lost."""

    def __init__(
        self,
        loop: Loop,
        optimisers: Iterable[Optimizer],
        *,
        every_seconds: float,
        every_steps: int | None = None,
    ) -> None:
        self._loop, self._optimisers = loop, list(optimisers)
        self._every_seconds, self._every_steps = every_seconds, every_steps
        self._progress = loop.session.progress
        self._pending = Request.NONE
        self._sigterm = Sigterm()
        self._survival: Survival | None = None
        self.is_saving = False
        self._saved_at, self._saved_step = time.monotonic(), loop.step
        self._updated_step: int | None = None
        """The last step in which an optimiser used the model's gradients."""
        self._follows_updates = True

    @property
    def accumulating(self) -> bool:
        return bool(self._optimisers) and self._updated_step != self._loop.step

    def begin_run(self) -> None:
        self._follows_updates, self._updated_step = True, self._loop.step
        self._sigterm.catch()

    def outlive_peers(self, state: Mapping[str, Any], folder: Path, obstacle: str = "") -> None:
        """Collective. For the rest of this run, save alone if a peer is lost."""
        if self._loop.peers.size > 1:
            self._survival = Survival(self._loop, self, state, folder, obstacle)

    def told_to_stop(self) -> bool:
        return self._sigterm.came_while_stuck()

    def trains(self, optimiser: Optimizer) -> bool:
        if any(optimiser is known for known in self._optimisers):
            return True
        own = {id(parameter) for parameter in self._loop.model.parameters()}
        return any(id(p) in own for group in optimiser.param_groups for p in group["params"])

    def request(self) -> Request:
        if self._sigterm.came:
            return Request.STOP
        due = time.monotonic() - self._saved_at >= self._every_seconds
        return Request.SAVE if due and self._keeps_time() else Request.NONE

    def before_step(self, request: Request) -> None:
        step = self._loop.step
        self._pending |= request & (Request.SAVE | Request.STOP)
        if not self._loop.can_be_resumed:
            return
        if self._every_steps and step // self._every_steps > self._saved_step // self._every_steps:
            self._pending |= Request.SAVE
        if self._pending and not self.accumulating:
            if Request.STOP in self._pending:
                self._stop()
            self._pending = Request.NONE
            self._save_once()
        if self._survival:
            self._survival.before_step(self._saved_step)

    def before_update(self, optimiser: Optimizer) -> None:
        if self._survival and self.trains(optimiser):
            self._survival.before_update()

    def after_update(self, optimiser: Optimizer) -> None:
        if not (self._follows_updates and self.trains(optimiser)):
            return
        if not any(optimiser is known for known in self._optimisers):
            self._optimisers.append(optimiser)
            self._meet(optimiser)
        self._note_update(optimiser)

    def between_steps(self) -> None:
        if self._survival:
            self._survival.between_steps()

    def leave_pass(self) -> None:
        if self._survival:
            self._survival.save_if_peer_is_lost()

    def leave_run(self) -> None:
        survival, self._survival = self._survival, None
        try:
            if not (survival and survival.leave()):
                self._leave_together()
        finally:
            self._follows_updates = False
            self._sigterm.release()

    @abstractmethod
    def draft_alone(self, place: DataPlace, folder: Path) -> Callable[[], None]: ...

    def _leave_together(self) -> None:
        """The run is left, and no peer is known to be lost."""

    @abstractmethod
    def _save(self) -> None:
        """Collective. It may return before the disk has it."""

    def _settle(self) -> None:
        """Collective. Wait until the disk has the last save or has refused it."""
        self._progress.saved_step = self._loop.peers.from_first(self._progress.saved_step)

    def _keeps_time(self) -> bool:
        """Whether this rank may ask for a periodic save now."""
        return self._loop.peers.rank == 0

    def _save_once(self) -> None:
        if self._loop.step != self._saved_step:
            self.is_saving = True
            self._save()
            self.is_saving = False
            self._mark_saved()

    def _mark_saved(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self._loop.step

    def _stop(self) -> None:
        step, first = self._loop.step, self._loop.peers.rank == 0
        self._save_once()
        self.is_saving = True
        self._settle()
        if first and self._progress.saved_step == step:
            logger.info("stopping on SIGTERM: step %d is saved", step)
        elif first:
            logger.error("stopping on SIGTERM, but step %d could not be saved", step)
        process.mark_interrupted()
        self._loop.peers.gather(None)  # No rank exits before all have written their summary.
        raise SystemExit(INTERRUPTED_EXIT_CODE)

    def _meet(self, optimiser: Optimizer) -> None:
        """The script has not named this optimiser, but it trains the model."""

    def _note_update(self, optimiser: Optimizer) -> None:
        self._updated_step = self._loop.step
