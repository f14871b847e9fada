"""One pass over the queue: records in, decisions out, the clock passed in.

A cycle books each start in a ledger of its own, so no node is overbooked and no gang starts in
part. Room is counted once for each shape of gang, so a gang that cannot start costs a look-up.
"""

import math
from bisect import bisect_left
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from paceline_scheduler.model.records import Booking, Gang, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.placement.gangs import is_simple, place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.room import Room, has_room
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.placement.sharding import with_room_for_state
from paceline_scheduler.queue import auction, guarantees, moves, reclaim
from paceline_scheduler.queue.decisions import (
    INCOMPLETE,
    MOVED,
    PREEMPTED,
    RECLAIMED,
    YIELDED,
    Decision,
    Evict,
    Preempt,
    Start,
    Wait,
)
from paceline_scheduler.queue.ordering import FairShares, Policy, in_order, remaining, standing
from paceline_scheduler.queue.quotas import Quotas, fastest
from paceline_scheduler.queue.reclaim import Tenant, bookings_of
from paceline_scheduler.queue.shapes import Shapes
from paceline_scheduler.queue.snapshot import Snapshot
from paceline_scheduler.queue.team_shares import TeamShares

# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
# As many gangs with roles or topology rules are examined for whether any room would serve them.
_EXAMINED = 2 * _HEAD
# Lengths are predictions: a backfilled gang must look as if it ends well in time.
_BACKFILL_MARGIN = 1.2
# A start looks at every node. After this many looks the snapshot is old, and a new cycle goes on.
_NODES_A_CYCLE = 500_000
# Reclaiming looks at every running gang. After this many looks, the rest wait for a later cycle.
_TENANTS_A_CYCLE = 30_000


@dataclass(frozen=True)
class _Reservation:
    """Room that is kept for a waiting gang, until the cycle ends."""

    bookings: tuple[Booking, ...]
    seconds: float
    """Until the room is expected to be free. At 0 it counts as its team's already."""


class Cycle:
    """Decides once on one snapshot. Afterwards `ledger` has the gangs that start booked too."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self.ledger = Ledger(snapshot.nodes, snapshot.survey, snapshot.bookings)
        self.policy, self._now = policy, snapshot.now
        self._waiting = [with_room_for_state(self.ledger, gang) for gang in snapshot.waiting]
        staying = (gang for gang in snapshot.running if not gang.leaving)
        self.running = [with_room_for_state(self.ledger, gang) for gang in staying]
        self.leaving = [
            *snapshot.terminating,
            *(booking for gang in snapshot.running if gang.leaving for booking in gang.bookings),
        ]
        self.quotas = Quotas(self.ledger, snapshot.teams, snapshot.bookings)
        self.quotas.remove(self.leaving)
        self._recent = snapshot.recently_borrowed
        self._shares = self.shares(self.quotas)
        self._started: set[str] = set()
        self._blocked: list[Gang] = []
        self._at_limit: set[str] = set()
        self._ordinary = list(snapshot.ordinary)
        self._lesser = sorted(snapshot.ordinary, key=lambda pod: pod.priority)
        self._emptied: dict[int, Ledger] = {}
        self._reservations: list[_Reservation] = []
        self._shapes = Shapes(snapshot.bookings)
        self._room: dict[Hashable, int] = {}
        """By shape, the most workers that may fit. Room only shrinks during a cycle."""
        self._nowhere: dict[Hashable, bool] = {}
        self._examined = self._tenants_seen = 0
        movable = (gang for gang in self.running if reclaim.may_yield(gang, policy, self._now))
        self._awards = auction.hold(
            self.ledger, self._waiting, movable, self.leaving, policy, self._now
        )

    def decide(self, *, move: bool = True) -> list[Decision]:
        decisions = list(self._decisions(move))
        self.ledger.release(booking for each in self._reservations for booking in each.bookings)
        self.quotas.remove(
            b for each in self._reservations if not each.seconds for b in each.bookings
        )
        self._reservations.clear()
        return decisions

    def shape(self, gang: Gang) -> Hashable:
        """Equal for gangs of which the same number of workers fit."""
        return self._shapes.of(gang)

    def shares(self, quotas: Quotas) -> FairShares:
        if quotas.teams:
            return TeamShares(quotas, list(self.running), self._recent)
        return FairShares(quotas.ledger, list(self.running))

    def _decisions(self, move: bool) -> Iterator[Decision]:
        for running in list(self.running):
            yield from self._repair(running)
        leaving, served = len(self.leaving), set[str]()
        for decision in chain(self._keep_guarantees(), self._restart_shrunk(served)):
            if isinstance(decision, Start | Wait):
                served.add(decision.gang.name)
            yield decision
        rest = (gang for gang in self._waiting if gang.name not in served)
        for gang in in_order(rest, self._shares, self.policy, self._awards.outbid):
            if len(self._started) * len(self.ledger.hosts) >= _NODES_A_CYCLE:
                return
            gang = self._relent(gang)
            yield from self._give_award(gang) or self._give_room(gang) or self._hold(gang)
        if move and len(self.leaving) == leaving:  # nobody was evicted just now
            yield from self._move()

    def _keep_guarantees(self) -> Iterator[Decision]:
        """Gangs within their team's guarantee go before all others, whatever their priority."""
        quotas, overtaken = self.quotas, set[str]()
        owed = {team.name: quotas.named(team) for team in quotas.teams if quotas.unused(team)}

        def last(gang: Gang) -> bool:
            """A team's own devices are for those of its gangs that have won them."""
            won = self._awards.models.get(gang.name, "")
            return won != "" and won not in owed[quotas.team(gang.namespace).name]

        waiting = (g for g in self._waiting if owed and quotas.team(g.namespace).name in owed)
        borrowing: list[WaitingGang] = []
        for gang in in_order(waiting, self._shares, self.policy, last):
            team = quotas.team(gang.namespace)
            if team.name in overtaken or not gang.demand.gpus or not quotas.unused(team):
                continue
            if quotas.within_guarantee(gang := self._relent(gang)):
                if (decisions := self._give_guarantee(gang, may_borrow=False)) is None:
                    borrowing.append(gang)
                yield from decisions or ()
            elif self._fits_soon(gang):
                # It may have evicted those behind it, and they must not take its room back.
                overtaken.add(team.name)
        for gang in borrowing:  # only now is it known which devices their owners leave idle
            if quotas.within_guarantee(gang):
                yield from self._give_guarantee(gang, may_borrow=True) or ()

    def _restart_shrunk(self, served: Container[str]) -> Iterator[Decision]:
        for gang in self._waiting:
            if gang.shrunk and gang.name not in served:
                yield from self._give_room(self._relent(gang))

    def _give_guarantee(self, gang: WaitingGang, *, may_borrow: bool) -> list[Decision] | None:
        """Empty if not even reclaiming would make room. None if it would rather borrow."""
        quotas, held = self.quotas, self._on_its_award(gang)
        free = self._fit(held) if held else None
        if held and not free:
            if not may_borrow and not quotas.within_guarantee(held):
                return None
            if decisions := self._displace_for(held):
                return decisions
        free = free or self._fit(gang)
        if (found := self._reclamation(gang, free)) is None:
            if free and not may_borrow and not quotas.covers(gang, free):
                return None
            return [self._start(gang, free)] if free else []
        if not found.victims and (placement := self._fit(found.gang)):
            return [self._start(gang, placement)]
        why = "because the team that is guaranteed its devices asks for them"
        evictions = [
            self._evict(victim, RECLAIMED, why + ", and starts again smaller" * bool(kept), kept)
            for victim, kept in found.victims
        ]
        self._keep(found.placement.bookings(gang), 0)
        return [*evictions, self._block(gang, clearing=True, guaranteed=True)]

    def _reclamation(
        self, gang: WaitingGang, free: Placement | None
    ) -> guarantees.Reclamation | None:
        if not _may_evict(gang) or self._tenants_seen >= _TENANTS_A_CYCLE:
            return None
        versions = guarantees.worth_reclaiming(self.quotas, gang, free)
        if not (versions := [each for each in versions if not self._fits_nowhere(each)]):
            return None
        self._tenants_seen += len(self.running)
        running = [each for each in self.running if each.name not in self._started]
        with self.ledger.without(self.leaving):
            return guarantees.reclaim(self.quotas, versions, running, free)

    def _fits_soon(self, gang: Gang) -> bool:
        with self.ledger.without(self.leaving):
            return any(Room(self.ledger, each).enough for each in self.quotas.within_limit(gang))

    def _give_award(self, gang: WaitingGang) -> list[Decision]:
        if (held := self._on_its_award(gang)) is None:
            return []
        return self._give_room(held) or (
            self._displace_for(held) if len(self._blocked) < _HEAD else []
        )

    def _give_room(self, gang: WaitingGang) -> list[Decision]:
        return [self._start(gang, placement)] if (placement := self._fit(gang)) else []

    def _hold(self, gang: WaitingGang) -> list[Decision]:
        """For a gang that has no room now."""
        ahead = len(self._blocked)
        if self._fits_nowhere(gang) or (ahead < _HEAD and self._cannot_bind(gang)):
            return [Wait(gang, ahead, fits_nowhere=True)]
        for allowed in self.quotas.within_limit(gang):
            if allowed is gang or not self._fits_nowhere(allowed):
                return self._make_room(allowed) if ahead < _HEAD else [self._block(allowed)]
        return self._get_under_limit(gang)

    def _get_under_limit(self, gang: WaitingGang) -> list[Decision]:
        """Only the first of a team tries. Such gangs hold up no other team's."""
        team = self.quotas.team(gang.namespace)
        if team.name not in self._at_limit and _may_evict(gang):
            self._at_limit.add(team.name)
            own = (
                g for g in self.running if self.quotas.team(g.namespace) is team and g.demand.gpus
            )
            lesser = reclaim.evictable(gang, own, self.policy, self._now)
            if victims := guarantees.under_limit(self.quotas, gang, lesser):
                return self._clear_for(gang, [self._make_way(each, gang) for each in victims])
        return [Wait(gang, len(self._blocked), limited=True)]

    def _block(self, gang: WaitingGang, **why: bool) -> Wait:
        self._blocked.append(gang)
        return Wait(gang, len(self._blocked) - 1, **why)

    def _clear_for(self, gang: WaitingGang, evictions: Sequence[Decision]) -> list[Decision]:
        self._reserve(gang, [], 0)
        return [*evictions, self._block(gang, clearing=True)]

    def _relent(self, gang: WaitingGang) -> WaitingGang:
        """Better to try again where it failed, and fail with a reason, than to wait for ever."""
        if gang.barred and (self._fits_nowhere(gang) or self._cannot_bind(gang)):
            gang = gang.unbarred()
        if gang.workload.too_small and self._fits_nowhere(gang):
            gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
        return gang

    def _on_its_award(self, gang: WaitingGang) -> WaitingGang | None:
        if not (model := self._awards.models.get(gang.name)):
            return None
        return held if self.quotas.within_limit(held := replace(gang, only_model=model)) else None

    def _book(self, bookings: Sequence[Booking]) -> None:
        self.ledger.book(bookings)
        self._shapes.add(bookings)

    def _start(self, gang: Gang, placement: Placement) -> Start:
        self._book(bookings := placement.bookings(gang))
        self.quotas.add(bookings)
        self._shares.add(gang.namespace, bookings)
        self._started.add(gang.name)
        # Those behind it in this cycle may wait for it to end, but not evict it.
        self.running.append(replace(gang.running(bookings, self._now), protected=True))
        return Start(gang, placement)

    def _repair(self, gang: RunningGang) -> Iterator[Decision]:
        """A gang must not hold room with only some of its workers."""
        if gang.unplanned and (placement := place_gang(self.ledger, gang.first(gang.unplanned))):
            self._book(added := placement.bookings(gang))
            self.quotas.add(added)
            self._shares.add(gang.namespace, added)
            self._started.add(gang.name)
            whole = replace(gang, bookings=gang.bookings + added, protected=True)
            self.running[self.running.index(gang)] = whole
            yield Start(gang, placement)
            return
        limit = self.policy.bind_seconds
        if gang.unbound_since is not None and self._now - gang.unbound_since >= limit:
            message = f"because not all of its workers found a node within {limit:.0f} s"
            yield self._evict(gang, INCOMPLETE, message)

    def _fit(self, gang: Gang) -> Placement | None:
        return fastest(map(self._fit_as_it_is, self.quotas.within_limit(gang)))

    def _fit_as_it_is(self, gang: Gang) -> Placement | None:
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
        seconds = gang.steps_left * placement.prediction.step + self.policy.restart_seconds
        in_time = seconds * _BACKFILL_MARGIN < min(each.seconds for each in lendable)
        return placement if in_time else None

    def emptied(self, gang: Gang) -> Ledger:
        """The cluster without any gang, and without the pods that this one could preempt."""
        count = self._outranked(gang)
        if count not in self._emptied:
            self._emptied[count] = ledger = self.ledger.copy()
            still_there = set(self._ordinary)
            lesser = (pod for pod in self._lesser[:count] if pod in still_there)
            ledger.release([*bookings_of([*self.running, *lesser]), *self.leaving])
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
        with self.ledger.without([*self.leaving, *reserved]):
            return not reclaim.could_fit(self.ledger, gang, [*self.running, *pods])

    def _make_room(self, gang: WaitingGang) -> list[Decision]:
        pods = reclaim.preemptable(self.ledger, gang, self._ordinary)
        victims = self._victims(gang, [] if gang.lost_room else pods)
        doubtful = bool(victims and (gang.unchecked or gang.failed_to_bind))
        if victims is not None and not doubtful:
            return self._clear_for(gang, [self._make_way(victim, gang) for victim in victims])
        reserved = self._may_reserve(gang) and self._reserve_as_gangs_end(gang, pods)
        guaranteed = bool(self.quotas.within_guarantee(gang))
        return [self._block(gang, reserved=reserved, doubtful=doubtful, guaranteed=guaranteed)]

    def _displace_for(self, gang: WaitingGang) -> list[Decision]:
        """Take the model that a gang has won from those that lost it. Empty if that is no use."""
        if not _may_evict(gang):
            return []
        with self.ledger.without(self.leaving):
            victims = reclaim.fewest(self.ledger, gang, self._losers(gang))
        if victims is None:
            return []
        why = f"to make room for a gang that gains more from the {gang.only_model}"
        losers = (victim for victim in victims if isinstance(victim, RunningGang))
        return self._clear_for(gang, [self._evict(loser, YIELDED, why) for loser in losers])

    def _losers(self, winner: Gang) -> list[RunningGang]:
        """Of its own auction. Those that have won another model come first."""
        losers = (
            gang
            for gang in self.running
            if self._awards.displaced.get(gang.name) == winner.only_model
            and (gang.namespace, gang.priority) == (winner.namespace, winner.priority)
        )
        return sorted(losers, key=self._awards.outbid)

    def _victims(self, gang: Gang, pods: Sequence[OrdinaryPod]) -> list[Tenant] | None:
        running, bidders = self.running, self._awards.models
        if gang.name in bidders:  # between two of them, the auction has decided
            running = [g for g in running if g.priority < gang.priority or g.name not in bidders]
        gangs = reclaim.evictable(gang, running, self.policy, self._now)
        # At equal priority a gang goes first: it is made to be restarted, and a service may not be.
        candidates: list[Tenant] = [*gangs, *pods]
        candidates.sort(key=lambda tenant: tenant.priority)
        candidates = self.quotas.unguarded(gang, candidates)
        if not candidates and not self.leaving:
            return None
        with self.ledger.without(self.leaving):
            return reclaim.fewest(self.ledger, gang, candidates)

    def _make_way(self, victim: Tenant, gang: WaitingGang) -> Decision:
        if isinstance(victim, OrdinaryPod):
            self._ordinary.remove(victim)
            self._leave(victim.bookings)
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
        ends: dict[Tenant, float] = {g: reclaim.seconds_left(ledger, g) for g in self.running}
        by_end = sorted(self.running, key=lambda g: (ends[g], g.released_at, g.name))
        with ledger.without(self.leaving):
            ending = reclaim.first_that_suffice(ledger, gang, [*pods, *by_end])
        if ending:
            self._reserve(gang, ending, max(ends.get(ending[-1], 0), 1))
        return bool(ending)

    def _reserve(self, gang: Gang, ending: Sequence[Tenant], seconds: float) -> None:
        with self.ledger.without([*self.leaving, *bookings_of(ending)]):
            placement = self.quotas.place(gang.first(gang.min_size))
        if placement:
            self._keep(placement.bookings(gang), seconds)

    def _keep(self, bookings: tuple[Booking, ...], seconds: float) -> None:
        self._reservations.append(_Reservation(bookings, seconds))
        self._book(bookings)
        if not seconds:
            self.quotas.add(bookings)

    def _leave(self, bookings: Sequence[Booking]) -> None:
        self.leaving.extend(bookings)
        self.quotas.remove(bookings)

    def _evict(
        self, gang: RunningGang, reason: str, message: str, kept: tuple[Booking, ...] = ()
    ) -> Evict:
        self.running.remove(gang)
        self._leave(gang.bookings)
        if kept:
            self._keep(kept, 0)
        return Evict(gang, reason, message, kept)

    def _move(self) -> Iterator[Evict]:
        if found := self._winner_to_move() or self._gainer_to_move():
            yield self._evict(found[0], MOVED, found[1])

    def _winner_to_move(self) -> tuple[RunningGang, str] | None:
        winners = (
            (gang, replace(gang, only_model=model))
            for gang in self.running
            if gang.name in self._awards.displaced and (model := self._awards.models[gang.name])
        )
        for gang, winner in islice(winners, _EXAMINED):
            with self.ledger.without(bookings_of(self._losers(winner))):
                if gain := moves.gain(self.quotas, winner, self.policy):
                    return gang, gain
        return None

    def _gainer_to_move(self) -> tuple[RunningGang, str] | None:
        # A gang that is behind a waiting one would lose its room altogether.
        first = min((standing(g, self.policy) for g in self._blocked), default=(math.inf, 0))
        ahead = (gang for gang in self.running if standing(gang, self.policy) < first)
        found = moves.find(self.quotas, ahead, self.policy, self._now)
        if found or not self.quotas.teams:
            return found
        return moves.find_on_guarantee(self.quotas, self.running, self.policy, self._now)


def _may_evict(gang: WaitingGang) -> bool:
    return gang.may_preempt and not gang.unchecked and not gang.failed_to_bind
