"""Eviction of a gang that would gain clearly from a restart, on faster nodes, more or fewer.

A gang that regroups moves without one, if the new room is free while it still holds the old.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice

from paceline_scheduler.model.records import Booking, Footprint, Gang, RunningGang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue import auction, joins
from paceline_scheduler.queue.auction import Awards
from paceline_scheduler.queue.decisions import MOVED, Evict, Relocate
from paceline_scheduler.queue.eviction import outbid, reclaim, trial, unbalanced
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import Policy, rank, standing
from paceline_scheduler.queue.progress import predict
from paceline_scheduler.queue.quotas import devices_of
from paceline_scheduler.queue.victims import bookings_of
from paceline_scheduler.queue.whole_nodes import Scattered

# Placing is costly, so each look tries only a few of the gangs that might gain.
_TRIES, _WINNERS_TRIED = 4, 16

_Offers = Iterator[tuple[RunningGang, Placement | None]]
"""Gangs, each with the best room that it would get after a restart."""
_Pays = Callable[[RunningGang, Policy, float, float, bool], bool]
"""Whether to go from the present step to the better, and by whether that is measured."""


def in_place(occupancy: Occupancy, awards: Awards, blocked: Sequence[Gang]) -> Relocate | None:
    """The first move that pays and needs no restart. The gang keeps its size."""
    policy, now = occupancy.policy, occupancy.now
    if now < occupancy.cooldowns.next_move:
        return None
    movable = [
        g.first(len(g.bookings)) for g in occupancy.running if policy.may_move_in_place(g, now)
    ]
    offers = _on_free_room(occupancy, awards, movable, blocked, _pays_in_place)
    for gang, better, why in _paying(occupancy, offers, _pays_in_place):
        nodes = tuple((Counter(better.nodes) - Counter(b.node for b in gang.bookings)).elements())
        leaving = _not_on(gang.bookings, better.nodes)
        # Its workers join one by one, so for a while it has both models.
        models = devices_of(occupancy.ledger, (*gang.bookings, *better.bookings(gang)))
        if nodes and (gang.mixes or len(models) < 2) and joins.room_on(occupancy, gang, nodes):
            return Relocate(gang, leaving, nodes, why)
    return None


def _not_on(bookings: Sequence[Booking], nodes: Sequence[str]) -> tuple[Booking, ...]:
    """The workers for which `nodes` has no place where they are. The lowest stay."""
    places, left = Counter(nodes), []
    for booking in bookings:
        places[booking.node] -= 1
        if places[booking.node] < 0:
            left.append(booking)
    return tuple(left)


def evictions(occupancy: Occupancy, awards: Awards, blocked: Sequence[Gang]) -> list[Evict]:
    """The first move that pays. `blocked` are the gangs that wait for room."""
    if occupancy.now < occupancy.cooldowns.next_move:
        return []
    if faster := unbalanced.eviction(occupancy):
        return [faster]
    movable = [g for g in occupancy.running if occupancy.policy.may_move(g, occupancy.now)]
    offers = chain(
        _on_won_model(occupancy, awards),
        _on_free_room(occupancy, awards, movable, blocked, _pays),
        _on_guarantee(occupancy, movable, blocked),
    )
    if found := next(_paying(occupancy, offers, _pays), None):
        return [Evict(found[0], MOVED, found[2])]
    if together := _to_whole_nodes(occupancy, awards, movable):
        return together
    return [tried] if not blocked and (tried := trial.eviction(occupancy, movable)) else []


def _paying(
    occupancy: Occupancy, offers: _Offers, pays: _Pays
) -> Iterator[tuple[RunningGang, Placement, str]]:
    for gang, better in offers:
        if not better or not (present := predict(occupancy.ledger, gang)):
            continue
        hosts = occupancy.ledger.hosts
        models = {hosts[node].model_for(gang) for node in better.nodes}
        other = models != {hosts[node].model_for(gang) for node, _ in gang.bookings}
        # Within one model, nodes differ by measurements that wander.
        sure = other and models <= gang.workload.seconds.keys()
        if pays(gang, occupancy.policy, present.step, better.prediction.step, sure):
            yield gang, better, _why(gang, present.step, better)


def _to_whole_nodes(
    occupancy: Occupancy, awards: Awards, movable: Sequence[RunningGang]
) -> list[Evict]:
    """A scattered gang, and the smaller ones with which it changes places."""
    policy, now = occupancy.policy, occupancy.now
    hopeful: dict[RunningGang, tuple[Scattered, float]] = {}
    for gang in (each for each in movable if len(each.bookings) > 1):
        nodes = [booking.node for booking in gang.bookings]
        # A gang that has lost its model in the auction is about to leave in any case.
        if len(set(nodes)) < 2 or gang.name in awards.displaced:
            continue
        if present := predict(occupancy.ledger, gang):
            scattered = Scattered(occupancy, gang.as_mover(), nodes, present.step)
            if scattered.layouts:
                hopeful[gang] = scattered, present.step
    for gang in _a_few(list(hopeful), policy, now):
        scattered, step = hopeful[gang]
        with occupancy.quotas.without(gang.bookings):
            found = scattered.by_moving(others=gang.may_preempt)
        if found:
            kept = found.placement.bookings(gang)
            return [Evict(gang, MOVED, _why(gang, step, found.placement), kept), *found.evictions]
    return []


def _why(gang: RunningGang, step: float, better: Placement) -> str:
    return (
        f"to run on {len(better.nodes)} workers at {better.prediction.step:.3g} s per step,"
        f" not {len(gang.bookings)} at {step:.3g} s"
    )


def _on_won_model(occupancy: Occupancy, awards: Awards) -> _Offers:
    winners = (
        (gang, replace(gang, only_model=model))
        for gang in occupancy.running
        if gang.name in awards.displaced and (model := awards.models[gang.name])
    )
    for gang, winner in islice(winners, _WINNERS_TRIED):
        with occupancy.ledger.without(bookings_of(outbid.candidates(occupancy, awards, winner))):
            better = occupancy.quotas.place_again(winner)
        if better and auction.award_on_return(occupancy, awards, gang) == winner.only_model:
            yield gang, better


def _on_free_room(
    occupancy: Occupancy,
    awards: Awards,
    movable: Sequence[RunningGang],
    blocked: Sequence[Gang],
    pays: _Pays,
) -> _Offers:
    ledger, policy, now = occupancy.ledger, occupancy.policy, occupancy.now
    # A gang that is behind a waiting one would lose its room altogether.
    first = min((standing(gang, policy) for gang in blocked), default=(math.inf, 0))
    best_free: dict[Hashable, list[Host]] = {}
    hopeful: list[RunningGang] = []
    for gang in movable:
        if (hosts := best_free.get((mover := gang.as_mover()).needs)) is None:
            hosts = best_free[mover.needs] = _best_free(ledger, mover)
        if not hosts or (blocked and standing(gang, policy) >= first):
            continue
        if present := predict(ledger, gang):
            model = StepPredictor(gang, ledger.survey)
            at_best = 1 / (gang.size * max(map(model.rate, hosts)))
            if len(gang.bookings) < gang.size or pays(
                gang,
                policy,
                present.step,
                min(at_best, present.compute),
                len(gang.workload.seconds) > 1,
            ):
                hopeful.append(gang)
    for gang in _a_few(hopeful, policy, now):
        # On its return it would be held to the model that it wins then, whatever else is free.
        won = auction.award_on_return(occupancy, awards, gang)
        yield gang, occupancy.quotas.place_again(replace(gang, only_model=won or ""))


def _on_guarantee(
    occupancy: Occupancy, movable: Sequence[RunningGang], blocked: Sequence[Gang]
) -> _Offers:
    """Offers of a team's own devices, which others have borrowed."""
    quotas, policy, now = occupancy.quotas, occupancy.policy, occupancy.now
    ledger, hopeful, borrowed = quotas.ledger, [], cache(quotas.borrowed)
    if not quotas.teams:
        return
    # On its return, a gang would find the guarantee kept for a teammate that is ahead of it.
    first: dict[str, tuple[float, float]] = {}
    for waiter in (each for each in blocked if each.demand.gpus):
        name, place = quotas.team(waiter.namespace).name, standing(waiter, policy)
        first[name] = min(place, first.get(name, place))
    for gang in movable:
        team = quotas.team(gang.namespace)
        if not (team.guaranteed and gang.demand.gpus):
            continue
        if team.name in first and standing(gang, policy) >= first[team.name]:
            continue
        room = quotas.unused(team)
        if len({booking.node for booking in gang.bookings}) > 1:  # fewer nodes might be faster
            room = room + devices_of(ledger, gang.bookings) - borrowed(team)
        if room:
            cost, gpus = StepPredictor(gang, ledger.survey), gang.gpus(gang.size)
            models = [model for model, count in room.items() if count >= gpus]
            at_best = min(map(cost.seconds_on, models), default=None)
            if len(gang.bookings) < gang.size or (
                at_best
                and (present := predict(ledger, gang))
                and _pays(gang, policy, present.step, at_best / gpus, sure=False)
            ):
                hopeful.append(gang)
    for gang in _a_few(hopeful, policy, now):
        # As it would be served on its return: before any room is reserved.
        with quotas.without(gang.bookings), ledger.without(occupancy.reserved_for_later):
            free = quotas.place(mover := gang.as_mover())
            versions = reclaim.worth_trying(occupancy, mover, free)
            found = reclaim.find(occupancy, versions, occupancy.running, free) if versions else None
        yield gang, found.placement if found else None


def _a_few(hopeful: Sequence[RunningGang], policy: Policy, now: float) -> list[RunningGang]:
    tried = random.Random(now).sample(hopeful, min(_TRIES, len(hopeful)))
    return sorted(tried, key=lambda gang: rank(gang, policy))


def _best_free(ledger: Ledger, gang: RunningGang) -> list[Host]:
    """For each device model, the node with room on which a worker would get the most of one."""
    model, best = StepPredictor(gang, ledger.survey), dict[str, Host]()
    # Without its labels and anti-affinity, so that the answer serves all gangs of equal needs.
    requests = Footprint(gang.demand.footprint.requests)
    for host in ledger.vacant(gang):
        if host.slots(requests):
            name = host.model_for(gang)
            best[name] = max(best.get(name, host), host, key=model.devices)
    return list(best.values())


def _pays(gang: RunningGang, policy: Policy, present: float, better: float, sure: bool) -> bool:
    return policy.pays(gang, present, better, gang.unsaved_seconds, sure=sure)


def _pays_in_place(
    gang: RunningGang, policy: Policy, present: float, better: float, sure: bool
) -> bool:
    return policy.pays_in_place(gang, present, better, sure=sure)
