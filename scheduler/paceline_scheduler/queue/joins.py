"""Room for the newcomers of gangs that regroup. Nobody is evicted for one."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from paceline_scheduler.model.records import Gang, Regrouping, RunningGang, Transfer
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import standing
from paceline_scheduler.queue.progress import predict
from paceline_scheduler.queue.quotas import devices_of

# Placing is costly, so a cycle tries only so many of the gangs that might grow.
_TRIES = 8


def serve(occupancy: Occupancy, gang: RunningGang) -> None:
    """Start the newcomers that cannot wait for the queue. Until they can start, keep their room."""
    if not (state := gang.regrouping) or not _may_join(occupancy, gang):
        return
    if state.needed:
        _replace_lost(occupancy, gang, state)
    elif due := [t for t in state.transfers if occupancy.now < t.until and not t.released]:
        _start_successors(occupancy, gang, due)


def room_on(occupancy: Occupancy, gang: RunningGang, nodes: Sequence[str]) -> Placement | None:
    """For more workers on exactly these nodes."""
    return occupancy.fit_on(gang.first(len(nodes)), nodes)


def _start_successors(occupancy: Occupancy, gang: RunningGang, due: Sequence[Transfer]) -> None:
    if not (placement := room_on(occupancy, gang, [each.node for each in due])):
        return
    if all(each.gated for each in due):
        occupancy.complete(gang, placement, tuple(each.worker for each in due))
    else:
        occupancy.keep(placement.bookings(gang), 0)


def _replace_lost(occupancy: Occupancy, gang: RunningGang, state: Regrouping) -> None:
    if state.newcomers >= state.needed and (
        placement := _place(occupancy, gang, state.needed, state.needed)
    ):
        occupancy.complete(gang, placement)
        return
    with occupancy.ledger.without(occupancy.leaving):
        placement = _place(occupancy, gang, state.needed, state.needed)
    if placement:
        occupancy.keep(placement.bookings(gang), 0)


def grow(occupancy: Occupancy, blocked: Sequence[Gang]) -> None:
    """Give elastic gangs the room that the queue has left. `blocked` wait for room."""
    policy = occupancy.policy
    hopeful = [
        (gang, gang.regrouping.newcomers)
        for gang in occupancy.running
        if gang.regrouping and gang.regrouping.newcomers and _may_grow(occupancy, gang)
    ]
    tried = random.Random(occupancy.now).sample(hopeful, min(_TRIES, len(hopeful)))
    for gang, most in sorted(tried, key=lambda each: standing(each[0], policy)):
        if not (placement := _place(occupancy, gang, 1, most)):
            continue
        # Room is reserved only for the head of the queue. The rest must not be overtaken either.
        ahead = (each for each in blocked if standing(each, policy) <= standing(gang, policy))
        usable = (occupancy.ledger.usable(each) for each in ahead)
        wanted = any(node in nodes for nodes in usable for node in placement.nodes)
        if not wanted and _is_faster(occupancy, gang, placement):
            occupancy.complete(gang, placement)


def _may_grow(occupancy: Occupancy, gang: RunningGang) -> bool:
    """A gang that may not be evicted again would never give back what it takes."""
    if not gang.is_steady(occupancy.now) or gang.name in occupancy.started:
        return False
    free = _may_join(occupancy, gang) and not occupancy.cooldowns.is_pinned(gang)
    return free and bool(occupancy.ledger.vacant(gang))


def _is_faster(occupancy: Occupancy, gang: RunningGang, more: Placement) -> bool:
    ledger, added = occupancy.ledger, more.bookings(gang)
    present = predict(ledger, gang)
    ledger.book(added)
    larger = predict(ledger, replace(gang, bookings=gang.bookings + added))
    ledger.release(added)
    if not present or not larger:
        return False
    # While its compute is only a guess, so is what the exchange would add.
    known = gang.workload.compute_is_known
    gain = present.step - larger.step if known else present.compute - larger.compute
    steps = math.inf if gang.steps_left is None else gang.steps_left
    return gain > 0 and steps * gain >= occupancy.policy.payback_in_place(gang)


def _may_join(occupancy: Occupancy, gang: RunningGang) -> bool:
    cooldowns = occupancy.cooldowns
    if not gang.regrouping or gang.regrouping.seconds is None or gang.name in cooldowns.shrinking:
        return False
    return not cooldowns.holds_back(gang, occupancy.now)


def _place(occupancy: Occupancy, gang: RunningGang, least: int, most: int) -> Placement | None:
    """A model on which one worker ran out of memory still serves, if the others train on it."""
    small = gang.workload.too_small.difference(devices_of(occupancy.ledger, gang.bookings))
    workload = replace(gang.workload, too_small=small)
    more = replace(gang, size=most, min_size=least, unplanned=most, workload=workload)
    return occupancy.quotas.place(more)
