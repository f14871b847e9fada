"""Eviction of a gang that holds room with only some of its workers, or of just its newcomers."""

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.queue.decisions import INCOMPLETE, Evict
from paceline_scheduler.queue.ordering import Policy


def eviction(gang: RunningGang, policy: Policy, now: float) -> Evict | None:
    if gang.unbound_since is None or now - gang.unbound_since < policy.bind_seconds:
        return None
    if gang.regrouping:
        why = f"because it found no node within {policy.bind_seconds:.0f} s"
        return Evict(gang, INCOMPLETE, why, only=gang.regrouping.unbound)
    why = f"because not all of its workers found a node within {policy.bind_seconds:.0f} s"
    return Evict(gang, INCOMPLETE, why)
