"""One pass over the queue: records in, decisions out, the clock passed in.

A cycle books each start in a ledger of its own, so no node is overbooked and no gang starts in
part. Room is counted once for each shape of gang, so a gang that cannot start costs a look-up.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from paceline_scheduler.model.records import Booking, Gang, RunningGang, WaitingGang
from paceline_scheduler.placement.ledger import Ledger, Room
from paceline_scheduler.placement.search import Placement, place
from paceline_scheduler.queue import moves, reclaim
from paceline_scheduler.queue.ordering import FairShares, Policy, in_order, remaining, standing
from paceline_scheduler.queue.shapes import Shapes
from paceline_scheduler.queue.snapshot import Snapshot

PREEMPTED, YIELDED, MOVED, INCOMPLETE = "Preempted", "Yielded", "Moved", "Incomplete"
# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
# Lengths are predictions: a backfilled gang must look as if it ends well in time.
_BACKFILL_MARGIN = 1.2
# A start looks at every node. After this many looks the snapshot is old, and a new cycle goes on.
_NODES_A_CYCLE = 500_000


@dataclass(frozen=True)
class Start:
    """Release a gang's pods to these nodes."""

    gang: Gang
    placement: Placement
    """For a gang that is already released in part, only its unplanned workers."""


@dataclass(frozen=True)
class Evict:
    """Evict all of a gang's pods."""

    gang: RunningGang
    reason: str
    message: str


@dataclass(frozen=True)
class Wait:
    """Leave a gang in the queue, behind `ahead` others."""

    gang: WaitingGang
    ahead: int
    clearing: bool = False
    """Other gangs are leaving, or were evicted, to make room."""
    reserved: bool = False
    """Room is kept for it as other gangs end."""
    fits_nowhere: bool = False
    """It would not fit even if every other gang ended."""


Decision = Start | Evict | Wait


@dataclass(frozen=True)
class _Reservation:
    """Room that is kept for a waiting gang, until the cycle ends."""

    bookings: tuple[Booking, ...]
    seconds: float
    """Until the room is expected to be free."""


class Cycle:
    """Decides once on one snapshot. Afterwards `ledger` has the gangs that start booked too."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self.ledger = Ledger(snapshot.nodes, snapshot.survey, snapshot.bookings)
        self._policy, self._now, self._waiting = policy, snapshot.now, snapshot.waiting
        self._running = [gang for gang in snapshot.running if not gang.leaving]
        self._leaving = [
            *snapshot.terminating,
            *(booking for gang in snapshot.running if gang.leaving for booking in gang.bookings),
        ]
        self._reservations: list[_Reservation] = []
        self._shapes = Shapes(snapshot.bookings)
        self._room: dict[Hashable, int] = {}
        """By shape, the most workers that may fit. Room only shrinks during a cycle."""
        self._nowhere: dict[tuple[Hashable, int], bool] = {}

    def decide(self, *, move: bool = True) -> list[Decision]:
        decisions = list(self._decisions(move))
        self.ledger.release(booking for each in self._reservations for booking in each.bookings)
        self._reservations.clear()
        return decisions

    def shape(self, gang: Gang) -> Hashable:
        """Equal for gangs of which the same number of workers fit."""
        return self._shapes.of(gang)

    def _decisions(self, move: bool) -> Iterator[Decision]:
        for running in list(self._running):
            yield from self._repair(running)
        shares = FairShares(self.ledger, list(self._running))
        blocked: list[Gang] = []
        leaving, looks = len(self._leaving), 0
        for gang in in_order(self._waiting, shares, self._policy):
            if gang.workload.too_small and self._fits_nowhere(gang):
                # Better to try again, and fail with a reason, than to wait for ever.
                gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
            if placement := self._fit(gang):
                shares.add(gang.namespace, self._start(gang, placement))
                yield Start(gang, placement)
                if (looks := looks + len(self.ledger.hosts)) >= _NODES_A_CYCLE:
                    return
                continue
            if self._fits_nowhere(gang):
                yield Wait(gang, len(blocked), fits_nowhere=True)
                continue
            yield from self._make_room(gang, len(blocked))
            blocked.append(gang)
        if move and len(self._leaving) == leaving:  # nobody was evicted just now
            yield from self._move(blocked)

    def _book(self, bookings: Sequence[Booking]) -> None:
        self.ledger.book(bookings)
        self._shapes.add(bookings)

    def _start(self, gang: Gang, placement: Placement) -> tuple[Booking, ...]:
        bookings = placement.bookings(gang)
        self._book(bookings)
        # Those behind it in this cycle may wait for it to end, but not evict it.
        self._running.append(replace(gang.running(bookings, self._now), protected=True))
        return bookings

    def _repair(self, gang: RunningGang) -> Iterator[Decision]:
        """A gang must not hold room with only some of its workers."""
        if gang.unplanned:
            rest = replace(gang, size=gang.unplanned, min_size=gang.unplanned)
            if placement := place(self.ledger, rest, self.ledger.like(gang).values()):
                self._book(placement.bookings(gang))
                whole = replace(
                    gang, bookings=gang.bookings + placement.bookings(gang), protected=True
                )
                self._running[self._running.index(gang)] = whole
                yield Start(gang, placement)
                return
        limit = self._policy.bind_seconds
        # A time far in the future was not written by us, and must not hold room for ever.
        if gang.unbound_since is not None and abs(self._now - gang.unbound_since) >= limit:
            message = f"because not all of its workers found a node within {limit:.0f} s"
            yield self._evict(gang, INCOMPLETE, message)

    def _fit(self, gang: Gang) -> Placement | None:
        if not self._room or self._room.get(self.shape(gang), math.inf) >= gang.min_size:
            if placement := place(self.ledger, gang):
                return placement
            self._room[self.shape(gang)] = Room(self.ledger, gang).workers
        return self._backfill(gang)

    def _backfill(self, gang: Gang) -> Placement | None:
        """Use reserved room, if the gang will be gone before it is needed."""
        left = remaining(gang)
        if left is None or gang.steps_left is None:
            return None
        lendable = [r for r in self._reservations if left * _BACKFILL_MARGIN < r.seconds < math.inf]
        if not lendable:
            return None
        key = (self.shape(gang), len(lendable), len(self._reservations))
        if self._room.get(key, gang.min_size) < gang.min_size:
            return None
        with self.ledger.without(booking for each in lendable for booking in each.bookings):
            self._room[key] = Room(self.ledger, gang).workers
            placement = place(self.ledger, gang)
        if placement is None:
            return None
        seconds = gang.steps_left * placement.prediction.step + self._policy.restart_seconds
        in_time = seconds * _BACKFILL_MARGIN < min(each.seconds for each in lendable)
        return placement if in_time else None

    def _fits_nowhere(self, gang: Gang) -> bool:
        key = (self.shape(gang), gang.min_size)
        if key not in self._nowhere:
            self._nowhere[key] = not self.emptied.could_hold(gang)
        return self._nowhere[key]

    @cached_property
    def emptied(self) -> Ledger:
        """The cluster without any gang."""
        held = [booking for gang in self._running for booking in gang.bookings]
        held += [booking for each in self._reservations for booking in each.bookings]
        with self.ledger.without([*held, *self._leaving]):
            return self.ledger.copy()

    def _make_room(self, gang: WaitingGang, ahead: int) -> Iterator[Decision]:
        if ahead >= _HEAD:
            yield Wait(gang, ahead)
            return
        candidates = reclaim.evictable(gang, self._running, self._policy, self._now)
        victims = None
        if candidates or self._leaving:
            with self.ledger.without(self._leaving):
                victims = reclaim.fewest(self.ledger, gang, candidates)
        if victims is not None:
            for victim in victims:
                lesser = victim.priority < gang.priority
                reason, why = (
                    (PREEMPTED, "has a higher priority") if lesser else (YIELDED, "is much shorter")
                )
                yield self._evict(victim, reason, f"to make room for a gang that {why}")
            self._reserve(gang, [], 0)
            yield Wait(gang, ahead, clearing=True)
        elif self._may_reserve(gang) and self._reserve_as_gangs_end(gang):
            yield Wait(gang, ahead, reserved=True)
        else:
            yield Wait(gang, ahead)

    def _may_reserve(self, gang: Gang) -> bool:
        """One gang waits in this way for each set of nodes: more would only idle them."""
        usable = self.ledger.eligible(gang)
        held = (booking for each in self._reservations if each.seconds for booking in each.bookings)
        return not any(booking.node in usable for booking in held)

    def _reserve_as_gangs_end(self, gang: Gang) -> bool:
        ledger = self.ledger
        ends = {other: reclaim.seconds_left(ledger, other) for other in self._running}
        by_end = sorted(ends, key=lambda other: (ends[other], other.released_at, other.name))
        with ledger.without(self._leaving):
            ending = reclaim.first_that_suffice(ledger, gang, by_end)
        if ending:
            self._reserve(gang, ending, max(ends[ending[-1]], 1))
        return bool(ending)

    def _reserve(self, gang: Gang, ending: Sequence[RunningGang], seconds: float) -> None:
        gone = [*self._leaving, *(booking for other in ending for booking in other.bookings)]
        with self.ledger.without(gone):
            placement = place(self.ledger, replace(gang, size=gang.min_size))
        if placement:
            self._reservations.append(_Reservation(placement.bookings(gang), seconds))
            self._book(placement.bookings(gang))

    def _evict(self, gang: RunningGang, reason: str, message: str) -> Evict:
        self._running.remove(gang)
        self._leaving.extend(gang.bookings)
        return Evict(gang, reason, message)

    def _move(self, blocked: Sequence[Gang]) -> Iterator[Evict]:
        # A gang that is behind a waiting one would lose its room altogether.
        first = min((standing(gang, self._policy) for gang in blocked), default=(math.inf, 0))
        ahead = (gang for gang in self._running if standing(gang, self._policy) < first)
        if found := moves.find(self.ledger, ahead, self._policy, self._now):
            yield self._evict(found[0], MOVED, found[1])
