"""One pass over the queue: records in, decisions out, the clock passed in.

Every start is booked in the ledger before it is yielded, so no node is overbooked and no gang
starts in part. The caller may act on each decision before asking for the next.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from paceline_scheduler.model.records import Claim, Gang
from paceline_scheduler.placement.ledger import Ledger, Room
from paceline_scheduler.placement.search import Placement, place
from paceline_scheduler.queue import moves, reclaim
from paceline_scheduler.queue.ordering import Policy, Shares, in_order, remaining, standing

PREEMPTED, YIELDED, MOVED, INCOMPLETE = "Preempted", "Yielded", "Moved", "Incomplete"
# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
# Lengths are predictions: a backfilled gang must look as if it ends well in time.
_BACKFILL_MARGIN = 1.2


@dataclass(frozen=True)
class Start:
    gang: Gang
    placement: Placement
    """For a gang that is already released in part, only its unplanned workers."""


@dataclass(frozen=True)
class Evict:
    gang: Gang
    reason: str
    message: str


@dataclass(frozen=True)
class Wait:
    gang: Gang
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
    claims: tuple[Claim, ...]
    seconds: float
    """Until the room is expected to be free."""


class Cycle:
    """`ledger` has every pod booked. `leaving` are the claims that will soon be given up."""

    def __init__(
        self,
        ledger: Ledger,
        gangs: Sequence[Gang],
        policy: Policy,
        now: float,
        leaving: Iterable[Claim] = (),
    ) -> None:
        self._ledger, self._policy, self._now = ledger, policy, now
        self._waiting = [gang for gang in gangs if gang.released_at is None]
        self._running = [g for g in gangs if g.released_at is not None and not g.leaving]
        self._leaving = [*leaving, *(claim for g in gangs if g.leaving for claim in g.claims)]
        self._reservations: list[_Reservation] = []
        self._room: dict[Hashable, int] = {}
        self._nowhere: dict[tuple[Hashable, int], bool] = {}

    def decide(self, *, move: bool = True) -> Iterator[Decision]:
        for gang in list(self._running):
            yield from self._repair(gang)
        shares = Shares(self._ledger, list(self._running))
        blocked: list[Gang] = []
        leaving = len(self._leaving)
        for gang in in_order(self._waiting, shares, self._policy):
            if gang.workload.too_small and self._fits_nowhere(gang):
                # Better to try again, and fail with a reason, than to wait for ever.
                gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
            if placement := self._fit(gang):
                shares.add(gang.namespace, self._start(gang, placement))
                yield Start(gang, placement)
                continue
            if self._fits_nowhere(gang):
                yield Wait(gang, len(blocked), fits_nowhere=True)
                continue
            yield from self._make_room(gang, len(blocked))
            blocked.append(gang)
        if move and len(self._leaving) == leaving:  # nobody was evicted just now
            yield from self._move(blocked)
        self._ledger.release(claim for each in self._reservations for claim in each.claims)

    def _start(self, gang: Gang, placement: Placement) -> tuple[Claim, ...]:
        claims = placement.claims(gang)
        self._ledger.book(claims)
        # Those behind it in this cycle may wait for it to end, but not evict it.
        self._running.append(replace(gang, claims=claims, released_at=self._now, protected=True))
        self._room.clear()
        return claims

    def _repair(self, gang: Gang) -> Iterator[Decision]:
        """A gang must not hold room with only some of its workers."""
        if gang.unplanned:
            rest = replace(gang, size=gang.unplanned, min_size=gang.unplanned)
            if placement := place(self._ledger, rest, self._ledger.like(gang).values()):
                self._ledger.book(placement.claims(gang))
                whole = replace(gang, claims=gang.claims + placement.claims(gang), protected=True)
                self._running[self._running.index(gang)] = whole
                yield Start(gang, placement)
                return
        limit = self._policy.bind_seconds
        # A time far in the future was not written by us, and must not hold room for ever.
        if gang.unbound_since is not None and abs(self._now - gang.unbound_since) >= limit:
            message = f"because not all of its workers found a node within {limit:.0f} s"
            yield self._evict(gang, INCOMPLETE, message)

    def _fit(self, gang: Gang) -> Placement | None:
        shape = gang.shape
        if self._room.get(shape, gang.min_size) >= gang.min_size:
            if placement := place(self._ledger, gang):
                return placement
            self._room[shape] = Room(self._ledger, gang).workers
        return self._backfill(gang)

    def _backfill(self, gang: Gang) -> Placement | None:
        """Use reserved room, if the gang will be gone before it is needed."""
        left = remaining(gang)
        if left is None or gang.steps_left is None:
            return None
        lendable = [r for r in self._reservations if left * _BACKFILL_MARGIN < r.seconds < math.inf]
        if not lendable:
            return None
        key = (gang.shape, len(lendable), len(self._reservations))
        if self._room.get(key, gang.min_size) < gang.min_size:
            return None
        with self._ledger.without(claim for each in lendable for claim in each.claims):
            self._room[key] = Room(self._ledger, gang).workers
            placement = place(self._ledger, gang)
        if placement is None:
            return None
        seconds = gang.steps_left * placement.prediction.step + self._policy.restart_seconds
        in_time = seconds * _BACKFILL_MARGIN < min(each.seconds for each in lendable)
        return placement if in_time else None

    def _fits_nowhere(self, gang: Gang) -> bool:
        key = (gang.shape, gang.min_size)
        if key not in self._nowhere:
            self._nowhere[key] = not Room(self._emptied, gang).enough
        return self._nowhere[key]

    @cached_property
    def _emptied(self) -> Ledger:
        """The cluster without any gang."""
        held = [claim for gang in self._running for claim in gang.claims]
        held += [claim for each in self._reservations for claim in each.claims]
        with self._ledger.without([*held, *self._leaving]):
            return self._ledger.copy()

    def _make_room(self, gang: Gang, ahead: int) -> Iterator[Decision]:
        if ahead >= _HEAD:
            yield Wait(gang, ahead)
            return
        candidates = reclaim.evictable(gang, self._running, self._policy, self._now)
        victims = None
        if candidates or self._leaving:
            with self._ledger.without(self._leaving):
                victims = reclaim.fewest(self._ledger, gang, candidates)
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
        usable = self._ledger.eligible(gang)
        held = (claim for each in self._reservations if each.seconds for claim in each.claims)
        return not any(claim.node in usable for claim in held)

    def _reserve_as_gangs_end(self, gang: Gang) -> bool:
        ledger = self._ledger
        ends = {other: reclaim.seconds_left(ledger, other) for other in self._running}
        by_end = sorted(ends, key=lambda other: (ends[other], other.released_at, other.name))
        with ledger.without(self._leaving):
            ending = reclaim.first_that_suffice(ledger, gang, by_end)
        if ending:
            self._reserve(gang, ending, max(ends[ending[-1]], 1))
        return bool(ending)

    def _reserve(self, gang: Gang, ending: Sequence[Gang], seconds: float) -> None:
        gone = [*self._leaving, *(claim for other in ending for claim in other.claims)]
        with self._ledger.without(gone):
            placement = place(self._ledger, replace(gang, size=gang.min_size))
        if placement:
            self._reservations.append(_Reservation(placement.claims(gang), seconds))
            self._ledger.book(placement.claims(gang))
            self._room.clear()

    def _evict(self, gang: Gang, reason: str, message: str) -> Evict:
        self._running.remove(gang)
        self._leaving.extend(gang.claims)
        return Evict(gang, reason, message)

    def _move(self, blocked: Sequence[Gang]) -> Iterator[Evict]:
        # A gang that is behind a waiting one would lose its room altogether.
        first = min((standing(gang, self._policy) for gang in blocked), default=(math.inf, 0))
        ahead = (gang for gang in self._running if standing(gang, self._policy) < first)
        if found := moves.find(self._ledger, ahead, self._policy, self._now):
            yield self._evict(found[0], MOVED, found[1])
