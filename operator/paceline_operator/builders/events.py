"""The Events that a change of status deserves: one for each transition, and no more."""

from paceline_core.api.status import Condition, TrainingJobStatus
from paceline_core.api.status import ConditionType as Type
from paceline_core.pods import Json
from paceline_core.times import format_time
from paceline_operator.model import reasons
from paceline_operator.model.job import Job

_TROUBLE = (reasons.CREATE_REFUSED, reasons.CLAIM_UNUSABLE, reasons.CANNOT_START)


def transitions(job: Job, new: TrainingJobStatus, now: float) -> list[Json]:
    before = {(c.type, c.status, c.reason) for c in job.status.conditions or ()}
    held_up = new.state in ("Pending", "Starting")
    return [
        _event(job, condition, now)
        for condition in new.conditions or ()
        if (condition.type, condition.status, condition.reason) not in before
        and (condition.status == "True" or (held_up and condition.reason in _TROUBLE))
    ]


def _event(job: Job, condition: Condition, now: float) -> Json:
    bad = condition.type in (Type.FAILED, Type.RESTARTING) or condition.reason in _TROUBLE
    return {
        "metadata": {"generateName": f"{job.service_name}."},
        "involvedObject": {**job.reference, "namespace": job.namespace},
        "type": "Warning" if bad else "Normal",
        "reason": condition.reason,
        "message": condition.message[:1024],
        "source": {"component": "paceline-operator"},
        "firstTimestamp": format_time(now),
        "lastTimestamp": format_time(now),
    }
