"""What the operator reports. It is also the operator's only memory of a job."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from paceline_core.api.base import Model

Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]


class ConditionType(StrEnum):
    CREATED = "Created"
    SCHEDULED = "Scheduled"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Model):
    type: str
    """Created, Scheduled, Running, Restarting, Suspended, Succeeded or Failed."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause, for people."""
    last_transition_time: Time
    """When `status` last changed."""


class Worker(Model):
    pod: str
    """The pod's name."""
    uid: str
    """The pod's UID."""
    node: str | None = None
    """Where it runs."""
    finished: bool | None = None
    """Its trainer exited with 0, undisturbed."""
    exit_time: Time | None = None
    """When the operator first saw that its trainer had exited."""
    share: float | None = None
    """Its part of the global batch, from 0 to 1, if the script uses `paceline.prepare`."""
    presence: Literal["Absent", "Joining"] | None = None
    """Absent: the pod has left, and the others train on. Joining: it is a new pod that has not
    been seen to train yet. Unset for a member of the gang."""
    generation: int | None = None
    """Counts the pods that were made to join at this index, up to this one."""
    release_time: Time | None = None
    """When the scheduler let such a pod start."""
    trouble_time: Time | None = None
    """Since when such a pod has been unable to start, or a member has not answered."""


class Verdict(Model):
    outcome: Literal["Succeeded", "Failed", "Disrupted"]
    """Only Failed counts against `backoffLimit`."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause, for people."""
    time: Time
    """When the attempt ended."""
    worker: int | None = None
    """The index of the worker with which the trouble began, if that is known."""
    node: str | None = None
    """That worker's node."""


class Attempt(Model):
    number: int
    """Counts from 0."""
    spec_digest: str
    """Identifies the size and template from which the pods are made."""
    quota: str | None = None
    """The ResourceQuota that holds fewer pods than the job's `workers`."""
    size: int | None = None
    """How many pods that quota held when the attempt began."""
    workers: list[Worker] | None = None
    """The gang in order of index, once all of its pods exist."""
    release_time: Time | None = None
    """When the scheduler let the gang start."""
    step_time: Time | None = None
    """When a new step was last recorded."""
    trouble_time: Time | None = None
    """Since when a worker has been failing or unable to start."""
    idle_time: Time | None = None
    """Since when no GPU of its nodes has been at work."""
    regroups: bool | None = None
    """Whether single workers can leave and join, as the script last reported. Unset if they never
    could."""
    short_time: Time | None = None
    """Since when it has trained with fewer workers than it may, or without worker 0."""
    verdict: Verdict | None = None
    """How the attempt ended. It is stored before any pod is deleted."""


class Departure(Model):
    attempt: int
    """The number of the attempt, which went on."""
    worker: int
    """The worker's index."""
    node: str | None = None
    """Where it ran."""
    outcome: Literal["Failed", "Disrupted"]
    """Only Failed counts against `backoffLimit`."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause, for people. A long message keeps its start and its end."""
    time: Time
    """When the operator gave the pod up."""
    rejoin_time: Time | None = None
    """When a new pod was first seen to train in its place."""


class PastAttempt(Model):
    number: int
    """Counts from 0."""
    start_time: Time | None = None
    """When the scheduler let the gang start. Absent if it never did."""
    end_time: Time
    """When the attempt ended."""
    nodes: list[str] | None = None
    """Where it ran: at most 16 nodes, in order of their first workers."""
    outcome: Literal["Succeeded", "Failed", "Disrupted"]
    """Only Failed counts against `backoffLimit`."""
    reason: str
    """Why it ended, as one word for programs."""
    message: str
    """Why it ended, for people. A long message keeps its start and its end."""
    worker: int | None = None
    """The index of the worker with which the trouble began, if that is known."""
    node: str | None = None
    """That worker's node."""
    saved_step: int | None = None
    """The step of the newest checkpoint, to which the next attempt goes back."""
    steps_lost: int | None = None
    """Steps that the script reported after that checkpoint."""
    step: int | None = None
    """The step at which it ended. Like the next four, from the summary that a worker left."""
    loss: float | None = None
    """The last loss that the script reported."""
    metrics: dict[str, float] | None = None
    """The last values of the metrics that the script reported, by name."""
    step_seconds: float | None = None
    """The time per step towards its end."""
    even_step_seconds: float | None = None
    """An estimate of that time if every rank had had the same share."""


class Progress(Model):
    step: int | None = None
    """Steps done."""
    total_steps: int | None = None
    """The step at which training ends."""
    saved_step: int | None = None
    """The step of the newest checkpoint."""
    done: str | None = None
    """The step as a percentage of the total."""
    seconds_left: int | None = None
    """The time to the end at the present speed."""

    @property
    def steps_after_resume(self) -> int | None:
        return self.total_steps and max(0, self.total_steps - (self.saved_step or 0))


class TrainingJobStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    state: str | None = None
    """Pending, Queued, Starting, Running, Restarting, Suspended, Succeeded or Failed."""
    conditions: list[Condition] | None = Field(
        None,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """What holds of the job, and why."""
    folder: str | None = None
    """The job's own folder on its claim, which no later job of this name gets. If absent, its
    name."""
    start_time: Time | None = None
    """When the job was first seen or last resumed, or its wait for `after` ended."""
    completion_time: Time | None = None
    """When it succeeded or failed."""
    active: int | None = None
    """How many workers are running."""
    failures: int | None = None
    """How many retries were spent, on attempts that failed and on workers that failed alone."""
    service_seconds: int | None = None
    """How long the attempts that have ended ran."""
    progress: Progress | None = None
    """What the script last reported, if it uses the runtime."""
    attempt: Attempt | None = None
    """The current gang, or the last."""
    history: list[PastAttempt] | None = None
    """The last ten attempts that have ended, oldest first."""
    departures: list[Departure] | None = None
    """The last twenty workers that left while the others trained on, oldest first."""
