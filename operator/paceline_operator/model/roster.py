"""Which pod stands for each of an attempt's workers, and which of those train.

An index may have several pods at once: one that has left, and a newcomer in its place.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from paceline_core.api.status import Attempt, Worker
from paceline_operator.model.pod import Pod


class Newcomer(NamedTuple):
    """A pod to create, which joins the running gang."""

    worker: int
    generation: int
    first_size: int
    """How many workers the attempt began with."""


def current(attempt: Attempt, pods: Iterable[Pod]) -> dict[int, Pod]:
    """By index. It has the spares, but no pod that has left or is not listed yet."""
    workers = attempt.workers or []

    def stands(pod: Pod) -> bool:
        if pod.index >= len(workers):
            return not pod.generation
        worker = workers[pod.index]
        return worker.presence != "Absent" and pod.generation == (worker.generation or 0)

    return {pod.index: pod for pod in pods if pod.attempt == attempt.number and stands(pod)}


def first_size(pods: Iterable[Pod]) -> int | None:
    return max((pod.world_size for pod in pods if pod.world_size), default=None)


def trainers(attempt: Attempt, pods: Mapping[int, Pod]) -> list[Worker]:
    """The attempt's workers without the spares."""
    size, listed = first_size(pods.values()), enumerate(attempt.workers or ())
    return [each for index, each in listed if not size or index < size or each.generation]


def members(workers: Iterable[Worker] | None) -> dict[int, Worker]:
    """By index, those that are neither absent nor still to join."""
    return {index: worker for index, worker in enumerate(workers or ()) if not worker.presence}


def with_worker(attempt: Attempt, index: int, worker: Worker) -> list[Worker]:
    workers = attempt.workers or []
    return [*workers[:index], worker, *workers[index + 1 :]]
