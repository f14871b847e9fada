"""Eviction of a long gang for a much shorter one of the same priority."""

import math
from collections.abc import Iterable

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.queue.decisions import YIELDED, Evict
from paceline_scheduler.queue.ordering import Order, Policy, known_length, length, rank


def candidates(
    waiter: Gang, running: Iterable[RunningGang], policy: Policy, now: float
) -> list[RunningGang]:
    """Gangs of the waiter's own namespace: lengths come from the jobs, and can be forged."""
    # An unknown length earns an early start only if the room can be taken back.
    if policy.order is not Order.SHORTEST or not (
        waiter.resumable or known_length(waiter) < math.inf
    ):
        return []
    least_length = policy.length_ratio * length(waiter) + policy.payback_seconds
    waiter_rank = rank(waiter, policy)
    return [
        gang
        for gang in running
        if (gang.namespace, gang.priority) == (waiter.namespace, waiter.priority)
        and policy.may_yield(gang, now)
        and length(gang) > least_length
        and rank(gang, policy) > waiter_rank
    ]


def eviction(victim: RunningGang) -> Evict:
    return Evict(victim, YIELDED, "to make room for a gang that is much shorter")
