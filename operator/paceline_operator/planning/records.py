"""What a plan is made from, and what it says."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from paceline_core.api.status import TrainingJobStatus
from paceline_core.measurements import WorkerMeasurement
from paceline_operator.model import reasons
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod
from paceline_operator.model.roster import Newcomer
from paceline_operator.model.team import Team
from paceline_operator.planning.quota import Allowance, Shortfall


@dataclass(frozen=True)
class Refusal:
    """The job's objects could not be created."""

    message: str
    final: bool
    """The manifest itself is wrong, so asking again cannot help."""
    retry_at: float
    reason: str = reasons.CREATE_REFUSED
    shortfall: Shortfall | None = None
    allowance: Allowance | None = None


@dataclass(frozen=True)
class Observed:
    pods: Sequence[Pod] = ()
    lost_nodes: Container[str] = ()
    refusal: Refusal | None = None
    live: Mapping[str, WorkerMeasurement] = field(default_factory=dict)
    """By pod name."""
    give_way: str | None = None
    """Why a gang that waits should leave its quota to another."""
    rival: str | None = None
    """Why the job may not write to its checkpoint folder."""
    departed: Sequence[Pod] = ()
    """Pods that had exited, and have gone since the last plan."""
    predecessor: Job | None = None
    """The job that this one waits for, if that exists."""
    awaited: bool = False
    """Another job has yet to learn how this one ended."""
    team: Team = field(default_factory=Team)
    idle_nodes: Container[str] = ()
    """Those whose agents say that no GPU works."""


@dataclass(frozen=True)
class Plan:
    status: TrainingJobStatus
    create: Sequence[int] = ()
    """Indices of the current attempt's pods."""
    add_spare: int | None = None
    """The index of a pod to add to a whole gang, once its quota has room."""
    newcomers: Sequence[Newcomer] = ()
    delete: Sequence[Pod] = ()
    grace_seconds: int | None = None
    """For the pods to delete, in place of their own."""
    delete_job: bool = False
    suspend: bool = False
    """Set the job's `runPolicy.suspend`."""
    abandoned_groups: Sequence[str] = ()
    """Kueue's Workloads that would keep their quota, since a pod of theirs never ends."""
    look_again_at: float | None = None
