"""A cheap forecast of starts: the queue in its present order, served as gangs end.

It leaves out the auction, evictions and moves, which only real cycles show.
"""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.placement.room import Room
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue import progress, victims
from paceline_scheduler.queue.decisions import Wait
from paceline_scheduler.queue.occupancy import Occupancy

# The forecast ends after it has looked at so many nodes, about a fifth of a second's work.
_LOOKS = 400_000
_Head = tuple[int, Gang]
"""With its place in the queue."""


def starts(occupancy: Occupancy, waits: Sequence[Wait]) -> Iterator[tuple[str, float]]:
    """Gangs' names and the seconds until they start."""
    return _Forecast(occupancy).play(waits)


class _Forecast:
    def __init__(self, occupancy: Occupancy) -> None:
        self._quotas, self._restart = occupancy.quotas.copy(), occupancy.policy.restart_seconds
        self._ledger = self._quotas.ledger
        self._ledger.release(occupancy.leaving)
        self._shares, self._shape = occupancy.shares_under(self._quotas), occupancy.shape
        self._ends: list[tuple[float, str, RunningGang]] = []
        for gang in occupancy.running:
            self._will_end(gang, progress.seconds_left(self._ledger, gang))
        self._queues: dict[Hashable, deque[_Head]] = {}
        """Gangs that would start one after the other: of one owner, shape and size."""
        self._now = self._reserved_until = 0.0
        self._looks = 0

    def play(self, waits: Sequence[Wait]) -> Iterator[tuple[str, float]]:
        for place, wait in enumerate(waits):
            gang = wait.gang
            if wait.clearing:
                if placement := self._quotas.place(gang):
                    self._start(gang, placement, self._restart)
                yield gang.name, self._restart
                continue
            if gang.models is not None:  # the limit will leave it other models later
                gang = replace(gang, models=None)
            kind = self._shares.owner(gang.namespace), self._shape(gang), gang.min_size
            self._queues.setdefault(kind, deque()).append((place, gang))
        while self._queues and self._ends and self._looks < _LOOKS:
            self._now, _, ended = heapq.heappop(self._ends)
            self._ledger.release(ended.bookings)
            self._quotas.remove(ended.bookings)
            self._shares.add(ended.namespace, ended.bookings, -1)
            yield from self._serve()

    def _serve(self) -> Iterator[tuple[str, float]]:
        untried = set(self._queues)
        while untried and self._looks < _LOOKS:
            for kind in sorted(untried, key=lambda kind: self._standing(*self._queues[kind][0])):
                gang = self._queues[kind][0][1]
                if (at := self._admit(gang)) is None:
                    untried.remove(kind)
                    continue
                yield gang.name, at
                self._queues[kind].popleft()
                if not self._queues[kind]:
                    del self._queues[kind]
                    untried.remove(kind)
                break

    def _standing(self, place: int, gang: Gang) -> tuple[bool, int, float, int]:
        unused = self._quotas.unused(self._quotas.team(gang.namespace))
        borrows = not 0 < gang.gpus(gang.min_size) <= max(unused.values(), default=0)
        return borrows, -gang.priority, self._shares.of(gang.namespace), place

    def _admit(self, gang: Gang) -> float | None:
        """Start it now, or reserve room as a cycle would. Returns when it starts."""
        self._looks += len(self._ledger.hosts)
        if Room(self._ledger, gang).enough and (placement := self._quotas.place(gang)):
            self._start(gang, placement, self._now)
            return self._now
        if self._now < self._reserved_until or not self._quotas.within_limit(gang):
            return None
        self._looks += len(self._ends)
        ends = sorted(self._ends)
        ending = victims.first_that_suffice(self._ledger, gang, [each for _, _, each in ends])
        if not ending:
            return None
        with self._ledger.without(victims.bookings_of(ending)):
            placement = self._quotas.place(gang.smallest())
        if placement is None:
            return None
        self._reserved_until = next(at for at, _, each in ends if each is ending[-1])
        self._start(gang, placement, self._reserved_until)
        return self._reserved_until

    def _start(self, gang: Gang, placement: Placement, at: float) -> None:
        running = gang.running(bookings := placement.bookings(gang), at)
        self._ledger.book(bookings)
        self._quotas.add(bookings)
        self._shares.add(gang.namespace, bookings)
        seconds = progress.seconds_at(gang, placement.prediction.step)
        self._will_end(running, at + self._restart + seconds)

    def _will_end(self, gang: RunningGang, at: float) -> None:
        if at < math.inf:
            heapq.heappush(self._ends, (at, gang.name, gang))
