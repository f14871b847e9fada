"""The plain records on which the scheduler decides. Nothing here knows of the Kubernetes API."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from paceline_core.contract.gang import GPU_RESOURCE
from paceline_scheduler.model.resources import Resources
from paceline_scheduler.model.rules import NodeRules, PodSelector, Taint
from paceline_scheduler.model.workload import Workload


@dataclass(frozen=True, slots=True)
class Node:
    """A Kubernetes node, as far as placing pods goes."""

    name: str
    allocatable: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    """Those that bar a pod. A cordoned or unready node has one."""


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a pod takes from a node."""

    requests: Resources
    namespace: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    anti_affinity: tuple[PodSelector, ...] = ()
    threads: int = 0
    """How many threads a worker keeps busy. 0 for a pod that is no worker."""

    def repels(self, other: "Footprint") -> bool:
        return any(each.selects(other.namespace, other.labels) for each in self.anti_affinity)


class Booking(NamedTuple):
    """One pod's footprint, on the node where it runs or is planned to."""

    node: str
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class DeviceRules:
    """Which GPUs a gang accepts: a TrainingJob's `devices`."""

    min_memory: float = 0
    min_capability: float = 0
    mix: str = "auto"


@dataclass(frozen=True, slots=True)
class Demand:
    """What each worker of a gang needs."""

    footprint: Footprint
    gpus: int = 0
    rules: tuple[NodeRules, ...] = ()
    """One for each kind of pod in the gang. A node must suit them all."""
    devices: DeviceRules = DeviceRules()
    rdma: bool = False
    gpu_resource: str = GPU_RESOURCE
    """What its GPUs are asked for as."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Gang:
    """Workers that start together or not at all: what they need, and what is known of the work."""

    name: str
    namespace: str = ""
    demand: Demand
    size: int
    min_size: int
    workload: Workload = field(default_factory=Workload)
    priority: int = 0
    may_preempt: bool = True
    queued_at: float = 0
    service_seconds: float = 0
    """How long it has run, earlier attempts included."""
    steps_left: float | None = None
    resumable: bool = False
    """It has shown that it saves and resumes."""

    @property
    def mixes(self) -> bool:
        mix = self.demand.devices.mix
        return mix == "always" or (mix == "auto" and self.workload.balanced)

    @property
    def needs_equal_gpus(self) -> bool:
        """It has several GPUs, and forbids mixing models outright."""
        return self.demand.devices.mix == "never" and self.size * self.demand.gpus > 1

    @property
    def eligibility(self) -> Hashable:
        """Equal for gangs that may use the same nodes, whatever is on them."""
        demand = self.demand
        gpus = demand.gpu_resource if demand.gpus else None
        return demand.rules, gpus, demand.devices, self.workload.too_small, self.needs_equal_gpus

    @property
    def needs(self) -> Hashable:
        """Equal for gangs of which as many workers would fit, if no pod had anti-affinity."""
        return self.eligibility, tuple(self.demand.footprint.requests.items()), self.mixes

    def waiting(self) -> "WaitingGang":
        return WaitingGang(**self._common())

    def running(self, bookings: tuple[Booking, ...], released_at: float) -> "RunningGang":
        return RunningGang(**self._common(), bookings=bookings, released_at=released_at)

    def _common(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Gang)}


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class WaitingGang(Gang):
    """A gang in the queue. It holds no room."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RunningGang(Gang):
    """A gang that was released, and holds room whether or not its pods have started."""

    bookings: tuple[Booking, ...]
    released_at: float
    unplanned: int = 0
    """Workers that should run with the others, but have no node planned."""
    unbound_since: float | None = None
    """Since when it has held room without all of its workers being on a node."""
    leaving: bool = False
    """A pod of it is being deleted, so the rest will be."""
    unsaved_seconds: float = 0
    protected: bool = False
    """A PodDisruptionBudget forbids evicting it."""
