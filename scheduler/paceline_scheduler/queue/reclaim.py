"""Finds room that is not free yet: by evicting gangs, or by waiting for them to end."""

import math
from collections.abc import Iterable, Sequence

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.placement.cost import CostModel, Prediction
from paceline_scheduler.placement.ledger import Host, Ledger, Room
from paceline_scheduler.queue.ordering import Order, Policy, length, rank, remaining

# A gang yields only to one that is this many times shorter, by this many restarts' time.
_MUCH_SHORTER, _WORTH_RESTARTS = 2, 5
# A gang that has just started is left to run for this many restarts' time.
_SETTLE_RESTARTS = 2


def evictable(
    waiter: Gang, running: Iterable[RunningGang], policy: Policy, now: float
) -> list[RunningGang]:
    """The gangs that may make way for `waiter`, those that should do so first in front."""
    if not waiter.may_preempt:
        return []
    # An unknown length earns an early start only if the room can be taken back.
    short = policy.order is Order.SHORTEST and (waiter.resumable or remaining(waiter) is not None)
    bar = _MUCH_SHORTER * length(waiter) + _WORTH_RESTARTS * policy.restart_seconds
    waiter_rank, settled = rank(waiter, policy), now - _SETTLE_RESTARTS * policy.restart_seconds

    def yields(gang: RunningGang) -> bool:
        # Only within a namespace: lengths come from the jobs themselves, and can be forged.
        return (
            gang.resumable
            and gang.namespace == waiter.namespace
            and gang.released_at <= settled
            and length(gang) > bar
            and rank(gang, policy) > waiter_rank
        )

    def loss(gang: RunningGang) -> tuple[int, int, float]:
        restarts = gang.unsaved_seconds * len(gang.bookings) / policy.restart_seconds
        return gang.priority, int(math.log2(1 + restarts)), -rank(gang, policy)

    lesser = (
        gang
        for gang in running
        if not gang.protected
        and (
            gang.priority < waiter.priority
            or (short and gang.priority == waiter.priority and yields(gang))
        )
    )
    return sorted(lesser, key=loss)


def fewest(
    ledger: Ledger, waiter: Gang, candidates: Sequence[RunningGang]
) -> list[RunningGang] | None:
    """The victims after which `waiter` fits, none of them needless. None if all would not do."""
    needed = first_that_suffice(ledger, waiter, candidates)
    if not needed or len(needed) == 1:
        return needed
    room = Room(ledger, waiter)
    for gang in candidates:
        if gang.priority <= needed[-1].priority and len(gang.bookings) > 1:
            with ledger.without(gang.bookings):
                alone = _recount(room, gang)
            _recount(room, gang)
            if alone:
                return [gang]
    victims = []
    with ledger.without(booking for gang in needed for booking in gang.bookings):
        room, spared = Room(ledger, waiter), []
        for gang in reversed(needed):
            ledger.book(gang.bookings)
            if _recount(room, gang):
                spared.append(gang)
            else:
                ledger.release(gang.bookings)
                _recount(room, gang)
                victims.append(gang)
        ledger.release(booking for gang in spared for booking in gang.bookings)
    return victims


def first_that_suffice(
    ledger: Ledger, waiter: Gang, gangs: Iterable[RunningGang]
) -> list[RunningGang] | None:
    """The shortest prefix of `gangs` without which `waiter` fits."""
    room, usable = Room(ledger, waiter), ledger.eligible(waiter)
    gone: list[RunningGang] = []
    try:
        for gang in gangs:
            if room.enough:
                break
            if any(booking.node in usable for booking in gang.bookings):
                ledger.release(gang.bookings)
                gone.append(gang)
                _recount(room, gang)
        return gone if room.enough else None
    finally:
        ledger.book(booking for gang in gone for booking in gang.bookings)


def predict(ledger: Ledger, gang: RunningGang) -> Prediction | None:
    """The step where the gang runs now. None if one of its nodes has gone."""
    if not gang.bookings or any(booking.node not in ledger.hosts for booking in gang.bookings):
        return None
    workers: dict[Host, int] = {}
    for booking in gang.bookings:
        workers[ledger.hosts[booking.node]] = workers.get(ledger.hosts[booking.node], 0) + 1
    model = CostModel(gang, ledger.survey)
    if gang.demand.gpus:
        return model.predict(workers)
    with ledger.without(gang.bookings):  # or its threads would be their own rivals
        return model.predict(workers)


def seconds_left(ledger: Ledger, gang: RunningGang) -> float:
    """Infinite if unknown."""
    if gang.steps_left is None or remaining(gang) is None or not (step := predict(ledger, gang)):
        return math.inf
    return gang.steps_left * step.step


def _recount(room: Room, gang: RunningGang) -> bool:
    room.recount(booking.node for booking in gang.bookings)
    return room.enough
