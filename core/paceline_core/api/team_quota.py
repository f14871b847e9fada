"""The TeamQuota resource: what an administrator promises a team, and what the team makes of it."""

from typing import Annotated

from pydantic import Field

from paceline_core.api.base import Model
from paceline_core.api.spec import TEN_YEARS
from paceline_core.api.status import Condition

KIND = "TeamQuota"
PLURAL = "teamquotas"
VALID = "Valid"
"""The type of its one condition."""

Namespace = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]


class DeviceCount(Model):
    model: str | None = Field(None, max_length=100, pattern=r"[A-Za-z0-9]")
    """Words of a GPU's name as `paceline nodes` prints it, such as H100 or A100 80GB. Default: any
    model."""
    count: int = Field(ge=0, le=1_000_000)
    """How many devices."""


class TeamQuotaSpec(Model):
    namespaces: list[Namespace] = Field(
        min_length=1, max_length=1000, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """The team's namespaces. One that several TeamQuotas name belongs to the oldest."""
    guaranteed: list[DeviceCount] | None = Field(None, max_length=32)
    """The team gets these whenever it asks, and others borrow them while they are idle. The
    entries add up."""
    limit: list[DeviceCount] | None = Field(None, max_length=32)
    """No gang starts that would take the team past any of these."""
    weight: float = Field(1, ge=0.001, le=1_000_000)
    """The team's part of what is left over, relative to the other teams' weights."""
    exempt_pods: bool | None = None
    """True keeps its pods that are in no gang from being evicted for another team's guarantee."""
    max_time_seconds: int | None = Field(None, ge=1, le=TEN_YEARS)
    """The most time that each of its TrainingJobs may spend on nodes, whatever their own limit."""
    suspend_idle_after_seconds: int | None = Field(None, ge=600, le=TEN_YEARS)
    """A TrainingJob whose GPUs are all idle for this long is suspended. Default: never."""


class ModelUse(Model):
    model: str
    """The GPU's name."""
    used: int
    """Devices that the team's pods hold."""
    borrowed: int
    """Those of them that its guarantee does not cover."""


class TeamQuotaStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    used: int | None = None
    """Devices that the team's pods hold."""
    borrowed: int | None = None
    """Those of them that its guarantee does not cover."""
    waiting: int | None = None
    """Devices that its waiting gangs ask for."""
    waiting_gangs: int | None = None
    """How many of its gangs are in the queue."""
    models: list[ModelUse] | None = None
    """What it holds of each model."""
    recently_borrowed: float | None = None
    """The speed of what it borrows, in V100s, averaged with a half-life of six hours."""
    conditions: list[Condition] | None = None
    """Valid is False while the spec contradicts the cluster or another TeamQuota."""
