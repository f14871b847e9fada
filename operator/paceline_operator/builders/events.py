"""The Events that a change of status deserves: one for each transition, and no more."""

from collections.abc import Iterator

from paceline_core.api.status import Condition, TrainingJobStatus
from paceline_core.api.status import ConditionType as Type
from paceline_core.pods import Json
from paceline_core.times import format_time
from paceline_operator.model import reasons, roster
from paceline_operator.model.job import Job

_TROUBLE = (reasons.CREATE_REFUSED, reasons.CLAIM_UNUSABLE, reasons.CANNOT_START)


def transitions(job: Job, new: TrainingJobStatus, now: float) -> list[Json]:
    before = {(c.type, c.status, c.reason) for c in job.status.conditions or ()}
    held_up = new.state in ("Pending", "Starting")
    changed = [
        _of_condition(job, condition, now)
        for condition in new.conditions or ()
        if (condition.type, condition.status, condition.reason) not in before
        and (condition.status == "True" or (held_up and condition.reason in _TROUBLE))
    ]
    return [*_of_workers(job, new, now), *changed]


def _of_workers(job: Job, new: TrainingJobStatus, now: float) -> Iterator[Json]:
    known = {(each.worker, each.time, each.message) for each in job.status.departures or ()}
    for each in new.departures or ():
        if (each.worker, each.time, each.message) not in known:
            bad = each.reason != reasons.MOVED
            yield _event(job, each.reason, f"the others train on after {each.message}", bad, now)
    old, attempt = job.status.attempt, new.attempt
    if old and attempt and old.number == attempt.number:
        before = {worker.uid for worker in roster.members(old.workers).values()}
        for index, worker in roster.members(attempt.workers).items():
            if worker.generation and worker.uid not in before:
                message = f"worker {index} (pod {worker.pod} on {worker.node}) has joined"
                yield _event(job, reasons.WORKER_JOINED, message, False, now)


def _of_condition(job: Job, condition: Condition, now: float) -> Json:
    bad = condition.type in (Type.FAILED, Type.RESTARTING) or condition.reason in _TROUBLE
    return _event(job, condition.reason, condition.message, bad, now)


def _event(job: Job, reason: str, message: str, bad: bool, now: float) -> Json:
    return {
        "metadata": {"generateName": f"{job.service_name}."},
        "involvedObject": {**job.reference, "namespace": job.namespace},
        "type": "Warning" if bad else "Normal",
        "reason": reason,
        "message": message[:1024],
        "source": {"component": "paceline-operator"},
        "firstTimestamp": format_time(now),
        "lastTimestamp": format_time(now),
    }
