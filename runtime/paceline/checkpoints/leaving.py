"""Whether a script that has left its loop early has left a state that can be saved.

Python tells a loop nothing of why it is closed: by `break`, or by an error in the middle of a step.
So the step in hand is compared with those before it, by how often each optimiser and each schedule
moved in it.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.compat import internals
from paceline.job.seams import DataPlace
from paceline.training.loop import Loop

_Moves = Counter[tuple[str, int]]


class Leaving:
    """No method is collective."""

    def __init__(self, loop: Loop, state: Mapping[str, Any]) -> None:
        self._loop = loop
        self._schedules = [item for item in state.values() if isinstance(item, LRScheduler)]
        self._updates: _Moves = Counter()
        self._before: _Moves = Counter()
        self._usual: set[frozenset[Any]] = set()
        self._was_accumulating = False
        self._place: DataPlace | None = None
        self._versions: list[int] = []

    def before_update(self, optimiser: Optimizer) -> None:
        """A closure that is run many times begins only one update."""
        self._updates["begun", id(optimiser)] = self._updates["done", id(optimiser)] + 1

    def after_update(self, optimiser: Optimizer) -> None:
        self._updates["done", id(optimiser)] += 1

    def before_step(self, *, accumulating: bool) -> None:
        self._before, self._was_accumulating = self._moves(), accumulating

    def after_step(self) -> None:
        self._usual.add(frozenset((self._moves() - self._before).items()))

    def leave_pass(self, *, accumulating: bool) -> None:
        loop, moved = self._loop, self._moves() - self._before
        self._before, self._versions, self._place = self._moves(), self._versions_now(), None
        if not loop.in_step or (moved and frozenset(moved.items()) in self._usual):
            self._place = None if accumulating else loop.place()
        elif self._updates and not moved and not self._was_accumulating:
            self._place = loop.place_before_step()

    def place(self) -> DataPlace | None:
        """Where a later run should go on, if the state is that of a point between two steps."""
        if self._place is None or self._versions != self._versions_now():
            return None
        if self._moves() == self._before and self._loop.epoch == self._place["epoch"]:
            return self._place
        # The code that follows the epoch has run.
        return self._place | {"epoch": self._place["epoch"] + 1, "position": 0, "source": None}

    def _moves(self) -> _Moves:
        steps = {("schedule", id(schedule)): schedule.last_epoch for schedule in self._schedules}
        return self._updates + Counter(steps)

    def _versions_now(self) -> list[int]:
        return [internals.version(parameter) for parameter in self._loop.model.parameters()]
