"""Service for the gangs that are within their team's guarantee. They go before all others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from paceline_scheduler.model.records import Gang, Tenant, WaitingGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.admission import Admission
from paceline_scheduler.queue.decisions import Eviction, Preempt, WaitReason
from paceline_scheduler.queue.eviction import reclaim
from paceline_scheduler.queue.quotas import fastest
from paceline_scheduler.queue.rivals import Rivals
from paceline_scheduler.queue.team_heads import TeamHeads

# Reclaiming looks at every running gang. After this many looks, the rest wait for a later cycle.
_TENANTS_A_CYCLE = 30_000


def serve(admission: Admission, waiting: Sequence[WaitingGang]) -> None:
    """A gang for which not even reclaiming makes room is left to the rest of the queue."""
    _Guarantees(admission, waiting).serve()


class _Guarantees:
    """Three rounds. Each round's method returns False to put a gang off until the next."""

    def __init__(self, admission: Admission, waiting: Sequence[WaitingGang]) -> None:
        self._admission, self._occupancy = admission, admission.occupancy
        self._quotas, self._waiting = admission.occupancy.quotas, waiting
        self._rivals = Rivals(admission, waiting)
        self._heads = TeamHeads(admission, self._rivals)
        self._queues: dict[str, list[WaitingGang]] = {}
        """By team, its head and the gangs within the guarantee that are behind it."""
        self._tenants_seen = 0

    def serve(self) -> None:
        # Winners go first, or a loser would take back the room that it was evicted from for them.
        gangs = self._round(self._entitled(), self._on_first_choice)
        gangs = self._round(gangs, partial(self._give, may_borrow=False))
        # Only now is it known which devices their owners leave idle.
        self._rivals.owners = [*gangs, *(g for _, *behind in self._queues.values() for g in behind)]
        give_any = partial(self._give, may_borrow=True)
        self._round(gangs, give_any)
        for head, *behind in self._queues.values():
            if behind:
                self._heads.protect(head)
                self._round(behind, give_any)
        # A head's waiting teammates would reclaim its room from another team that backfilled it.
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
        quotas, queues = self._quotas, self._queues
        owed = {team.name for team in quotas.teams if quotas.unused(team)}
        asking = (g for g in self._waiting if owed and quotas.team(g.namespace).name in owed)
        for gang in self._admission.in_order(asking):
            team = quotas.team(gang.namespace)
            if not gang.demand.gpus or not quotas.unused(team):
                continue
            if not quotas.within_guarantee(gang):
                if team.name not in queues and self._heads.qualifies(gang):
                    queues[team.name] = [gang]
            elif team.name in queues:
                queues[team.name].append(gang)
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
        if free and may_borrow and self._must_keep_to_guarantee(gang, free):
            free = fastest(map(occupancy.fit, quotas.within_guarantee(gang)))
        if found := self._reclamation(gang, free):
            self._take_back(gang, found)
        elif free:
            return (may_borrow or quotas.covers(gang, free)) and admission.start(gang, free)
        return True

    def _must_keep_to_guarantee(self, gang: WaitingGang, free: Placement) -> bool:
        if self._quotas.team(gang.namespace).name in self._quotas.reserved_guarantee:
            return True
        return self._rivals.would_evict(gang, free, self._rivals.outranking(gang))

    def _reclamation(self, gang: WaitingGang, free: Placement | None) -> reclaim.Reclamation | None:
        occupancy = self._occupancy
        if not self._admission.may_evict(gang) or self._tenants_seen >= _TENANTS_A_CYCLE:
            return None
        if not (versions := reclaim.worth_trying(occupancy, gang, free)):
            return None
        possible = [each for each in versions if not occupancy.fits_nowhere(each)]
        running = [each for each in occupancy.running if each.name not in occupancy.started]
        found = self._find(possible, running, free) if possible else None
        if found or not occupancy.ordinary:
            return found
        if not occupancy.cooldowns.may_preempt_pods(gang, occupancy.now):
            return None
        return self._find(versions, [*running, *occupancy.ordinary], free)

    def _find(
        self, versions: Sequence[Gang], tenants: Sequence[Tenant], free: Placement | None
    ) -> reclaim.Reclamation | None:
        self._tenants_seen += len(tenants)
        with self._occupancy.ledger.without(self._occupancy.leaving):
            return reclaim.find(self._occupancy, versions, tenants, free)

    def _take_back(self, gang: WaitingGang, found: reclaim.Reclamation) -> None:
        occupancy = self._occupancy
        evictions: list[Eviction] = [Preempt(gang, pod, reclaims=True) for pod in found.pods]
        evictions += found.evictions
        if not evictions and (placement := occupancy.fit(found.gang)):
            self._admission.start(gang, placement)
            return
        for eviction in evictions:
            occupancy.evict(eviction)
        occupancy.keep(found.placement.bookings(gang), 0)
        self._admission.wait(gang, WaitReason.RECLAIMING)
