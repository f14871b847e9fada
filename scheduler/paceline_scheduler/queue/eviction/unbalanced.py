"""Eviction of a gang that got mixed GPU models, and has turned out to keep even shares."""

from paceline_scheduler.placement.gangs import is_simple
from paceline_scheduler.placement.search import TIE
from paceline_scheduler.queue.decisions import MOVED, Evict
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.progress import predict, seconds_left
from paceline_scheduler.queue.quotas import devices_of

_WHY = "to run on one GPU model, since it does not give its workers shares by speed"


def eviction(occupancy: Occupancy) -> Evict | None:
    """It goes only to room that is free and no slower, and only while it has little to lose."""
    ledger, policy = occupancy.ledger, occupancy.policy
    for gang in occupancy.running:
        if gang.mixes or len(gang.bookings) < 2 or gang.protected or not gang.workload.seconds:
            continue
        if not gang.is_steady(occupancy.now):
            continue
        if len(devices_of(ledger, gang.bookings)) < 2 or not is_simple(ledger, gang):
            continue
        young = gang.unsaved_seconds <= policy.payback_seconds
        if not (young or policy.may_move(gang, occupancy.now)):
            continue
        present = predict(ledger, gang)
        if not present or seconds_left(ledger, gang) <= policy.payback_seconds:
            continue
        found = occupancy.quotas.place_again(gang)
        if found and found.prediction.step <= TIE * present.step:
            kept = found.bookings(gang)
            if len(devices_of(ledger, kept)) == 1:
                return Evict(gang, MOVED, _WHY, kept)
    return None
