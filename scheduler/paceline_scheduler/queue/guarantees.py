"""Service for the gangs that are within their team's guarantee. They go before all others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice, takewhile

from paceline_scheduler.model.records import Gang, WaitingGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.decisions import WaitReason
from paceline_scheduler.queue.eviction import reclaim
from paceline_scheduler.queue.ordering import standing
from paceline_scheduler.queue.quotas import Devices, fastest
from paceline_scheduler.queue.victims import bookings_of

# Reclaiming looks at every running gang. After this many looks, the rest wait for a later cycle.
_TENANTS_A_CYCLE = 30_000
# Only the head of the queue evicts, so only so many are asked whether they would.
_RIVALS = 16


def serve(admission: Admission, waiting: Sequence[WaitingGang]) -> None:
    """A gang for which not even reclaiming makes room is left to the rest of the queue."""
    _Guarantees(admission, waiting).serve()


class _Guarantees:
    """Three rounds. Each round's method returns False to put a gang off until the next."""

    def __init__(self, admission: Admission, waiting: Sequence[WaitingGang]) -> None:
        self._admission, self._occupancy = admission, admission.occupancy
        self._quotas, self._waiting = admission.occupancy.quotas, waiting
        self._put_off: list[WaitingGang] = []
        self._behind_large: dict[str, list[WaitingGang]] = {}
        """By team, a gang that is too large for the unused guarantee, and those behind it."""
        self._teams_counted: set[str] = set()
        """Counting the room of a team's gangs is costly, and is done for one gang of each."""
        self._tenants_seen = 0

    def serve(self) -> None:
        # Winners go first, or a loser would take back the room that it was evicted from for them.
        gangs = self._round(self._entitled(), self._on_first_choice)
        gangs = self._round(gangs, partial(self._give, may_borrow=False))
        # Only now is it known which devices their owners leave idle.
        self._put_off = [*gangs, *(g for _, *behind in self._behind_large.values() for g in behind)]
        give_any = partial(self._give, may_borrow=True)
        self._round(gangs, give_any)
        for large, *behind in self._behind_large.values():
            if behind:
                self._lead(large)
            self._round(behind, give_any)
        # The teammates that were left waiting would reclaim that room from another team.
        self._occupancy.stop_lending()

    def _round(
        self, gangs: Iterable[WaitingGang], serve: Callable[[WaitingGang], bool]
    ) -> list[WaitingGang]:
        """The gangs that `serve` puts off, and the later teammates that these could preempt or
        that could use up their team's limit."""
        put_off, highest = [], dict[str, int]()
        for gang in filter(self._quotas.within_guarantee, gangs):
            team = self._quotas.team(gang.namespace)
            follows = team.name in highest and (team.limit or gang.priority < highest[team.name])
            if follows or not serve(gang):
                put_off.append(gang)
                highest.setdefault(team.name, gang.priority)
        return put_off

    def _entitled(self) -> Iterator[WaitingGang]:
        """Lazy, since each gang that is served uses up some of its team's guarantee."""
        quotas, behind_large = self._quotas, self._behind_large
        owed = {team.name for team in quotas.teams if quotas.unused(team)}
        asking = (g for g in self._waiting if owed and quotas.team(g.namespace).name in owed)
        for gang in self._admission.in_order(asking):
            team = quotas.team(gang.namespace)
            if not gang.demand.gpus or not quotas.unused(team):
                continue
            if not quotas.within_guarantee(gang):
                if team.name not in behind_large and self._could_lead(gang):
                    behind_large[team.name] = [gang]
            elif team.name in behind_large:
                behind_large[team.name].append(gang)
            else:
                yield gang

    def _could_lead(self, gang: WaitingGang) -> bool:
        """Whether the gang's later teammates could be what keeps it waiting."""
        occupancy, team = self._occupancy, self._quotas.team(gang.namespace)
        if occupancy.fits_nowhere(gang) or not occupancy.idle_quotas.within_limit(gang):
            return False
        if team.limit or occupancy.fits_soon(gang) or self._guarantee_needed(gang):
            return True
        first = team.name not in self._teams_counted
        self._teams_counted.add(team.name)
        return first and self._fits_without_teammates(gang)

    def _fits_without_teammates(self, gang: WaitingGang) -> bool:
        with self._quotas.without(bookings_of(self._occupancy.running_of_team(gang))):
            return self._occupancy.fits_soon(gang)

    def _guarantee_needed(self, gang: WaitingGang) -> Devices:
        """The devices that the gang would reclaim, were its team running nothing else."""
        occupancy = self._occupancy
        if not self._admission.may_evict(gang):
            return Devices()
        return occupancy.devices_needed(occupancy.idle_quotas.within_guarantee(gang))

    def _lead(self, large: WaitingGang) -> None:
        """Serve a team's first gang, or its later ones would take each device that came free."""
        admission, occupancy, quotas = self._admission, self._occupancy, self._quotas
        with occupancy.ledger.without(occupancy.leaving):
            placement = quotas.place(large)
        if placement:
            # It may have evicted its teammates for this room, which no other team must take.
            if not self._crowds_out(large, placement) and not admission.start_on_best_model(large):
                admission.clear_for(large, [])
        elif needed := self._guarantee_needed(large):
            quotas.reserved_guarantee[quotas.team(large.namespace).name] = needed
        elif self._fits_without_teammates(large) and not any(self._outranking(large)):
            # Beyond the guarantee it is a borrower, and does not go before a higher priority.
            admission.serve(large)
        if large.name not in admission.served:
            admission.reserve_limit(large)

    def _on_first_choice(self, gang: WaitingGang) -> bool:
        """Serve a gang that made no bid, or that has won its team's own devices."""
        admission = self._admission
        if gang.name not in admission.awards.models:
            return self._give(gang, may_borrow=False)
        if not (winner := admission.as_winner(gang)) or not self._quotas.within_guarantee(winner):
            return False
        if free := self._occupancy.fit(winner):
            faster = reclaim.worth_trying(self._occupancy, gang, free)
            return not faster and admission.start(gang, free)
        return admission.displace_losers(winner)

    def _give(self, gang: WaitingGang, *, may_borrow: bool) -> bool:
        """Start the gang or reclaim for it. False if it would rather borrow, and may not yet."""
        admission, occupancy, quotas = self._admission, self._occupancy, self._quotas
        winner = admission.as_winner(gang)
        free = occupancy.fit(winner) if winner else None
        if winner and not free:
            if not may_borrow and not quotas.within_guarantee(winner):
                return False
            if admission.displace_losers(winner):
                return True
        free = free or occupancy.fit(gang)
        behind = quotas.team(gang.namespace).name in quotas.reserved_guarantee
        if free and may_borrow and (behind or self._crowds_out(gang, free, self._outranking(gang))):
            free = fastest(map(occupancy.fit, quotas.within_guarantee(gang)))
        if found := self._reclamation(gang, free):
            self._take_back(gang, found)
        elif free:
            return (may_borrow or quotas.covers(gang, free)) and admission.start(gang, free)
        return True

    def _crowds_out(self, gang: Gang, placement: Placement, others: Iterable[Gang] = ()) -> bool:
        """Whether the gang would borrow there the room of another team's guaranteed gang, or of
        one of the others. That gang would then evict it."""
        quotas, served = self._quotas, self._admission.served
        if quotas.covers(gang, placement):
            return False
        team = quotas.team(gang.namespace)
        owners = (g for g in self._put_off if quotas.team(g.namespace) is not team)
        owed = (v for g in owners if g.name not in served for v in quotas.within_guarantee(g))
        rivals = list(islice(chain(owed, others), _RIVALS))
        return self._occupancy.crowds_out(placement.bookings(gang), rivals)

    def _outranking(self, gang: WaitingGang) -> Iterator[WaitingGang]:
        """The waiting gangs of a higher priority that could start, as their limits leave them."""
        for other in takewhile(lambda other: other.priority > gang.priority, self._by_priority):
            if other.name not in self._admission.served:
                versions = self._quotas.within_limit(other)
                yield from (each for each in versions if not self._occupancy.fits_nowhere(each))

    @cached_property
    def _by_priority(self) -> list[WaitingGang]:
        return sorted(self._waiting, key=lambda gang: standing(gang, self._occupancy.policy))

    def _reclamation(self, gang: WaitingGang, free: Placement | None) -> reclaim.Reclamation | None:
        occupancy = self._occupancy
        if not self._admission.may_evict(gang) or self._tenants_seen >= _TENANTS_A_CYCLE:
            return None
        versions = reclaim.worth_trying(occupancy, gang, free)
        if not (versions := [each for each in versions if not occupancy.fits_nowhere(each)]):
            return None
        self._tenants_seen += len(occupancy.running)
        running = [each for each in occupancy.running if each.name not in occupancy.started]
        with occupancy.ledger.without(occupancy.leaving):
            return reclaim.find(occupancy, versions, running, free)

    def _take_back(self, gang: WaitingGang, found: reclaim.Reclamation) -> None:
        occupancy = self._occupancy
        if not found.evictions and (placement := occupancy.fit(found.gang)):
            self._admission.start(gang, placement)
            return
        for eviction in found.evictions:
            occupancy.evict(eviction)
        occupancy.keep(found.placement.bookings(gang), 0)
        self._admission.wait(gang, WaitReason.RECLAIMING)
