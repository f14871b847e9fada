"""Eviction of a long gang to try idle GPUs of a model on which it has not run.

A rating says little of one workload. Once both models are measured, a move takes the gang back if
that is faster.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.placement.cost import CostModel, Prediction
from paceline_scheduler.placement.gangs import is_simple
from paceline_scheduler.queue.decisions import MOVED, Evict
from paceline_scheduler.queue.occupancy import Occupancy
from paceline_scheduler.queue.ordering import remaining
from paceline_scheduler.queue.progress import predict

# A model that is predicted up to this many times slower may still turn out to be faster.
_DOUBT = 2.5
# The part of its remaining time that a trial is taken to save a gang, on average.
_EXPECTED_GAIN = 0.05
_TRIES = 4


def eviction(occupancy: Occupancy) -> Evict | None:
    """To be asked only while no gang waits, or the one on trial could not get its room back."""
    for gang, model, present in islice(_hopeful(occupancy), _TRIES):
        there = replace(gang.as_mover().first(len(gang.bookings)), only_model=model)
        with occupancy.quotas.without(gang.bookings):
            found = occupancy.quotas.place(there)
        if found and _pays(occupancy, gang, present, found.prediction.step):
            why = f"to find out whether it runs faster on the {model}, which is idle"
            return Evict(gang, MOVED, why, found.bookings(gang), trying=model)
    return None


def _hopeful(occupancy: Occupancy) -> Iterator[tuple[RunningGang, str, Prediction]]:
    ledger, policy = occupancy.ledger, occupancy.policy
    idle = cache(ledger.free_gpus)
    for gang in occupancy.running:
        untried = ledger.survey.ratings.keys() - gang.workload.seconds.keys()
        if not (untried and gang.demand.gpus and policy.may_move(gang, occupancy.now)):
            continue
        if not (remaining(gang) and is_simple(ledger, gang) and (present := predict(ledger, gang))):
            continue
        cost, gpus = CostModel(gang, ledger.survey), gang.gpus(len(gang.bookings))
        memory = min(ledger.hosts[node].gpu_for(gang).memory for node, _ in gang.bookings)
        for model in sorted(sorted(untried), key=cost.seconds_on):
            if (
                (gang.job, model) not in occupancy.cooldowns.trials
                and idle(gang.demand.gpu_resource)[model] >= gpus
                and _pays(occupancy, gang, present, cost.seconds_on(model) / gpus)
                and (layout := occupancy.layouts.of(gang.first(len(gang.bookings))).get(model))
                # On a smaller GPU it might run out of memory, and that spends one of its retries.
                and all(host.gpu_for(gang).memory >= 0.98 * memory for host in layout.workers)
            ):
                yield gang, model, present


def _pays(occupancy: Occupancy, gang: RunningGang, present: Prediction, step: float) -> bool:
    """A trial that fails costs two restarts, and the slower steps until the gang may move back."""
    policy = occupancy.policy
    stay = policy.moves_from(replace(gang, attempt=gang.attempt + 1, released_at=0))
    slower = max(0, 1 - present.step / step)
    cost = 2 * policy.restart_seconds + gang.unsaved_seconds + stay * slower
    gain = _EXPECTED_GAIN * (gang.steps_left or 0) * present.step
    return step <= _DOUBT * present.step and gain >= cost
