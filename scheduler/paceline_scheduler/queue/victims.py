"""The search for the gangs and pods that must leave, or end, before a waiting gang fits."""

from collections import Counter
from collections.abc import Iterable, Sequence

from paceline_scheduler.model.records import (
    AnyTenant,
    Booking,
    DisruptionBudget,
    Gang,
    OrdinaryPod,
    Tenant,
)
from paceline_scheduler.placement.domains import attracts, hinders
from paceline_scheduler.placement.gangs import is_simple, place_gang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.room import Room


def preemptable(ledger: Ledger, waiter: Gang, pods: Iterable[OrdinaryPod]) -> list[OrdinaryPod]:
    """The pods that may make way for `waiter`. Their budgets would allow all of them at once."""
    usable = ledger.usable(waiter)
    lesser = (pod for pod in pods if waiter.may_preempt and pod.priority < waiter.priority)
    useful = (pod for pod in lesser if pod.bookings[0].node in usable)
    return within_budgets(ledger, waiter, sorted(useful, key=lambda pod: pod.priority), Counter())


def within_budgets(
    ledger: Ledger, waiter: Gang, tenants: Iterable[AnyTenant], spent: Counter[DisruptionBudget]
) -> list[AnyTenant]:
    """The tenants that their disruption budgets would let go together, the first ones first."""
    chosen = []
    for tenant in tenants:
        if tenant.budgets:
            usable, after = ledger.usable(waiter), spent + Counter(tenant.budgets)
            if any(after[budget] > budget.allowed for budget in tenant.budgets):
                continue
            if not any(booking.node in usable for booking in tenant.bookings):
                continue
            spent = after
        chosen.append(tenant)
    return chosen


def fewest(ledger: Ledger, waiter: Gang, candidates: Sequence[AnyTenant]) -> list[AnyTenant] | None:
    """The victims after which `waiter` fits, none of them needless. None if all would not do."""
    needed = first_that_suffice(ledger, waiter, candidates)
    if not needed or len(needed) == 1:
        return needed
    if not is_simple(ledger, waiter):
        for tenant in needed[::-1]:
            rest = [other for other in needed if other is not tenant]
            with ledger.without(bookings_of(rest)):
                needed = rest if place_gang(ledger, waiter) else needed
        return needed
    room = Room(ledger, waiter)
    for tenant in candidates:
        if tenant.priority <= needed[-1].priority and len(tenant.bookings) > 1:
            with ledger.without(tenant.bookings):
                alone = _recount(room, tenant)
            _recount(room, tenant)
            if alone:
                return [tenant]
    victims = []
    with ledger.without(bookings_of(needed)):
        room, spared = Room(ledger, waiter), []
        for tenant in reversed(needed):
            ledger.book(tenant.bookings)
            if _recount(room, tenant):
                spared.append(tenant)
            else:
                ledger.release(tenant.bookings)
                _recount(room, tenant)
                victims.append(tenant)
        ledger.release(bookings_of(spared))
    return victims


def first_that_suffice(
    ledger: Ledger, waiter: Gang, tenants: Sequence[AnyTenant]
) -> list[AnyTenant] | None:
    """The first of `tenants` without which `waiter` fits, in their order."""
    if not is_simple(ledger, waiter):
        return _in_the_way(ledger, waiter, tenants)
    room, usable = Room(ledger, waiter), ledger.eligible(waiter)
    gone: list[AnyTenant] = []
    try:
        for tenant in tenants:
            if room.enough:
                break
            if any(booking.node in usable for booking in tenant.bookings):
                ledger.release(tenant.bookings)
                gone.append(tenant)
                _recount(room, tenant)
        return gone if room.enough else None
    finally:
        ledger.book(bookings_of(gone))


def could_fit(ledger: Ledger, waiter: Gang, tenants: Sequence[Tenant]) -> bool:
    """Whether `waiter` would fit if all of `tenants` that it can do without were gone."""
    with ledger.without(bookings_of(_dispensable(waiter, tenants))):
        return place_gang(ledger, waiter.smallest()) is not None


def bookings_of(tenants: Iterable[Tenant]) -> list[Booking]:
    return [booking for tenant in tenants for booking in tenant.bookings]


def _dispensable(waiter: Gang, tenants: Sequence[AnyTenant]) -> list[AnyTenant]:
    """All but those that the gang's pod affinity asks to be near."""
    demands = [role.gang.demand for role in waiter.roles]
    return [
        t for t in tenants if not any(attracts(d, pod) for d in demands for _, pod in t.bookings)
    ]


def _in_the_way(
    ledger: Ledger, waiter: Gang, tenants: Sequence[AnyTenant]
) -> list[AnyTenant] | None:
    """Only a placement shows that such a gang fits. Those are costly, so each try doubles."""
    least = waiter.smallest()
    demands = [role.gang.demand for role in least.roles]

    def hampers(booking: Booking, nodes: Sequence[str]) -> bool:
        return booking.node in nodes or any(hinders(booking.footprint, d) for d in demands)

    tenants, count = _dispensable(least, tenants), 0
    while True:
        with ledger.without(bookings_of(tenants[:count])):
            placement = place_gang(ledger, least)
        if placement:
            nodes = placement.nodes
            needed = [t for t in tenants[:count] if any(hampers(b, nodes) for b in t.bookings)]
            # The search is greedy, so it must be seen to succeed with the others left in place.
            return needed if could_fit(ledger, least, needed) else tenants[:count]
        if count >= len(tenants):
            return None
        count = max(1, 2 * count)


def _recount(room: Room, tenant: Tenant) -> bool:
    room.recount([booking.node for booking in tenant.bookings])
    return room.enough
