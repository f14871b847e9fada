"""A job that starts only after another, its predecessor, has succeeded."""

from typing import NamedTuple

from paceline_core.api.status import ConditionType as Type
from paceline_operator.model.job import Job


class Obstacle(NamedTuple):
    message: str
    final: bool


def awaited_by(job: Job) -> str | None:
    """The predecessor's name, for as long as it matters: until the job's first attempt."""
    waits = job.spec and not (job.status.attempt or job.status.completion_time or job.deleting)
    return job.spec.after if job.spec and waits else None


def obstacle(job: Job, predecessor: Job | None) -> Obstacle | None:
    if (name := awaited_by(job)) is None:
        return None
    if name == job.name:
        return Obstacle("the job is to start after itself", final=True)
    about = f"the job {name}, after which this one was to start,"
    for each in (predecessor and predecessor.status.conditions) or ():
        if (each.type, each.status) == (Type.SUCCEEDED, "True"):
            return None
        if (each.type, each.status) == (Type.FAILED, "True"):
            return Obstacle(f"{about} has failed: {each.reason}", final=True)
    if predecessor is None or predecessor.deleting:
        return Obstacle(f"{about} was deleted or never existed", final=True)
    return Obstacle(f"the job {name} must succeed first", final=False)
