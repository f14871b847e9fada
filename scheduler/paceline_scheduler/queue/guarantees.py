"""Service for the gangs that are within their team's guarantee. They go before all others."""

from collections.abc import Iterable, Iterator, Sequence

from paceline_scheduler.model.records import WaitingGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.decisions import WaitReason
from paceline_scheduler.queue.eviction import reclaim

# Reclaiming looks at every running gang. After this many looks, the rest wait for a later cycle.
_TENANTS_A_CYCLE = 30_000


def serve(admission: Admission, waiting: Sequence[WaitingGang]) -> None:
    """A gang for which not even reclaiming makes room is left to the rest of the queue."""
    _Guarantees(admission).serve(waiting)


class _Guarantees:
    """Three rounds. Each round's method returns False to put a gang off until the next."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._occupancy = admission, admission.occupancy
        self._quotas = admission.occupancy.quotas
        self._behind_large: dict[str, list[WaitingGang]] = {}
        """By team, a gang that fits but is too large for the guarantee, and those behind it."""
        self._tenants_seen = 0

    def serve(self, waiting: Sequence[WaitingGang]) -> None:
        admission, within = self._admission, self._quotas.within_guarantee
        # Winners go first, or a loser would take back the room that it was evicted from for them.
        gangs = [gang for gang in self._entitled(waiting) if not self._on_first_choice(gang)]
        gangs = [gang for gang in gangs if within(gang) and not self._give(gang, may_borrow=False)]
        # Only now is it known which devices their owners leave idle.
        self._give_any(gangs)
        for large, *behind in self._behind_large.values():
            # A team's first gang may have evicted its teammates. Give it that room, so that
            # another team cannot take it.
            first = behind and self._occupancy.fits_soon(large)
            if first and not admission.start_on_best_model(large):
                admission.clear_for(large, [])
            self._give_any(behind)

    def _entitled(self, waiting: Sequence[WaitingGang]) -> Iterator[WaitingGang]:
        """Lazy, since each gang that is served uses up some of its team's guarantee."""
        quotas, behind_large = self._quotas, self._behind_large
        owed = {team.name for team in quotas.teams if quotas.unused(team)}
        asking = (g for g in waiting if owed and quotas.team(g.namespace).name in owed)
        for gang in self._admission.in_order(asking):
            team = quotas.team(gang.namespace)
            if not gang.demand.gpus or not quotas.unused(team):
                continue
            if not quotas.within_guarantee(gang):
                if team.name not in behind_large and self._occupancy.fits_soon(gang):
                    behind_large[team.name] = [gang]
            elif team.name in behind_large:
                behind_large[team.name].append(gang)
            else:
                yield gang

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

    def _give_any(self, gangs: Iterable[WaitingGang]) -> None:
        for gang in filter(self._quotas.within_guarantee, gangs):
            self._give(gang, may_borrow=True)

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
        if found := self._reclamation(gang, free):
            self._take_back(gang, found)
        elif free:
            return (may_borrow or quotas.covers(gang, free)) and admission.start(gang, free)
        return True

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
