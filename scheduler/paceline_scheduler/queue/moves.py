"""Finds a running gang that would gain clearly from a restart, on faster nodes or on more."""

import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from paceline_scheduler.model.records import Footprint, RunningGang
from paceline_scheduler.placement.cost import CostModel
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.placement.search import Placement
from paceline_scheduler.queue import guarantees
from paceline_scheduler.queue.ordering import Policy, rank
from paceline_scheduler.queue.quotas import Quotas, devices_of
from paceline_scheduler.queue.reclaim import predict

# A move must make a step this much faster, and save this many restarts' time. The gang must have
# run for a while first. Together these keep it from going back and forth.
_GAIN, _WORTH_RESTARTS, _SETTLE_RESTARTS = 1.25, 5, 5
# Placing is costly, so each look tries only a few of the gangs that might gain.
_TRIES = 4


def find(
    quotas: Quotas, running: Iterable[RunningGang], policy: Policy, now: float
) -> tuple[RunningGang, str] | None:
    """The gang, and what it gains in words."""
    ledger = quotas.ledger
    best_free: dict[Hashable, list[Host]] = {}
    hopeful: list[RunningGang] = []
    for gang in running:
        if not _may_move(gang, policy, now):
            continue
        if (needs := (mover := _as_mover(gang)).needs) not in best_free:
            best_free[needs] = _best_free(ledger, mover)
        if best_free[needs] and (present := predict(ledger, gang)):
            model = CostModel(gang, ledger.survey)
            at_best = 1 / (gang.size * max(map(model.rate, best_free[needs])))
            if len(gang.bookings) < gang.size or _worth(
                gang, policy, present.step, min(at_best, present.compute)
            ):
                hopeful.append(gang)
    for gang in _a_few(hopeful, policy, now):
        if words := gain(quotas, gang, policy):
            return gang, words
    return None


def find_on_guarantee(
    quotas: Quotas, running: Sequence[RunningGang], policy: Policy, now: float
) -> tuple[RunningGang, str] | None:
    """The same, for a gang that would gain from its team's devices, which others have borrowed."""
    ledger, hopeful, borrowed = quotas.ledger, [], cache(quotas.borrowed)
    for gang in running:
        team = quotas.team(gang.namespace)
        if not (team.guaranteed and gang.demand.gpus and _may_move(gang, policy, now)):
            continue
        room = quotas.unused(team)
        if len({booking.node for booking in gang.bookings}) > 1:  # fewer nodes might be faster
            room = room + devices_of(ledger, gang.bookings) - borrowed(team)
        if room:
            cost, gpus = CostModel(gang, ledger.survey), gang.gpus(gang.size)
            models = [model for model, count in room.items() if count >= gpus]
            at_best = min(map(cost.seconds_on, models), default=None)
            if len(gang.bookings) < gang.size or (
                at_best
                and (present := predict(ledger, gang))
                and _worth(gang, policy, present.step, at_best / gpus)
            ):
                hopeful.append(gang)
    for gang in _a_few(hopeful, policy, now):
        with quotas.without(gang.bookings):
            free = quotas.place(mover := _as_mover(gang))
            versions = guarantees.worth_reclaiming(quotas, mover, free)
            found = guarantees.reclaim(quotas, versions, running, free) if versions else None
        if found and (words := _gain_of(ledger, gang, found.placement, policy)):
            return gang, words
    return None


def gain(quotas: Quotas, gang: RunningGang, policy: Policy) -> str | None:
    """What a restart on the best room would gain, in words. None if that is not worth it."""
    with quotas.without(gang.bookings):
        better = quotas.place(_as_mover(gang))
    return _gain_of(quotas.ledger, gang, better, policy) if better else None


def obstacle(gang: RunningGang, policy: Policy, now: float) -> str:
    """Why a gang that runs below its size stays so, in words that seldom change."""
    if not gang.resumable:
        return "it has not reported a checkpoint from which it would resume"
    if gang.protected:
        return "a PodDisruptionBudget forbids the restart"
    if now < gang.released_at + (settle := _SETTLE_RESTARTS * policy.restart_seconds):
        return f"it is left to run for {settle:.0f} s first"
    if gang.steps_left is None:
        return "its length is unknown, so a restart might not pay"
    return f"no room is free that would make it {_GAIN} times faster, and repay the restart"


def _may_move(gang: RunningGang, policy: Policy, now: float) -> bool:
    settled = gang.released_at + _SETTLE_RESTARTS * policy.restart_seconds <= now
    return gang.resumable and settled and not gang.protected


def _a_few(hopeful: Sequence[RunningGang], policy: Policy, now: float) -> list[RunningGang]:
    tried = random.Random(now).sample(hopeful, min(_TRIES, len(hopeful)))
    return sorted(tried, key=lambda gang: rank(gang, policy))


def _gain_of(ledger: Ledger, gang: RunningGang, better: Placement, policy: Policy) -> str | None:
    present = predict(ledger, gang)
    if not (present and _worth(gang, policy, present.step, better.prediction.step)):
        return None
    return (
        f"to run on {len(better.nodes)} workers at {better.prediction.step:.3g} s per step,"
        f" not {len(gang.bookings)} at {present.step:.3g} s"
    )


def _as_mover(gang: RunningGang) -> RunningGang:
    """It may stay on a node that it avoids, but never moves to one."""
    if not gang.avoided:
        return gang
    own = {booking.node for booking in gang.bookings}
    return replace(gang, barred=frozenset(gang.avoided) - own, avoided=())


def _best_free(ledger: Ledger, gang: RunningGang) -> list[Host]:
    """For each device model, the node with room on which a worker would get the most of one."""
    model, best = CostModel(gang, ledger.survey), dict[str, Host]()
    # Without its labels and anti-affinity, so that the answer serves all gangs of equal needs.
    requests = Footprint(gang.demand.footprint.requests)
    for host in ledger.vacant(gang):
        if host.slots(requests):
            name = host.model_for(gang)
            best[name] = max(best.get(name, host), host, key=model.devices)
    return list(best.values())


def _worth(gang: RunningGang, policy: Policy, present: float, better: float) -> bool:
    saved = (gang.steps_left or 0) * (present - better)
    cost = _WORTH_RESTARTS * policy.restart_seconds + gang.unsaved_seconds
    return present >= _GAIN * better and saved >= cost
