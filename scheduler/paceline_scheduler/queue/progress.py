"""Predictions for a running gang, on the nodes that it has."""

import math

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.placement.cost import CostModel, Prediction
from paceline_scheduler.placement.ledger import Host, Ledger
from paceline_scheduler.queue.ordering import remaining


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
    """The time until the gang ends. Infinite if unknown."""
    if gang.steps_left is None or remaining(gang) is None or not (step := predict(ledger, gang)):
        return math.inf
    return gang.steps_left * step.step
