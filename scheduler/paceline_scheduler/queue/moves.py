"""Finds a running gang that would gain clearly from a restart, on faster nodes or on more."""

import random
from collections.abc import Hashable, Iterable
from dataclasses import replace

from paceline_scheduler.model.records import Footprint, RunningGang
from paceline_scheduler.placement.cost import CostModel
from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.queue.ordering import Policy, rank
from paceline_scheduler.queue.reclaim import predict

# A move must make a step this much faster, and save this many restarts' time. The gang must have
# run for a while first. Together these keep it from going back and forth.
_GAIN, _WORTH_RESTARTS, _SETTLE_RESTARTS = 1.25, 5, 5
# Placing is costly, so each look tries only a few of the gangs that might gain.
_TRIES = 4


def find(
    ledger: Ledger, running: Iterable[RunningGang], policy: Policy, now: float
) -> tuple[RunningGang, str] | None:
    """The gang, and what it gains in words."""
    settled = now - _SETTLE_RESTARTS * policy.restart_seconds
    best_free: dict[Hashable, list[Host]] = {}
    hopeful: list[RunningGang] = []
    for gang in running:
        if not gang.resumable or gang.protected or gang.released_at > settled:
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
    tried = random.Random(now).sample(hopeful, min(_TRIES, len(hopeful)))
    for gang in sorted(tried, key=lambda gang: rank(gang, policy)):
        if words := gain(ledger, gang, policy):
            return gang, words
    return None


def gain(ledger: Ledger, gang: RunningGang, policy: Policy) -> str | None:
    """What a restart on the best room would gain, in words. None if that is not worth it."""
    present = predict(ledger, gang)
    with ledger.without(gang.bookings):
        better = place_gang(ledger, _as_mover(gang))
    if not (present and better and _worth(gang, policy, present.step, better.prediction.step)):
        return None
    return (
        f"to run on {len(better.nodes)} workers at {better.prediction.step:.3g} s a step,"
        f" not {len(gang.bookings)} at {present.step:.3g} s"
    )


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
