"""Preemption of gangs and ordinary pods of a lower priority.

Gangs that yield to a shorter one count as the next priority up, so that both kinds can make room
together. What the waiter lacks is either room on the nodes, or room under its team's limit.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from paceline_scheduler.model.records import Gang, OrdinaryPod, RunningGang, Tenant, WaitingGang
from paceline_scheduler.queue import victims
from paceline_scheduler.queue.auction import Awards
from paceline_scheduler.queue.decisions import PREEMPTED, Evict, Eviction, Preempt
from paceline_scheduler.queue.eviction import shorter
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import rank
from paceline_scheduler.queue.victims import bookings_of

_MAX_FOR_LIMIT = 64


def for_room(
    occupancy: Occupancy, awards: Awards, gang: WaitingGang, pods: Sequence[OrdinaryPod]
) -> list[Eviction] | None:
    """The evictions after which the gang fits: empty if enough is leaving, None if none do."""
    running, bidders = occupancy.running, awards.models
    if gang.name in bidders:  # between two of them, the auction has decided
        running = [g for g in running if g.priority < gang.priority or g.name not in bidders]
    # At equal priority a gang goes first: it is made to be restarted, and a service may not be.
    candidates: list[Tenant] = [*_candidates(occupancy, gang, running), *pods]
    candidates.sort(key=lambda tenant: tenant.priority)
    candidates = occupancy.quotas.unguarded(gang, candidates)
    if not candidates and not occupancy.leaving:
        return None
    chosen = occupancy.fewest_victims(gang, candidates)
    if chosen and (owners := _would_reclaim(occupancy, gang, chosen)):
        chosen = occupancy.fewest_victims(gang, [each for each in candidates if each not in owners])
        if chosen and _would_reclaim(occupancy, gang, chosen):
            return None
    if chosen is None:
        return None
    return _in_place(occupancy, gang, [_eviction(victim, gang) for victim in chosen])


def for_limit(occupancy: Occupancy, gang: WaitingGang) -> list[Eviction]:
    """The evictions in the gang's own team after which it fits within the limit, if any do."""
    quotas = occupancy.quotas

    def fits_without(gangs: Sequence[RunningGang]) -> bool:
        with quotas.without(bookings_of(gangs)):
            return quotas.place(gang) is not None

    lesser = _candidates(occupancy, gang, occupancy.running_of_team(gang))
    lesser = victims.within_budgets(occupancy.ledger, gang, lesser, occupancy.disruptions)
    counts = range(1, min(len(lesser), _MAX_FOR_LIMIT) + 1)
    chosen = next((lesser[:count] for count in counts if fits_without(lesser[:count])), [])
    for victim in chosen[:-1]:
        if fits_without(rest := [other for other in chosen if other is not victim]):
            chosen = rest
    return [_eviction(victim, gang) for victim in chosen]


def _in_place(occupancy: Occupancy, gang: Gang, evictions: list[Eviction]) -> list[Eviction]:
    """The evictions, in which a victim that regroups loses only spare workers if those suffice."""
    ledger = occupancy.ledger
    for position, each in enumerate(evictions):
        if not isinstance(each, Evict) or not (victim := each.gang).can_spare(()):
            continue
        useful = [b for b in reversed(victim.bookings[1:]) if b.node in ledger.usable(gang)]
        spare = useful[: len(victim.bookings) - victim.min_size]
        others = (booking for other in evictions if other is not each for booking in other.gone)
        with ledger.without([*occupancy.leaving, *others]):
            taken = victims.fewest(ledger, gang, [replace(victim, bookings=(b,)) for b in spare])
        if taken:
            evictions[position] = replace(each, only=tuple(bookings_of(taken)))
    return evictions


def _would_reclaim(occupancy: Occupancy, gang: Gang, chosen: Sequence[Tenant]) -> list[Tenant]:
    """The victims whose own guaranteed devices the gang would borrow. They would evict it."""
    quotas, team = occupancy.quotas, occupancy.quotas.team(gang.namespace)
    owners = [
        victim
        for victim in chosen
        if isinstance(victim, RunningGang)
        and (other := quotas.team(victim.namespace)) is not team
        and other.guaranteed
    ]
    if not owners:
        return []
    with quotas.without(bookings_of(chosen)):
        with occupancy.ledger.without(occupancy.leaving):
            placement = quotas.place(gang.smallest())
        if placement is None or quotas.covers(gang, placement):
            return []
        taken = placement.bookings(gang)
        return [
            owner
            for owner in owners
            if occupancy.crowds_out(
                taken, [v.first(v.size) for v in quotas.within_guarantee(owner)]
            )
        ]


def _candidates(
    occupancy: Occupancy, waiter: Gang, running: Iterable[RunningGang]
) -> list[RunningGang]:
    """The gangs that may make way, in the order in which they should."""
    if not waiter.may_preempt:
        return []
    policy, unprotected = occupancy.policy, [gang for gang in running if not gang.protected]

    def loss(gang: RunningGang) -> tuple[int, int, float]:
        restarts = gang.unsaved_seconds * len(gang.bookings) / policy.restart_seconds
        return gang.priority, int(math.log2(1 + restarts)), -rank(gang, policy)

    lower = [gang for gang in unprotected if gang.priority < waiter.priority]
    longer = shorter.candidates(waiter, unprotected, policy, occupancy.now)
    return sorted([*lower, *longer], key=loss)


def _eviction(victim: Tenant, gang: WaitingGang) -> Eviction:
    if isinstance(victim, OrdinaryPod):
        return Preempt(gang, victim)
    if victim.priority < gang.priority:
        return Evict(victim, PREEMPTED, "to make room for a gang that has a higher priority")
    return shorter.eviction(victim)
