"""Room for the newcomers of gangs that regroup. Nobody is evicted for one."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import standing
from paceline_scheduler.queue.progress import predict

# Placing is costly, so a cycle tries only so many of the gangs that might grow.
_TRIES = 8


def replace_lost(occupancy: Occupancy, gang: RunningGang) -> None:
    """Give a gang the workers that it needs. Until their pods and the room are there, keep it."""
    state = gang.regrouping
    if not state or not state.needed or not _may_join(occupancy, gang):
        return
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
    if not gang.is_steady or gang.name in occupancy.started or occupancy.cooldowns.is_pinned(gang):
        return False
    return _may_join(occupancy, gang) and bool(occupancy.ledger.vacant(gang))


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
    return occupancy.quotas.place(replace(gang, size=most, min_size=least, unplanned=most))
