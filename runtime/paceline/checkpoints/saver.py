"""When to save, and stopping together on SIGTERM.

A save happens only between two steps, after the optimiser has used all gradients, so parameters,
optimiser and the place in the data always belong together.
"""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.reporting import process
from paceline.reporting.log import logger
from paceline.seams import Request, StepParticipant
from paceline.training.loop import Loop
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE


class Saver(StepParticipant, ABC):
    """Saves when it is time, and when a rank is told to stop. A subclass says how."""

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
        self._sigterm = _Sigterm()
        self._saved_at, self._saved_step = time.monotonic(), loop.step
        self._updated_step: int | None = None
        """The last step in which an optimiser used the model's gradients."""
        self._hook = register_optimizer_step_post_hook(self._after_step_of)

    @property
    def accumulating(self) -> bool:
        return bool(self._optimisers) and self._updated_step != self._loop.step

    def begin_run(self) -> None:
        self._hook.remove()  # Or it is gone already, if this is a second run.
        self._hook = register_optimizer_step_post_hook(self._after_step_of)
        self._updated_step = self._loop.step
        self._sigterm.catch()

    def request(self) -> Request:
        if self._sigterm.came:
            return Request.STOP
        due = time.monotonic() - self._saved_at >= self._every_seconds
        return Request.SAVE if due and self._keeps_time() else Request.NONE

    def before_step(self, request: Request) -> None:
        step = self._loop.step
        self._pending |= request
        if not self._loop.can_be_resumed:
            return
        if self._every_steps and step // self._every_steps > self._saved_step // self._every_steps:
            self._pending |= Request.SAVE
        if not self._pending or self.accumulating:
            return
        if Request.STOP in self._pending:
            self._stop()
        self._pending = Request.NONE
        self._save_once()

    def leave_run(self) -> None:
        self._hook.remove()
        self._sigterm.release()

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
            self._save()
            self._mark_saved()

    def _mark_saved(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self._loop.step

    def _stop(self) -> None:
        step, first = self._loop.step, self._loop.peers.rank == 0
        self._save_once()
        self._settle()
        if first and self._progress.saved_step == step:
            logger.info("stopping on SIGTERM: step %d is saved", step)
        elif first:
            logger.error("stopping on SIGTERM, but step %d could not be saved", step)
        process.mark_interrupted()
        self._loop.peers.gather(None)  # No rank exits before all have written their summary.
        raise SystemExit(INTERRUPTED_EXIT_CODE)

    def _after_step_of(self, optimiser: Optimizer, *_: Any) -> None:
        if not any(optimiser is known for known in self._optimisers):
            own = {id(parameter) for parameter in self._loop.model.parameters()}
            if not any(id(p) in own for group in optimiser.param_groups for p in group["params"]):
                return
            self._optimisers.append(optimiser)
            self._meet(optimiser)
        self._after_update(optimiser)

    def _meet(self, optimiser: Optimizer) -> None:
        """The script has not named this optimiser, but it trains the model."""

    def _after_update(self, optimiser: Optimizer) -> None:
        self._updated_step = self._loop.step


class _Sigterm:
    def __init__(self) -> None:
        self.came = False
        self._pid = os.getpid()
        self._previous_handler: Any = None

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGTERM, self._handle)
        else:
            logger.warning("training is not on the main thread, so SIGTERM will not cause a save")

    def release(self) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)
            self._previous_handler = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.came = True
        else:  # A forked child inherits the handler, and its parent must be able to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
