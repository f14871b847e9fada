"""Predictions for a running gang, on the nodes that it has."""

import math
from collections import Counter

from paceline_scheduler.model.records import Gang, RunningGang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.estimates import Prediction, estimates_of
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.ordering import remaining


def predict(ledger: Ledger, gang: RunningGang) -> Prediction | None:
    """The step where the gang runs now. None if one of its nodes has gone."""
    estimates = estimates_of(gang, ledger.survey)
    if estimates.present:
        return estimates.present
    if not gang.bookings or any(booking.node not in ledger.hosts for booking in gang.bookings):
        return None
    workers = Counter(ledger.hosts[booking.node] for booking in gang.bookings)
    model = StepPredictor(gang, ledger.survey)
    if gang.demand.gpus:  # its GPUs are its own, whatever else runs
        estimates.present = model.predict(workers)
        return estimates.present
    with ledger.without(gang.bookings):  # or its threads would be their own rivals
        return model.predict(workers)


def seconds_left(ledger: Ledger, gang: RunningGang) -> float:
    """The time until the gang ends. Infinite if unknown."""
    step = predict(ledger, gang) if gang.steps_left is not None else None
    return seconds_at(gang, step.step) if step else gang.seconds_allowed


def seconds_at(gang: Gang, step: float) -> float:
    """The time until it ends at this step, or reaches its time limit. Infinite if unknown."""
    known = gang.steps_left is not None and remaining(gang) is not None
    return min((gang.steps_left or 0) * step if known else math.inf, gang.seconds_allowed)
