"""The ways to serve one waiting gang: start it, clear room for it, or leave it in the queue.

A method that returns a bool says whether it has served the gang. If not, it has changed nothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from paceline_scheduler.model.records import Gang, WaitingGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue import victims
from paceline_scheduler.queue.auction import Awards
from paceline_scheduler.queue.decisions import Eviction, Wait, WaitReason
from paceline_scheduler.queue.eviction import outbid, priority
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import in_order
from paceline_scheduler.queue.whole_nodes import Scattered

# Only the head of the queue evicts and reserves, which bounds a cycle however long the queue is.
_HEAD = 8
_NOT_FOR_ROOM = WaitReason.FITS_NOWHERE, WaitReason.AT_LIMIT, WaitReason.BEHIND_TEAMMATE


class Admission:
    """The queue during one cycle."""

    def __init__(self, occupancy: Occupancy) -> None:
        self.occupancy, self.awards, self._quotas = occupancy, Awards(), occupancy.quotas
        self.served: set[str] = set()
        """The gangs that have been started, or told to wait."""
        self.blocked: list[Gang] = []
        """The gangs that wait for room, in their order."""
        self._repackings = 0
        self._at_limit: set[str] = set()
        self._limit_holders: dict[str, str] = {}
        """By gang, the team whose limit is reserved for it."""

    def in_order(self, gangs: Iterable[WaitingGang]) -> Iterator[WaitingGang]:
        """The gangs that are not served yet, in the order of the queue."""
        unserved = (gang for gang in gangs if gang.name not in self.served)
        occupancy = self.occupancy
        last, reserving = self.awards.outbid, occupancy.cooldowns.reserving
        ordered = in_order(unserved, occupancy.shares, occupancy.policy, last, reserving)
        return map(self.relaxed, ordered)

    def relaxed(self, gang: WaitingGang) -> WaitingGang:
        """The gang, allowed back where it failed if it would otherwise wait for ever."""
        occupancy = self.occupancy
        if gang.barred and (occupancy.fits_nowhere(gang) or occupancy.cannot_bind(gang)):
            gang = gang.unbarred()
        if gang.workload.too_small and occupancy.fits_nowhere(gang):
            gang = replace(gang, workload=replace(gang.workload, too_small=frozenset()))
        if gang.workload.failed_fill and occupancy.fits_nowhere(gang):
            gang = replace(gang, workload=replace(gang.workload, failed_fill=None))
        doubted = gang.workload.said_to_balance and gang.demand.devices.mix == "auto"
        if doubted and not gang.mixes and occupancy.fits_nowhere(gang):
            devices = replace(gang.demand.devices, mix="always")
            gang = replace(gang, demand=replace(gang.demand, devices=devices))
        return gang

    def as_winner(self, gang: WaitingGang) -> WaitingGang | None:
        """The gang held to the model that it won, if it won one and its team's limit allows."""
        if not (model := self.awards.models.get(gang.name)):
            return None
        winner = replace(gang, only_model=model)
        return winner if self._quotas.within_limit(winner) else None

    def may_evict(self, gang: WaitingGang) -> bool:
        doubtful = gang.unchecked or self.occupancy.cooldowns.keeps_failing_to_bind(gang)
        return gang.may_preempt and not doubtful

    def serve(self, gang: WaitingGang) -> None:
        if team := self._limit_holders.pop(gang.name, None):
            del self._quotas.reserved_limit[team]
        if self.start_on_best_model(gang):
            return
        occupancy, at_head = self.occupancy, len(self.blocked) < _HEAD
        if occupancy.fits_nowhere(gang) or (at_head and occupancy.cannot_bind(gang)):
            self.wait(gang, WaitReason.FITS_NOWHERE)
            return
        versions = self._quotas.within_limit(gang)
        allowed = next((v for v in versions if v is gang or not occupancy.fits_nowhere(v)), None)
        if allowed is None:
            self._get_under_limit(gang)
        elif at_head:
            self._make_room(allowed)
        else:
            self.wait(allowed, WaitReason.NO_ROOM)

    def start_on_best_model(self, gang: WaitingGang) -> bool:
        """Start the gang on the model that it won, or clear that model, or start it on another."""
        winner, at_head = self.as_winner(gang), len(self.blocked) < _HEAD
        if winner and (self.start(winner) or (at_head and self.displace_losers(winner))):
            return True
        return self.start(gang)

    def start(self, gang: WaitingGang, placement: Placement | None = None) -> bool:
        """Start the gang there, or else on the best free room unless whole nodes end sooner."""
        if placement is None:
            placement = self.occupancy.fit(gang)
            if placement and self._get_whole_nodes(gang, placement):
                return True
        if placement:
            self.occupancy.start(gang, placement)
            self.served.add(gang.name)
        return placement is not None

    def complete_move(self, gang: WaitingGang) -> bool:
        """Start the gang on its destination, or keep that for it while others leave."""
        occupancy = self.occupancy
        if placement := occupancy.fit_on(gang, gang.destination):
            return self.start(gang, placement)
        with occupancy.ledger.without(occupancy.leaving):
            placement = occupancy.fit_on(gang, gang.destination)
        if placement:
            occupancy.keep(placement.bookings(gang), 0)
            self.wait(gang, WaitReason.CLEARING)
        return placement is not None

    def displace_losers(self, winner: WaitingGang) -> bool:
        if not self.may_evict(winner):
            return False
        if (evictions := outbid.evictions(self.occupancy, self.awards, winner)) is not None:
            self.clear_for(winner, evictions)
        return evictions is not None

    def clear_for(self, gang: WaitingGang, evictions: Iterable[Eviction]) -> None:
        """Carry out the evictions, and keep for the gang the room that is being left."""
        for eviction in evictions:
            self.occupancy.evict(eviction)
        self.occupancy.reserve(gang, [], 0)
        self.wait(gang, WaitReason.CLEARING)

    def reserve_limit(self, gang: WaitingGang) -> None:
        """Keep later teammates from using up the team's limit each time that one of them ends."""
        occupancy, team = self.occupancy, self._quotas.team(gang.namespace)
        if not team.limit or team.name in self._quotas.reserved_limit:
            return
        if needed := occupancy.devices_needed(occupancy.idle_quotas.within_limit(gang)):
            self._quotas.reserved_limit[team.name] = needed
            self._limit_holders[gang.name] = team.name

    def wait(self, gang: WaitingGang, reason: WaitReason, *, reserved: bool = False) -> None:
        self.occupancy.decisions.append(Wait(gang, len(self.blocked), reason, reserved))
        self.served.add(gang.name)
        if reason not in _NOT_FOR_ROOM:
            self.blocked.append(gang)

    def _get_whole_nodes(self, gang: WaitingGang, free: Placement) -> bool:
        occupancy = self.occupancy
        if max(len(self.blocked), self._repackings) >= _HEAD:
            return False
        scattered = Scattered(occupancy, gang, free.nodes, free.prediction.step)
        if not scattered.layouts:
            return False
        self._repackings += 1
        # Room that a pod never finishes leaving must not keep the gang from the room that is free.
        patient = occupancy.held_out(gang) <= occupancy.policy.payback_seconds
        if patient and (found := scattered.by_moving(others=self.may_evict(gang))):
            if placement := occupancy.fit_on(gang, found.placement.nodes):
                return self.start(gang, placement)
            for eviction in found.evictions:
                occupancy.evict(eviction)
            occupancy.keep(found.placement.bookings(gang), 0)
        elif occupancy.may_reserve(gang) and (vacancy := scattered.by_waiting()):
            occupancy.keep(vacancy.placement.bookings(gang), vacancy.seconds)
        else:
            return False
        self.wait(gang, WaitReason.WHOLE_NODES, reserved=True)
        return True

    def _make_room(self, gang: WaitingGang) -> None:
        occupancy = self.occupancy
        pods = victims.preemptable(occupancy.ledger, gang, occupancy.ordinary)
        pods_now = pods if occupancy.cooldowns.may_preempt_pods(gang, occupancy.now) else []
        evictions = priority.for_room(occupancy, self.awards, gang, pods_now)
        if evictions is not None and (not evictions or self.may_evict(gang)):
            self.clear_for(gang, evictions)
            return
        reserved = occupancy.may_reserve(gang) and occupancy.reserve_as_gangs_end(gang, pods)
        if evictions:
            reason = WaitReason.MIGHT_NOT_BIND
        elif self._quotas.within_guarantee(gang):
            reason = WaitReason.CANNOT_RECLAIM
        else:
            reason = WaitReason.NO_ROOM
        self.wait(gang, reason, reserved=reserved)
        if reserved:
            self.reserve_limit(gang)

    def _get_under_limit(self, gang: WaitingGang) -> None:
        """Only a team's first gang that could ever be under it tries. It holds up no other team."""
        occupancy, team = self.occupancy, self._quotas.team(gang.namespace)
        reason = WaitReason.AT_LIMIT
        if occupancy.idle_quotas.within_limit(gang):
            first = team.name not in self._at_limit
            self._at_limit.add(team.name)
            if (
                first
                and self.may_evict(gang)
                and (evictions := priority.for_limit(occupancy, gang))
            ):
                self.clear_for(gang, evictions)
                return
            if team.name in self._quotas.reserved_limit:
                reason = WaitReason.BEHIND_TEAMMATE
            self.reserve_limit(gang)
        self.wait(gang, reason)
