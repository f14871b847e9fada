"""One pass over the queue: records in, decisions out, the clock passed in.

It completes gangs that run in part, keeps the teams' guarantees, serves the rest in order, and
then looks for a gang to move.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from paceline_scheduler.model.records import Gang, OrdinaryPod, RunningGang, WaitingGang
from paceline_scheduler.placement.gangs import place_gang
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
    Start,
    Wait,
)
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import Policy, in_order, standing
from paceline_scheduler.queue.reclaim import Tenant, bookings_of
from paceline_scheduler.queue.snapshot import Snapshot

# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
_WINNERS_TRIED = 16
# A start looks at every node. After this many looks the snapshot is old, and a new cycle goes on.
_NODES_A_CYCLE = 500_000
# Reclaiming looks at every running gang. After this many looks, the rest wait for a later cycle.
_TENANTS_A_CYCLE = 30_000


class Cycle:
    """Decides once on one snapshot. Afterwards `ledger` has the gangs that start booked too."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        if snapshot.teams:  # a quota can keep a gang from the room that others were evicted from
            policy = replace(policy, settling_per_attempt=1)
        self.snapshot, self.decisions = snapshot, list[Decision]()
        self.occupancy = occupancy = Occupancy(snapshot, policy)
        self.ledger, self.quotas = occupancy.ledger, occupancy.quotas
        self._policy, self._now = policy, snapshot.now
        self._waiting = [with_room_for_state(self.ledger, gang) for gang in snapshot.waiting]
        self._blocked: list[Gang] = []
        self._at_limit: set[str] = set()
        self._tenants_seen = 0
        movable = (gang for gang in occupancy.running if reclaim.may_yield(gang, policy, self._now))
        self._awards = auction.hold(
            self.ledger, self._waiting, movable, occupancy.leaving, policy, self._now
        )

    def decide(self, *, move: bool = True) -> list[Decision]:
        self.decisions = list(self._decisions(move))
        self.occupancy.drop_reservations()
        return self.decisions

    def _decisions(self, move: bool) -> Iterator[Decision]:
        for running in list(self.occupancy.running):
            yield from self._repair(running)
        leaving, served = len(self.occupancy.leaving), set[str]()
        for decision in chain(self._keep_guarantees(), self._restart_shrunk(served)):
            if isinstance(decision, Start | Wait):
                served.add(decision.gang.name)
            yield decision
        rest = (gang for gang in self._waiting if gang.name not in served)
        for gang in in_order(rest, self.occupancy.shares, self._policy, self._awards.outbid):
            if len(self.occupancy.started) * len(self.ledger.hosts) >= _NODES_A_CYCLE:
                return
            gang = self._relent(gang)
            yield from self._give_award(gang) or self._give_room(gang) or self._hold(gang)
        if move and len(self.occupancy.leaving) == leaving:  # nobody was evicted just now
            yield from self._move()

    def _keep_guarantees(self) -> Iterator[Decision]:
        """Gangs within their team's guarantee go before all others, whatever their priority.

        First those that have won their team's own devices, or a gang would take back the room that
        it was evicted from for them. Those that would rather borrow come last: only then is it
        known which devices their owners leave idle.
        """
        quotas, occupancy = self.quotas, self.occupancy
        owed = {team.name for team in quotas.teams if quotas.unused(team)}
        waiting = (g for g in self._waiting if owed and quotas.team(g.namespace).name in owed)
        unserved: list[WaitingGang] = []
        led: dict[str, list[WaitingGang]] = {}
        """By team, a gang that fits but is too large for the guarantee, and those behind it."""
        for gang in in_order(waiting, occupancy.shares, self._policy, self._awards.outbid):
            team = quotas.team(gang.namespace)
            if not gang.demand.gpus or not quotas.unused(team):
                continue
            if not quotas.within_guarantee(gang := self._relent(gang)):
                if team.name not in led and occupancy.fits_soon(gang):
                    led[team.name] = [gang]
            elif team.name in led:
                led[team.name].append(gang)
            elif (decisions := self._give_first_choice(gang)) is None:
                unserved.append(gang)
            else:
                yield from decisions
        for may_borrow in (False, True):
            gangs, unserved = unserved, []
            for gang in filter(quotas.within_guarantee, gangs):
                if (decisions := self._give_guarantee(gang, may_borrow=may_borrow)) is None:
                    unserved.append(gang)
                yield from decisions or ()
        for leader, *behind in led.values():
            # It may have evicted them for that room. They are owed it, so no other team gets it.
            if behind and occupancy.fits_soon(leader):
                yield from (
                    self._give_award(leader)
                    or self._give_room(leader)
                    or self._clear_for(leader, [])
                )
            for gang in filter(quotas.within_guarantee, behind):
                yield from self._give_guarantee(gang, may_borrow=True) or ()

    def _give_first_choice(self, gang: WaitingGang) -> list[Decision] | None:
        """None if the gang must wait for its team's winners."""
        if gang.name not in self._awards.models:
            return self._give_guarantee(gang, may_borrow=False)
        if not (held := self._on_its_award(gang)) or not self.quotas.within_guarantee(held):
            return None
        if free := self.occupancy.fit(held):
            faster = guarantees.worth_reclaiming(self.quotas, gang, free)
            return None if faster else [self.occupancy.start(gang, free)]
        return self._displace_for(held) or None

    def _restart_shrunk(self, served: Container[str]) -> Iterator[Decision]:
        for gang in self._waiting:
            if gang.shrunk and gang.name not in served:
                yield from self._give_room(self._relent(gang))

    def _give_guarantee(self, gang: WaitingGang, *, may_borrow: bool) -> list[Decision] | None:
        """Empty if not even reclaiming would make room. None if it would rather borrow."""
        quotas, held = self.quotas, self._on_its_award(gang)
        free = self.occupancy.fit(held) if held else None
        if held and not free:
            if not may_borrow and not quotas.within_guarantee(held):
                return None
            if decisions := self._displace_for(held):
                return decisions
        free = free or self.occupancy.fit(gang)
        if (found := self._reclamation(gang, free)) is None:
            if free and not may_borrow and not quotas.covers(gang, free):
                return None
            return [self.occupancy.start(gang, free)] if free else []
        if not found.victims and (placement := self.occupancy.fit(found.gang)):
            return [self.occupancy.start(gang, placement)]
        why = "because the team that is guaranteed its devices asks for them"
        evictions = [
            self.occupancy.evict(
                victim, RECLAIMED, why + ", and starts again smaller" * bool(kept), kept
            )
            for victim, kept in found.victims
        ]
        self.occupancy.keep(found.placement.bookings(gang), 0)
        return [*evictions, self._block(gang, clearing=True, guaranteed=True)]

    def _reclamation(
        self, gang: WaitingGang, free: Placement | None
    ) -> guarantees.Reclamation | None:
        if not _may_evict(gang) or self._tenants_seen >= _TENANTS_A_CYCLE:
            return None
        versions = guarantees.worth_reclaiming(self.quotas, gang, free)
        if not (versions := [each for each in versions if not self.occupancy.fits_nowhere(each)]):
            return None
        self._tenants_seen += len(self.occupancy.running)
        running = [
            each for each in self.occupancy.running if each.name not in self.occupancy.started
        ]
        with self.ledger.without(self.occupancy.leaving):
            return guarantees.reclaim(self.quotas, versions, running, free)

    def _give_award(self, gang: WaitingGang) -> list[Decision]:
        if (held := self._on_its_award(gang)) is None:
            return []
        return self._give_room(held) or (
            self._displace_for(held) if len(self._blocked) < _HEAD else []
        )

    def _give_room(self, gang: WaitingGang) -> list[Decision]:
        return (
            [self.occupancy.start(gang, placement)]
            if (placement := self.occupancy.fit(gang))
            else []
        )

    def _hold(self, gang: WaitingGang) -> list[Decision]:
        """For a gang that has no room now."""
        ahead = len(self._blocked)
        if self.occupancy.fits_nowhere(gang) or (
            ahead < _HEAD and self.occupancy.cannot_bind(gang)
        ):
            return [Wait(gang, ahead, fits_nowhere=True)]
        for allowed in self.quotas.within_limit(gang):
            if allowed is gang or not self.occupancy.fits_nowhere(allowed):
                return self._make_room(allowed) if ahead < _HEAD else [self._block(allowed)]
        return self._get_under_limit(gang)

    def _get_under_limit(self, gang: WaitingGang) -> list[Decision]:
        """Only the first of a team tries. Such gangs hold up no other team's."""
        team = self.quotas.team(gang.namespace)
        if team.name not in self._at_limit and _may_evict(gang):
            self._at_limit.add(team.name)
            own = (
                g
                for g in self.occupancy.running
                if self.quotas.team(g.namespace) is team and g.demand.gpus
            )
            lesser = reclaim.evictable(gang, own, self._policy, self._now)
            lesser = reclaim.within_budgets(self.ledger, gang, lesser, self.occupancy.disruptions)
            if victims := guarantees.under_limit(self.quotas, gang, lesser):
                return self._clear_for(gang, [self._make_way(each, gang) for each in victims])
        return [Wait(gang, len(self._blocked), limited=True)]

    def _block(self, gang: WaitingGang, **why: bool) -> Wait:
        self._blocked.append(gang)
        return Wait(gang, len(self._blocked) - 1, **why)

    def _clear_for(self, gang: WaitingGang, evictions: Sequence[Decision]) -> list[Decision]:
        self.occupancy.reserve(gang, [], 0)
        return [*evictions, self._block(gang, clearing=True)]

    def _relent(self, gang: WaitingGang) -> WaitingGang:
        """Better to try again where it failed, and fail with a reason, than to wait for ever."""
        if gang.barred and (self.occupancy.fits_nowhere(gang) or self.occupancy.cannot_bind(gang)):
            gang = gang.unbarred()
        if gang.workload.too_small and self.occupancy.fits_nowhere(gang):
            gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
        return gang

    def _on_its_award(self, gang: WaitingGang) -> WaitingGang | None:
        if not (model := self._awards.models.get(gang.name)):
            return None
        return held if self.quotas.within_limit(held := replace(gang, only_model=model)) else None

    def _repair(self, gang: RunningGang) -> Iterator[Decision]:
        """A gang must not hold room with only some of its workers."""
        if gang.unplanned and (placement := place_gang(self.ledger, gang.first(gang.unplanned))):
            yield self.occupancy.complete(gang, placement)
            return
        limit = self._policy.bind_seconds
        if gang.unbound_since is not None and self._now - gang.unbound_since >= limit:
            message = f"because not all of its workers found a node within {limit:.0f} s"
            yield self.occupancy.evict(gang, INCOMPLETE, message)

    def _make_room(self, gang: WaitingGang) -> list[Decision]:
        pods = reclaim.preemptable(self.ledger, gang, self.occupancy.ordinary)
        victims = self._victims(gang, [] if gang.lost_room else pods)
        doubtful = bool(victims and (gang.unchecked or gang.failed_to_bind))
        if victims is not None and not doubtful:
            return self._clear_for(gang, [self._make_way(victim, gang) for victim in victims])
        reserved = self.occupancy.may_reserve(gang) and self.occupancy.reserve_as_gangs_end(
            gang, pods
        )
        guaranteed = bool(self.quotas.within_guarantee(gang))
        return [self._block(gang, reserved=reserved, doubtful=doubtful, guaranteed=guaranteed)]

    def _displace_for(self, gang: WaitingGang) -> list[Decision]:
        """Take the model that a gang has won from those that lost it. Empty if that is no use."""
        if not _may_evict(gang):
            return []
        if (victims := self._fewest(gang, self._losers(gang))) is None:
            return []
        why = f"to make room for a gang that gains more from the {gang.only_model}"
        losers = (victim for victim in victims if isinstance(victim, RunningGang))
        return self._clear_for(
            gang, [self.occupancy.evict(loser, YIELDED, why) for loser in losers]
        )

    def _losers(self, winner: Gang) -> list[RunningGang]:
        """Of its own auction. Those that have won another model come first."""
        losers = (
            gang
            for gang in self.occupancy.running
            if self._awards.displaced.get(gang.name) == winner.only_model
            and (gang.namespace, gang.priority) == (winner.namespace, winner.priority)
        )
        return sorted(losers, key=self._awards.outbid)

    def _victims(self, gang: Gang, pods: Sequence[OrdinaryPod]) -> list[Tenant] | None:
        running, bidders = self.occupancy.running, self._awards.models
        if gang.name in bidders:  # between two of them, the auction has decided
            running = [g for g in running if g.priority < gang.priority or g.name not in bidders]
        gangs = reclaim.evictable(gang, running, self._policy, self._now)
        # At equal priority a gang goes first: it is made to be restarted, and a service may not be.
        candidates: list[Tenant] = [*gangs, *pods]
        candidates.sort(key=lambda tenant: tenant.priority)
        candidates = self.quotas.unguarded(gang, candidates)
        if not candidates and not self.occupancy.leaving:
            return None
        return self._fewest(gang, candidates)

    def _fewest(self, gang: Gang, candidates: Sequence[Tenant]) -> list[Tenant] | None:
        allowed = reclaim.within_budgets(self.ledger, gang, candidates, self.occupancy.disruptions)
        with self.ledger.without(self.occupancy.leaving):
            return reclaim.fewest(self.ledger, gang, allowed)

    def _make_way(self, victim: Tenant, gang: WaitingGang) -> Decision:
        if isinstance(victim, OrdinaryPod):
            return self.occupancy.preempt(victim, gang)
        if victim.priority < gang.priority:
            return self.occupancy.evict(
                victim, PREEMPTED, "to make room for a gang that has a higher priority"
            )
        return self.occupancy.evict(victim, YIELDED, "to make room for a gang that is much shorter")

    def _move(self) -> Iterator[Evict]:
        if found := self._winner_to_move() or self._gainer_to_move():
            yield self.occupancy.evict(found[0], MOVED, found[1])

    def _winner_to_move(self) -> tuple[RunningGang, str] | None:
        winners = (
            (gang, replace(gang, only_model=model))
            for gang in self.occupancy.running
            if gang.name in self._awards.displaced and (model := self._awards.models[gang.name])
        )
        for gang, winner in islice(winners, _WINNERS_TRIED):
            with self.ledger.without(bookings_of(self._losers(winner))):
                if gain := moves.gain(self.quotas, winner, self._policy):
                    return gang, gain
        return None

    def _gainer_to_move(self) -> tuple[RunningGang, str] | None:
        # A gang that is behind a waiting one would lose its room altogether.
        first = min((standing(g, self._policy) for g in self._blocked), default=(math.inf, 0))
        ahead = (gang for gang in self.occupancy.running if standing(gang, self._policy) < first)
        found = moves.find(self.quotas, ahead, self._policy, self._now)
        if found or not self.quotas.teams:
            return found
        return moves.find_on_guarantee(self.quotas, self.occupancy.running, self._policy, self._now)


def _may_evict(gang: WaitingGang) -> bool:
    return gang.may_preempt and not gang.unchecked and not gang.failed_to_bind
