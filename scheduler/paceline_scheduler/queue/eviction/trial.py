"""Eviction of a long gang to try idle GPUs of a model on which it has not run.

A rating says little of one workload. Once both models are measured, a move takes the gang back if
that is faster.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.estimates import Prediction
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


def eviction(occupancy: Occupancy, movable: Sequence[RunningGang]) -> Evict | None:
    """To be asked only while no gang waits, or the one on trial could not get its room back."""
    for gang, model, present in islice(_hopeful(occupancy, movable), _TRIES):
        there = replace(gang.first(len(gang.bookings)), only_model=model)
        found = occupancy.quotas.place_again(there)
        if found and _pays(occupancy, gang, present, found.prediction.step):
            why = f"to find out whether it runs faster on the {model}, which is idle"
            return Evict(gang, MOVED, why, found.bookings(gang), trying=model)
    return None


def _hopeful(
    occupancy: Occupancy, movable: Sequence[RunningGang]
) -> Iterator[tuple[RunningGang, str, Prediction]]:
    ledger = occupancy.ledger
    idle = cache(ledger.free_gpus)
    for gang in (each for each in movable if each.demand.gpus):
        free, gpus = idle(gang.demand.gpu_resource), gang.gpus_held
        untried = [
            model
            for model in ledger.survey.ratings
            if model not in gang.workload.seconds
            and free.get(model, 0) >= gpus
            and (gang.job, model) not in occupancy.cooldowns.trials
        ]
        if not (untried and remaining(gang) and (present := predict(ledger, gang))):
            continue
        cost = StepPredictor(gang, ledger.survey)
        for model in sorted(sorted(untried), key=cost.seconds_on):
            worthwhile = _pays(occupancy, gang, present, cost.seconds_on(model) / gpus)
            if worthwhile and is_simple(ledger, gang) and _has_memory(occupancy, gang, model):
                yield gang, model, present


def _has_memory(occupancy: Occupancy, gang: RunningGang, model: str) -> bool:
    """On a smaller GPU it might run out of memory, and that spends one of its retries."""
    if not (layout := occupancy.layouts.of(gang.first(len(gang.bookings))).get(model)):
        return False
    memory = min(occupancy.ledger.hosts[node].gpu_for(gang).memory for node, _ in gang.bookings)
    return all(host.gpu_for(gang).memory >= 0.98 * memory for host in layout.workers)


def _pays(occupancy: Occupancy, gang: RunningGang, present: Prediction, step: float) -> bool:
    """A trial that fails costs two restarts, and the slower steps until the gang may move back."""
    if step > _DOUBT * present.step:
        return False
    policy = occupancy.policy
    stay = policy.seconds_before_move(gang.attempt + 1)
    slower = max(0, 1 - present.step / step)
    cost = 2 * policy.restart_seconds + gang.unsaved_seconds + stay * slower
    gain = _EXPECTED_GAIN * (gang.steps_left or 0) * present.step
    return gain >= cost
