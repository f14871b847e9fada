"""Going back to the last whole step, from wherever in a later one a rank was stopped.

On a GPU the host runs ahead, and the optimiser's kernels wait behind the sum that is stuck. The
step to go back to is then the last whose update the device has done.
"""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

from paceline.checkpoints import census
from paceline.checkpoints.census import Census
from paceline.checkpoints.moments import Contents, Moment
from paceline.common.log import logger
from paceline.compat import internals
from paceline.hardware import devices
from paceline.job.seams import DataPlace
from paceline.sampling import randomness
from paceline.training.loop import Loop

_KEPT = 3
"""Enough to show what a step usually changes."""


class NoWholeStepError(Exception):
    """Its text says why."""


@dataclass
class Point:
    """Between two steps."""

    census: Census
    step: int
    position: int
    random: randomness.State
    moment: Moment
    versions: dict[str, int]
    """For each module beside the model, how often its parameters were changed."""
    at: devices.Mark
    updates: list[devices.Mark] = field(default_factory=list)
    """Where each optimiser's step after it begins."""
    was_intact: bool = True
    """Until the first of those."""

    def holds(self) -> bool:
        """Whether the large tensors are now as they were here."""
        if not self.at.reached():
            return False
        if self.updates:
            return self.was_intact and not self.updates[0].reached()
        return self.moment.is_intact()


class Rewinding:
    def __init__(self, loop: Loop, state: Mapping[str, Any]) -> None:
        self._loop, self._state, self._contents = loop, state, Contents(state)
        self.device = devices.of(next(loop.model.parameters()).device)
        self.lock = threading.RLock()
        """While another thread holds it, no optimiser steps."""
        self._points: deque[Point] = deque()
        self.census: Census | None = None
        self.has_gone_back = False
        """Then training must not go on in this process."""

    def take_census(self) -> None:
        """Collective."""
        self._contents = Contents(self._state)
        self.census = census.take(self._loop, self._contents, self.census)

    def note_point(self) -> None:
        with self.lock:
            if self._points and not self._points[-1].updates:
                self._points.pop()
            self._points.append(self._point_here())
            while len(self._points) > _KEPT and self._points[1].at.reached():
                self._points.popleft()

    def note_update(self) -> None:
        with self.lock:
            if self._points:
                last = self._points[-1]
                last.was_intact &= bool(last.updates) or last.moment.is_intact()
                last.updates.append(self.device.mark())

    def choose(self, *, updated: bool) -> Point:
        """`updated` is whether the step in hand, or else the last, has had its update."""
        if held := next((point for point in self._points if point.holds()), None):
            return held
        if updated and self._points and self._is_still():
            here = self._point_here()
            if self._has_done_the_usual(here):
                return here
        raise NoWholeStepError("this rank was stopped in the middle of an update")

    def go_to(self, point: Point) -> DataPlace:
        heard = point.census
        if name := min(heard.only_first_rank_has, default=None):
            raise NoWholeStepError(f"only rank 0 keeps {name!r} up to date")
        if heard.first_ranks_own:
            logger.warning(
                "rank 0's %s is not this rank's, and is saved as it was at step %d",
                *(
                    ", ".join(
                        ".".join(map(str, path)) for path in islice(heard.first_ranks_own, 5)
                    ),
                ),
                heard.place["step"],
            )
        self.has_gone_back = True
        point.moment.put_back(heard.first_ranks_own)
        return heard.place_at(point.step, point.position, point.random)

    def _point_here(self) -> Point:
        loop, modules = self._loop, self._contents.modules.items()
        assert self.census is not None
        return Point(
            self.census,
            loop.step,
            loop.position,
            randomness.capture(randomness.generators_of(loop.loader)),
            Moment(self._contents, device_is_async=self.device.is_async),
            {n: internals.changes(module) for n, module in modules if module is not loop.model},
            self.device.mark(),
        )

    def _is_still(self) -> bool:
        """In the census's pass, and with no work left in the device's queue."""
        loop, heard = self._loop, self._points[-1].census
        same_pass = (loop.passes, loop.epoch) == (heard.passes, heard.place["epoch"])
        return same_pass and self.device.settles(1.0)

    def _has_done_the_usual(self, here: Point) -> bool:
        """Whether all that changed in each of the last steps has changed in this one too."""
        *earlier, own = (_changes(*pair) for pair in pairwise([*self._points, here]))
        trained = [n for n, m in self._contents.modules.items() if m is not self._loop.model]
        # A module that is updated through `data` leaves no trace, so it cannot be told from none.
        return bool(earlier) and own >= set.intersection(*earlier) | {(name,) for name in trained}


def _changes(before: Point, after: Point) -> set[tuple[Any, ...]]:
    old, new = before.moment.values(), after.moment.values()
    found = {path for path in new if path not in old or census.differ(old[path], new[path])}
    found |= {(name,) for name in after.versions if after.versions[name] != before.versions[name]}
    return found | {("update", number) for number in range(len(before.updates))}
