"""Eviction of borrowers from a team's guaranteed devices.

Only a gang within its team's guarantee reclaims, and only from teams beyond theirs. What it takes
is then covered, and so safe from them: two teams cannot evict each other in turn. Cores and
memory are guaranteed to nobody, so whoever holds only those may be evicted too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline_scheduler.model.records import (
    Booking,
    Gang,
    OrdinaryPod,
    RunningGang,
    Tenant,
    others_than,
)
from paceline_scheduler.model.teams import Team
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.placement.sharding import holds_on, room_on
from paceline_scheduler.queue.decisions import RECLAIMED, Evict
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.quotas import Quotas, devices_of
from paceline_scheduler.queue.victims import bookings_of, fewest

_WHY = "because the team that is guaranteed its devices asks for them"


class Reclamation(NamedTuple):
    """How a gang gets its team's devices."""

    gang: Gang
    """Held to the size and the models that it gets."""
    placement: Placement
    evictions: list[Evict]
    pods: list[OrdinaryPod]


def worth_trying(occupancy: Occupancy, gang: Gang, free: Placement | None) -> list[Gang]:
    """The gang's versions within the guarantee that might be clearly faster than `free`."""
    quotas, speedup = occupancy.quotas, occupancy.policy.min_speedup
    versions = quotas.within_guarantee(gang)
    if not versions or free is None:
        return versions
    if gang.demand.devices.slowest:
        return []
    team, cost = quotas.team(gang.namespace), StepPredictor(gang, quotas.ledger.survey)
    if quotas.covers(gang, free):
        # It has what was promised, unless a faster model was promised by name.
        named = quotas.named(team)
        versions = [
            each if each.size > len(free.nodes) else replace(each, models=named & _models(each))
            for each in versions
        ]
    return [
        each
        for each in versions
        if each.models
        and speedup * min(map(cost.seconds_on, each.models)) / each.gpus(each.size)
        < _seconds(gang, free)
    ]


def find(
    occupancy: Occupancy,
    versions: Sequence[Gang],
    tenants: Sequence[Tenant],
    free: Placement | None,
) -> Reclamation | None:
    """None if borrowers do not hold what the gang needs, or `free` is about as fast."""
    quotas, speedup = occupancy.quotas, occupancy.policy.min_speedup
    ledger, team = quotas.ledger, quotas.team(versions[0].namespace)
    others = _evictable(occupancy, team, tenants)
    options = [(v, found) for v in versions if (found := _if_all_left(quotas, v, others))]
    if not options:
        return None
    version, best = min(options, key=lambda option: _seconds(*option))
    if free and _seconds(version, free) <= speedup * _seconds(version, best):
        return None
    gang, models = version.first(len(best.nodes)), devices_of(ledger, best.bookings(version)).keys()
    if free or models <= quotas.named(team):
        gang = replace(gang, models=frozenset(models))
    way = _least_harmful(quotas, gang, others)
    if way and _seconds(gang, way.placement) > speedup * _seconds(gang, best):
        # Borrowers have cut up its nodes. Scattered devices are not what the team was promised.
        elsewhere = frozenset(ledger.hosts).difference(best.nodes)
        return _least_harmful(quotas, replace(gang, barred=elsewhere), others) or way
    return way


def _evictable(occupancy: Occupancy, team: Team, tenants: Sequence[Tenant]) -> list[Tenant]:
    quotas, borrows = occupancy.quotas, dict[str, bool]()

    def may_go(tenant: Tenant) -> bool:
        if (other := quotas.team(tenant.namespace)) is team:
            return False
        if isinstance(tenant, OrdinaryPod):
            stays = tenant.critical or other.exempt_pods
            has_gpus = bool(devices_of(quotas.ledger, tenant.bookings))
        else:
            stays, has_gpus = occupancy.cooldowns.is_pinned(tenant), tenant.demand.gpus > 0
        if other.name not in borrows:
            borrows[other.name] = bool(quotas.borrowed(other))
        return not stays and (not has_gpus or borrows[other.name])

    return list(filter(may_go, tenants))


def _least_harmful(quotas: Quotas, gang: Gang, others: Sequence[Tenant]) -> Reclamation | None:
    ledger = quotas.ledger
    for choices in _choices(quotas, gang, _in_the_way(ledger, gang, others)):
        if ways := [way for choice in choices if (way := _with(ledger, gang, choice, others))]:
            return min(ways, key=_harm)
    return None


def _models(gang: Gang) -> frozenset[str]:
    return gang.models or frozenset()


def _seconds(gang: Gang, placement: Placement) -> float:
    """While its compute is only a guess, so is what the exchange would add."""
    prediction = placement.prediction
    return prediction.step if gang.workload.compute_is_known else prediction.compute


def _in_the_way(ledger: Ledger, gang: Gang, others: Sequence[Tenant]) -> list[Tenant]:
    """The tenants of nodes that it could use, with the least to lose first."""
    usable = ledger.usable(gang)
    found = (other for other in others if any(node in usable for node, _ in other.bookings))
    return sorted(found, key=lambda other: (*_standing(other), _unsaved(other)))


def _largest_first(tenants: Sequence[Tenant]) -> list[Tenant]:
    return sorted(tenants, key=lambda other: (*_standing(other), -_gpus(other)))


def _regrouping_first(tenants: Sequence[Tenant]) -> list[Tenant]:
    return sorted(tenants, key=lambda other: (*_standing(other), not _regroups(other)))


def _regroups(tenant: Tenant) -> bool:
    return isinstance(tenant, RunningGang) and tenant.can_spare(())


def _standing(tenant: Tenant) -> tuple[bool, bool, int]:
    """A gang goes before a pod: it is made to be restarted, and a notebook is not."""
    return isinstance(tenant, OrdinaryPod), tenant.protected, tenant.priority


def _if_all_left(quotas: Quotas, gang: Gang, others: Sequence[Tenant]) -> Placement | None:
    ledger, tenants = quotas.ledger, _in_the_way(quotas.ledger, gang, others)
    for order in (tenants, _largest_first(tenants)):
        with ledger.without(bookings_of(quotas.borrowers(order, in_part=True))):
            if placement := place_gang(ledger, gang):
                return placement
    return None


def _choices(quotas: Quotas, gang: Gang, tenants: Sequence[Tenant]) -> Iterator[list[list[Tenant]]]:
    """Lists from which to take victims, the mildest kind first: workers that elastic gangs can
    spare, then gangs that only borrow, then gangs that borrow in part."""
    orders, usable = (tenants, _largest_first(tenants)), quotas.ledger.usable(gang)

    def spare_workers(other: Tenant) -> list[Tenant]:
        if isinstance(other, OrdinaryPod) or other.demands:
            return []
        useful = [booking for booking in reversed(other.bookings) if booking.node in usable]
        return [replace(other, bookings=(each,)) for each in _spare(quotas.ledger, other, useful)]

    elastic = (*orders, _regrouping_first(tenants)) if any(map(_regroups, tenants)) else orders
    yield [
        quotas.borrowers(w for other in order for w in spare_workers(other)) for order in elastic
    ]
    yield [quotas.borrowers(order) for order in orders]
    yield [quotas.borrowers(order, in_part=True) for order in orders]


def _spare(ledger: Ledger, gang: RunningGang, useful: list[Booking]) -> list[Booking]:
    """Those of its workers that could all go, and leave its least size and room for its state."""
    if state := gang.workload.divided_bytes:
        rooms = {n: room_on(ledger.hosts[n], gang) for n, _ in gang.bookings if n in ledger.hosts}
        surplus, needless = sum(rooms.get(node, 0) for node, _ in gang.bookings) - state, []
        for booking in useful:
            if rooms[booking.node] <= surplus:
                surplus -= rooms[booking.node]
                needless.append(booking)
        useful = needless
    return useful[: max(0, len(gang.bookings) - gang.min_size)]


def _with(
    ledger: Ledger, gang: Gang, choice: Sequence[Tenant], others: Sequence[Tenant]
) -> Reclamation | None:
    if (taken := fewest(ledger, gang, choice)) is None:
        return None
    with ledger.without(bookings_of(taken)):
        if (placement := place_gang(ledger, gang)) is None:
            return None
    pods = [each for each in taken if isinstance(each, OrdinaryPod)]
    names = {each.name for each in taken if isinstance(each, RunningGang)}
    evicted = [each for each in others if isinstance(each, RunningGang) and each.name in names]
    with ledger.without(bookings_of([*evicted, *pods])):
        ledger.book(claimed := placement.bookings(gang))
        evictions = [_eviction(other, _keep(ledger, other)) for other in evicted]
        ledger.release([*claimed, *(booking for each in evictions for booking in _left(each))])
    return Reclamation(gang, placement, evictions, pods)


def _left(eviction: Evict) -> tuple[Booking, ...]:
    """The room that its gang still has afterwards."""
    return eviction.kept or others_than(eviction.gang.bookings, eviction.gone)


def _eviction(victim: RunningGang, kept: tuple[Booking, ...]) -> Evict:
    if kept and victim.can_spare(gone := others_than(victim.bookings, kept)):
        return Evict(victim, RECLAIMED, _WHY, only=gone)
    return Evict(victim, RECLAIMED, f"{_WHY}, and starts again smaller" if kept else _WHY, kept)


def _keep(ledger: Ledger, gang: RunningGang) -> tuple[Booking, ...]:
    """Book those of its workers that still have room, if they are enough."""
    kept: list[Booking] = []
    for booking in gang.bookings:
        if (host := ledger.hosts.get(booking.node)) and host.slots(booking.footprint):
            ledger.book([booking])
            kept.append(booking)
    nodes = (booking.node for booking in kept)
    if gang.min_size <= len(kept) < len(gang.bookings) and holds_on(ledger, gang, nodes):
        return tuple(kept)
    ledger.release(kept)
    return ()


def _gpus(tenant: Tenant) -> int:
    return tenant.gpus_held if isinstance(tenant, RunningGang) else 0


def _unsaved(tenant: Tenant) -> float:
    return tenant.unsaved_seconds * max(1, _gpus(tenant)) if isinstance(tenant, RunningGang) else 0


def _harm(reclamation: Reclamation) -> tuple[float, ...]:
    gangs = [victim.gang for victim in reclamation.evictions]
    stopped = sum(not _left(victim) for victim in reclamation.evictions)
    restarted = [victim.gang for victim in reclamation.evictions if not victim.only]
    priority = max((gang.priority for gang in gangs), default=0)
    protected = sum(gang.protected for gang in gangs)
    pods = len(reclamation.pods)
    return (
        pods,
        protected,
        priority,
        stopped,
        len(restarted),
        len(gangs),
        sum(map(_unsaved, restarted)),
    )
