"""The step in hand, and the gate before its update."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from torch import nn
from torch.optim import Optimizer

from paceline.job.seams import StepParticipant


class Phase(Enum):
    IDLE = auto()
    """The script has no batch, or is done with the last."""
    DRAWN = auto()
    """It has a batch, and the weights are still those of the step before."""
    UPDATING = auto()
    UPDATED = auto()
    """An optimiser has stepped. Its schedule, or another optimiser, may be yet to."""


class Step(StepParticipant):
    """The one record of how far a step has come. Only the model's optimisers count."""

    def __init__(self, model: nn.Module) -> None:
        self.number = 0
        self.phase = Phase.IDLE
        self.was_accumulating = False
        """Whether gradients were waiting as the batch in hand was drawn."""
        self.updates = 0
        """Those that have begun, in all steps."""
        self.accumulated = Counter[int]()
        """How many updates have taken each number of batches."""
        self.lock = threading.RLock()
        """While another thread holds it, no update begins."""
        self.gate: Callable[[], None] | None = None
        """Called before an update begins. It raises unless the sum of the gradients is whole."""
        self._model = model
        self._optimisers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_updated = 0

    @property
    def is_accumulating(self) -> bool:
        """Whether gradients may be waiting for an update."""
        return bool(self._optimisers) and self._last_updated != self.number

    @property
    def waiting_batches(self) -> int:
        return self.number - self._last_updated

    def expect(self, optimiser: Optimizer) -> None:
        self._optimisers.add(optimiser)

    def is_by(self, optimiser: Optimizer) -> bool:
        """Whether it is one of the model's."""
        if optimiser not in self._optimisers:
            own = set(self._model.parameters())
            if any(p in own for group in optimiser.param_groups for p in group["params"]):
                self.expect(optimiser)
        return optimiser in self._optimisers

    def begin_run(self) -> None:
        self._last_updated = self.number

    def draw(self) -> None:
        self.was_accumulating = self.is_accumulating
        self.number += 1
        self.phase = Phase.DRAWN

    def before_update(self, optimiser: Optimizer) -> None:
        """No update follows an exchange that failed, so a survivor has nothing to undo."""
        if self.is_by(optimiser):
            if self.gate:
                self.gate()
            with self.lock:
                self.phase, self.updates = Phase.UPDATING, self.updates + 1

    def after_update(self, optimiser: Optimizer) -> None:
        if optimiser in self._optimisers:
            if self.waiting_batches:
                self.accumulated[self.waiting_batches] += 1
            self.phase, self._last_updated = Phase.UPDATED, self.number

    def between_steps(self) -> None:
        self.phase = Phase.IDLE
