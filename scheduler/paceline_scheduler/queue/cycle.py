"""One pass over the queue: records in, decisions out, the clock passed in.

A cycle books each start in a ledger of its own, so no node is overbooked and no gang starts in
part. Room is counted once for each shape of gang, so a gang that cannot start costs a look-up.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from paceline_scheduler.model.records import Booking, Gang, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.placement.gangs import is_simple, place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.room import Room, has_room
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.placement.sharding import with_room_for_state
from paceline_scheduler.queue import auction, moves, reclaim
from paceline_scheduler.queue.decisions import (
    INCOMPLETE,
    MOVED,
    PREEMPTED,
    YIELDED,
    Decision,
    Evict,
    Preempt,
    Start,
    Wait,
)
from paceline_scheduler.queue.ordering import FairShares, Policy, in_order, remaining, standing
from paceline_scheduler.queue.reclaim import Tenant, bookings_of
from paceline_scheduler.queue.shapes import Shapes
from paceline_scheduler.queue.snapshot import Snapshot

# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
# As many gangs with roles or topology rules are examined for whether any room would serve them.
_EXAMINED = 2 * _HEAD
# Lengths are predictions: a backfilled gang must look as if it ends well in time.
_BACKFILL_MARGIN = 1.2
# A start looks at every node. After this many looks the snapshot is old, and a new cycle goes on.
_NODES_A_CYCLE = 500_000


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
        self._policy, self._now = policy, snapshot.now
        self._waiting = [with_room_for_state(self.ledger, gang) for gang in snapshot.waiting]
        staying = (gang for gang in snapshot.running if not gang.leaving)
        self._running = [with_room_for_state(self.ledger, gang) for gang in staying]
        self._leaving = [
            *snapshot.terminating,
            *(booking for gang in snapshot.running if gang.leaving for booking in gang.bookings),
        ]
        self._ordinary = list(snapshot.ordinary)
        self._lesser = sorted(snapshot.ordinary, key=lambda pod: pod.priority)
        self._emptied: dict[int, Ledger] = {}
        self._reservations: list[_Reservation] = []
        self._shapes = Shapes(snapshot.bookings)
        self._room: dict[Hashable, int] = {}
        """By shape, the most workers that may fit. Room only shrinks during a cycle."""
        self._nowhere: dict[Hashable, bool] = {}
        self._examined = 0
        movable = (gang for gang in self._running if reclaim.may_yield(gang, policy, self._now))
        self._awards = auction.hold(
            self.ledger, self._waiting, movable, self._leaving, policy, self._now
        )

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
        for gang in in_order(self._waiting, shares, self._policy, self._awards.outbid):
            gang = self._relent(gang)
            if held := self._on_its_award(gang):
                if self._fit(held):
                    gang = held
                elif len(blocked) < _HEAD and (decisions := self._displace_for(held, len(blocked))):
                    yield from decisions
                    blocked.append(gang)
                    continue
            if placement := self._fit(gang):
                shares.add(gang.namespace, self._start(gang, placement))
                yield Start(gang, placement)
                if (looks := looks + len(self.ledger.hosts)) >= _NODES_A_CYCLE:
                    return
                continue
            if self._fits_nowhere(gang) or (len(blocked) < _HEAD and self._cannot_bind(gang)):
                yield Wait(gang, len(blocked), fits_nowhere=True)
                continue
            yield from self._make_room(gang, len(blocked))
            blocked.append(gang)
        if move and len(self._leaving) == leaving:  # nobody was evicted just now
            yield from self._move(blocked)

    def _relent(self, gang: WaitingGang) -> WaitingGang:
        """Better to try again where it failed, and fail with a reason, than to wait for ever."""
        if gang.barred and (self._fits_nowhere(gang) or self._cannot_bind(gang)):
            gang = gang.unbarred()
        if gang.workload.too_small and self._fits_nowhere(gang):
            gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
        return gang

    def _on_its_award(self, gang: WaitingGang) -> WaitingGang | None:
        model = self._awards.models.get(gang.name)
        return replace(gang, only_model=model) if model else None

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
        if gang.unplanned and (placement := place_gang(self.ledger, gang.first(gang.unplanned))):
            self._book(added := placement.bookings(gang))
            whole = replace(gang, bookings=gang.bookings + added, protected=True)
            self._running[self._running.index(gang)] = whole
            yield Start(gang, placement)
            return
        limit = self._policy.bind_seconds
        if gang.unbound_since is not None and self._now - gang.unbound_since >= limit:
            message = f"because not all of its workers found a node within {limit:.0f} s"
            yield self._evict(gang, INCOMPLETE, message)

    def _fit(self, gang: Gang) -> Placement | None:
        if not self._room or self._room.get(self.shape(gang), math.inf) >= gang.min_size:
            if placement := place_gang(self.ledger, gang):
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
            placement = place_gang(self.ledger, gang)
        if placement is None:
            return None
        seconds = gang.steps_left * placement.prediction.step + self._policy.restart_seconds
        in_time = seconds * _BACKFILL_MARGIN < min(each.seconds for each in lendable)
        return placement if in_time else None

    def emptied(self, gang: Gang) -> Ledger:
        """The cluster without any gang, and without the pods that this one could preempt."""
        count = self._outranked(gang)
        if count not in self._emptied:
            self._emptied[count] = ledger = self.ledger.copy()
            still_there = set(self._ordinary)
            lesser = (pod for pod in self._lesser[:count] if pod in still_there)
            ledger.release([*bookings_of([*self._running, *lesser]), *self._leaving])
            ledger.release(booking for each in self._reservations for booking in each.bookings)
        return self._emptied[count]

    def _outranked(self, gang: Gang) -> int:
        count = bisect_left(self._lesser, gang.priority, key=lambda pod: pod.priority)
        return count if gang.may_preempt else 0

    def _fits_nowhere(self, gang: Gang) -> bool:
        key = (self.shape(gang), gang.min_size, self._outranked(gang))
        if key not in self._nowhere:
            self._nowhere[key] = not has_room(self.emptied(gang), gang)
        return self._nowhere[key]

    def _cannot_bind(self, gang: Gang) -> bool:
        """There would be room, but the gang's rules forbid it whatever else ends."""
        if is_simple(self.ledger, gang) or self._examined >= _EXAMINED:
            return False
        self._examined += 1
        pods = reclaim.preemptable(self.ledger, gang, self._ordinary)
        reserved = (booking for each in self._reservations for booking in each.bookings)
        with self.ledger.without([*self._leaving, *reserved]):
            return not reclaim.could_fit(self.ledger, gang, [*self._running, *pods])

    def _make_room(self, gang: WaitingGang, ahead: int) -> Iterator[Decision]:
        if ahead >= _HEAD:
            yield Wait(gang, ahead)
            return
        pods = reclaim.preemptable(self.ledger, gang, self._ordinary)
        victims = self._victims(gang, [] if gang.lost_room else pods)
        doubtful = bool(victims and (gang.unchecked or gang.failed_to_bind))
        if victims is not None and not doubtful:
            yield from (self._make_way(victim, gang) for victim in victims)
            self._reserve(gang, [], 0)
            yield Wait(gang, ahead, clearing=True)
            return
        reserved = self._may_reserve(gang) and self._reserve_as_gangs_end(gang, pods)
        yield Wait(gang, ahead, reserved=reserved, doubtful=doubtful)

    def _displace_for(self, gang: WaitingGang, ahead: int) -> list[Decision]:
        """Take the model that a gang has won from those that lost it. Empty if that is no use."""
        if not gang.may_preempt or gang.unchecked or gang.failed_to_bind:
            return []
        with self.ledger.without(self._leaving):
            victims = reclaim.fewest(self.ledger, gang, self._losers(gang))
        if victims is None:
            return []
        why = f"to make room for a gang that gains more from the {gang.only_model}"
        evictions = [self._evict(v, YIELDED, why) for v in victims if isinstance(v, RunningGang)]
        self._reserve(gang, [], 0)
        return [*evictions, Wait(gang, ahead, clearing=True)]

    def _losers(self, winner: Gang) -> list[RunningGang]:
        """Of its own auction. Those that have won another model come first."""
        losers = (
            gang
            for gang in self._running
            if self._awards.displaced.get(gang.name) == winner.only_model
            and (gang.namespace, gang.priority) == (winner.namespace, winner.priority)
        )
        return sorted(losers, key=self._awards.outbid)

    def _victims(self, gang: Gang, pods: Sequence[OrdinaryPod]) -> list[Tenant] | None:
        running, bidders = self._running, self._awards.models
        if gang.name in bidders:  # between two of them, the auction has decided
            running = [g for g in running if g.priority < gang.priority or g.name not in bidders]
        gangs = reclaim.evictable(gang, running, self._policy, self._now)
        # At equal priority a gang goes first: it is made to be restarted, and a service may not be.
        candidates: list[Tenant] = [*gangs, *pods]
        candidates.sort(key=lambda tenant: tenant.priority)
        if not candidates and not self._leaving:
            return None
        with self.ledger.without(self._leaving):
            return reclaim.fewest(self.ledger, gang, candidates)

    def _make_way(self, victim: Tenant, gang: WaitingGang) -> Decision:
        if isinstance(victim, OrdinaryPod):
            self._ordinary.remove(victim)
            self._leaving.extend(victim.bookings)
            return Preempt(gang, victim)
        if victim.priority < gang.priority:
            return self._evict(
                victim, PREEMPTED, "to make room for a gang that has a higher priority"
            )
        return self._evict(victim, YIELDED, "to make room for a gang that is much shorter")

    def _may_reserve(self, gang: Gang) -> bool:
        """One gang waits in this way for each set of nodes: more would only idle them."""
        usable = self.ledger.usable(gang)
        held = (booking for each in self._reservations if each.seconds for booking in each.bookings)
        return not any(booking.node in usable for booking in held)

    def _reserve_as_gangs_end(self, gang: Gang, pods: Sequence[OrdinaryPod]) -> bool:
        """`pods` never end, but can be preempted once the rest of the room is free."""
        ledger = self.ledger
        ends: dict[Tenant, float] = {g: reclaim.seconds_left(ledger, g) for g in self._running}
        by_end = sorted(self._running, key=lambda g: (ends[g], g.released_at, g.name))
        with ledger.without(self._leaving):
            ending = reclaim.first_that_suffice(ledger, gang, [*pods, *by_end])
        if ending:
            self._reserve(gang, ending, max(ends.get(ending[-1], 0), 1))
        return bool(ending)

    def _reserve(self, gang: Gang, ending: Sequence[Tenant], seconds: float) -> None:
        with self.ledger.without([*self._leaving, *bookings_of(ending)]):
            placement = place_gang(self.ledger, gang.first(gang.min_size))
        if placement:
            self._reservations.append(_Reservation(placement.bookings(gang), seconds))
            self._book(placement.bookings(gang))

    def _evict(self, gang: RunningGang, reason: str, message: str) -> Evict:
        self._running.remove(gang)
        self._leaving.extend(gang.bookings)
        return Evict(gang, reason, message)

    def _move(self, blocked: Sequence[Gang]) -> Iterator[Evict]:
        winners = (
            replace(gang, only_model=model)
            for gang in self._running
            if gang.name in self._awards.displaced and (model := self._awards.models[gang.name])
        )
        for winner in islice(winners, _EXAMINED):
            with self.ledger.without(bookings_of(self._losers(winner))):
                gain = moves.gain(self.ledger, winner, self._policy)
            if gain:
                yield self._evict(
                    next(g for g in self._running if g.name == winner.name), MOVED, gain
                )
                return
        # A gang that is behind a waiting one would lose its room altogether.
        first = min((standing(gang, self._policy) for gang in blocked), default=(math.inf, 0))
        ahead = (gang for gang in self._running if standing(gang, self._policy) < first)
        if found := moves.find(self.ledger, ahead, self._policy, self._now):
            yield self._evict(found[0], MOVED, found[1])
