"""The plain records on which the scheduler decides. Nothing here knows of the Kubernetes API."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from paceline_core.contract.gang import GPU_RESOURCE
from paceline_scheduler.model.accelerators.record import Accelerator
from paceline_scheduler.model.resources import Resources
from paceline_scheduler.model.rules import NodeRules, PodSelector, Selector, Taint
from paceline_scheduler.model.topology import PodTerm, TopologyRules
from paceline_scheduler.model.workload import CPU, Workload


@dataclass(frozen=True, slots=True)
class Node:
    """A Kubernetes node, as far as placing pods goes."""

    name: str
    allocatable: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    """Those that bar a pod. A cordoned or unready node has one."""
    dra_gpus: frozenset[Accelerator] = frozenset()
    """Those that it offers through Dynamic Resource Allocation, not rated yet."""


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a pod takes from a node."""

    requests: Resources
    namespace: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    anti_affinity: tuple[PodSelector, ...] = ()
    """The pods that may not share its node."""
    threads: int = 0
    """How many threads a worker keeps busy. 0 for a pod that is no worker."""
    domain_anti_affinity: tuple[PodTerm, ...] = ()
    """The pods that may not share its zone, its rack or the like."""
    cpu_limit: float = 0
    """A worker's, in cores. 0 if it has none."""

    def repels(self, other: "Footprint") -> bool:
        return any(each.selects(other.namespace, other.labels) for each in self.anti_affinity)


class Booking(NamedTuple):
    """One pod's footprint, on the node where it runs or is planned to."""

    node: str
    footprint: Footprint


def others_than(bookings: Sequence[Booking], some: Sequence[Booking]) -> tuple[Booking, ...]:
    """Each of `some` takes one away. Of equal bookings, the first stay."""
    left = list(reversed(bookings))
    for booking in some:
        if booking in left:
            left.remove(booking)
    return tuple(reversed(left))


@dataclass(frozen=True, slots=True)
class DeviceRules:
    """Which GPUs a gang accepts: a TrainingJob's `devices`."""

    min_memory: float = 0
    min_capability: float = 0
    mix: str = "auto"
    model: str = ""
    """Words of the GPU's name."""
    slowest: bool = False
    """It takes the slowest model that has room."""


@dataclass(frozen=True, slots=True)
class Demand:
    """What one worker of a gang needs."""

    footprint: Footprint
    gpus: int = 0
    rules: tuple[NodeRules, ...] = ()
    """The pod's own, then those of its volumes. A node must suit them all."""
    devices: DeviceRules = DeviceRules()
    rdma: bool = False
    gpu_resource: str = GPU_RESOURCE
    """What its GPUs are asked for as."""
    topology: TopologyRules = field(default_factory=TopologyRules)
    unchecked: str = ""
    """Something that may keep the pod from binding, and that only kube-scheduler can check."""
    unmodelled: tuple[str, ...] = ()
    """What the planner leaves out of its resource claims."""

    @property
    def role(self) -> Hashable:
        """Equal for workers that can be placed as one kind."""
        pod = self.footprint
        apart = pod.anti_affinity, pod.domain_anti_affinity
        return frozenset(pod.requests.items()), self.rules, self.topology, apart


def _key(*parts: Hashable) -> Hashable:
    """A frozenset keeps its hash, where a tuple would hash all the rules at every look-up."""
    return frozenset({parts})


class Role(NamedTuple):
    """Those workers of a gang that are alike, as a gang of their own."""

    gang: "Gang"
    workers: Sequence[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Gang:
    """Workers that start together or not at all: what they need, and what is known of the work."""

    name: str
    job_name: str = ""
    """Empty if `name` is the same for each attempt."""
    namespace: str = ""
    demand: Demand
    """Each worker's. If they differ, that of the worker with the most GPUs."""
    demands: tuple[Demand, ...] = ()
    """One for each worker, only if they differ."""
    size: int
    min_size: int
    workload: Workload = field(default_factory=Workload)
    priority: int = 0
    may_preempt: bool = True
    queued_at: float = 0
    service_seconds: float = 0
    """How long it has run, earlier attempts included."""
    time_limit: float | None = None
    """Its controller ends it once `service_seconds` reaches this."""
    steps_left: float | None = None
    resumable: bool = False
    """It has shown that it saves and resumes."""
    barred: frozenset[str] = frozenset()
    """Nodes that it may not use, unless it could never fit without them."""
    avoided: tuple[str, ...] = ()
    """Nodes that it leaves if others have room now, the worst first."""
    only_model: str = ""
    """The one GPU model to which it is held."""
    models: frozenset[str] | None = None
    """The GPU models that its team's quota leaves it. None for all."""
    attempt: int = 0
    """How many gangs of the same work came before it."""

    @property
    def job(self) -> str:
        """A name that is the same for each attempt, and another for a job applied afresh."""
        return self.job_name or self.name

    @property
    def seconds_allowed(self) -> float:
        """What its time limit still leaves."""
        limit = self.time_limit
        return math.inf if limit is None else max(0, limit - self.service_seconds)

    def demand_of(self, worker: int) -> Demand:
        return self.demands[worker] if self.demands else self.demand

    def gpus(self, workers: int) -> int:
        """How many its first workers ask for together."""
        if self.demands:
            return sum(demand.gpus for demand in self.demands[:workers])
        return workers * self.demand.gpus

    @property
    def roles(self) -> list[Role]:
        if not self.demands:
            return [Role(self, range(self.size))]
        alike: dict[Hashable, list[int]] = {}
        for worker, demand in enumerate(self.demands):
            alike.setdefault(demand.role, []).append(worker)
        return [
            Role(
                replace(self, demand=self.demands[w[0]], demands=(), size=len(w), min_size=len(w)),
                w,
            )
            for w in alike.values()
        ]

    def first(self, workers: int) -> Self:
        """The gang at exactly this size."""
        if self.size == self.min_size == workers and not self.demands:
            return self
        demands = self.demands[:workers]
        lead = max(demands, key=lambda demand: demand.gpus, default=self.demand)
        return replace(self, size=workers, min_size=workers, demand=lead, demands=demands)

    def smallest(self) -> Self:
        """Where the state is divided by memory, the least size depends on the devices."""
        return self if self.workload.divided_bytes else self.first(self.min_size)

    @property
    def unchecked(self) -> str:
        return next((d.unchecked for d in self.demands or [self.demand] if d.unchecked), "")

    @property
    def mixes(self) -> bool:
        mix, known = self.demand.devices.mix, self.workload
        gains = known.balanced or known.unit_bytes is not None
        return mix == "always" or (mix == "auto" and gains)

    @property
    def needs_equal_gpus(self) -> bool:
        """It has several GPUs, and forbids mixing models outright."""
        return self.demand.devices.mix == "never" and self.size * self.demand.gpus > 1

    @cached_property
    def eligibility(self) -> Hashable:
        """Equal for gangs that may use the same nodes, whatever is on them."""
        demand = self.demand
        gpus = demand.gpu_resource if demand.gpus else None
        memory = self.workload.too_small, self.workload.least_memory
        devices = demand.devices, memory, self.needs_equal_gpus, self.only_model
        return _key(demand.rules, gpus, devices, self.models, self.barred)

    @cached_property
    def needs(self) -> Hashable:
        """Equal for gangs of which as many workers would fit, if no pod had anti-affinity."""
        requests = tuple(self.demand.footprint.requests.items())
        return _key(self.eligibility, requests, self.mixes, self.memory_needs)

    @property
    def memory_needs(self) -> Hashable:
        """Equal for gangs whose state the same nodes would hold."""
        if not (state := self.workload.divided_bytes):
            return None
        return state, self.workload.fill, self.workload.unit_bytes, self.size

    @cached_property
    def best_step(self) -> float | None:
        """Seconds of compute in a step at full size, on the best device that it has run on."""
        demand, seconds = self.demand, self.workload.seconds
        suited = (each for model, each in seconds.items() if (model == CPU) != bool(demand.gpus))
        best = min(suited, default=None)
        devices = self.size * (demand.gpus or demand.footprint.threads or 1)
        return None if best is None else best / devices

    @cached_property
    def cache(self) -> dict[type, Any]:
        """Figures that others derive from this record, by their type."""
        return {}

    def progressed(self, **progress: float | None) -> Self:
        """The gang with other `steps_left`, `service_seconds` or `unsaved_seconds`.

        The copy keeps what is cached, so nothing that is cached may depend on those.
        """
        if progress.items() <= vars(self).items():
            return self
        later = object.__new__(type(self))
        object.__setattr__(later, "__dict__", vars(self) | progress)
        return later

    def unbarred(self) -> Self:
        """The gang with its barred nodes as a last resort."""
        avoided = dict.fromkeys((*self.avoided, *sorted(self.barred)))
        return replace(self, barred=frozenset(), avoided=tuple(avoided))

    def waiting(self) -> "WaitingGang":
        return WaitingGang(**self._common())

    def running(self, bookings: tuple[Booking, ...], released_at: float) -> "RunningGang":
        return RunningGang(**self._common(), bookings=bookings, released_at=released_at)

    def _common(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Gang)}


@dataclass(frozen=True, kw_only=True, eq=False)
class WaitingGang(Gang):
    """A gang in the queue. It holds no room."""

    shrunk: bool = False
    """It gave some of its devices back, and the rest were kept for it."""
    destination: tuple[str, ...] = ()
    """For each worker, the node that it was stopped to move to."""


class Transfer(NamedTuple):
    """A worker that was asked to move, and has not yet."""

    worker: int
    node: str
    until: float
    """Its successor is not released any later."""
    gated: bool = False
    """Its successor waits to be released."""
    released: bool = False
    """It was released, and may since have failed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Regrouping:
    """What is known of a gang whose workers can leave and join singly."""

    seconds: float | None = None
    """For how long training stands still at a change. None while the gang can make none."""
    newcomers: int = 0
    """The gated pods that could join."""
    needed: int = 0
    """The workers that it lacks, and without which it will soon be stopped."""
    unbound: tuple[Booking, ...] = ()
    """Of the newcomers that were released, and are on no node yet."""
    changed_at: float = 0
    """When a worker was last released."""
    may_overlap: bool = True
    """Its controller can give it a pod more than its size for a while."""
    transfers: tuple[Transfer, ...] = ()
    overlapping: bool = False
    """A worker and its successor are both among the bookings."""

    def is_moving(self, now: float) -> bool:
        return self.overlapping or any(now < each.until for each in self.transfers)


@dataclass(frozen=True, kw_only=True, eq=False)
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
    budgets: tuple["DisruptionBudget", ...] = ()
    """Each once for every worker that it covers."""
    regrouping: Regrouping | None = None
    """Worker 0's is then the first of the bookings, unless it is among those needed."""

    @property
    def gpus_held(self) -> int:
        return self.gpus(len(self.bookings))

    def is_steady(self, now: float) -> bool:
        """It has the workers that it needs, and none is on its way."""
        state = self.regrouping
        return not (state and (state.needed or state.unbound or state.is_moving(now)))

    def can_spare(self, gone: Sequence[Booking]) -> bool:
        """Whether it would train on without these workers. Worker 0 must stay."""
        if not (state := self.regrouping) or not state.seconds or state.needed or state.overlapping:
            return False
        left = others_than(self.bookings, gone)
        return len(left) >= self.min_size and left[0] == self.bookings[0]

    def without(self, gone: Sequence[Booking]) -> Self:
        """The gang once these workers have left. Their newcomers do not exist yet."""
        left = others_than(self.bookings, gone)
        state = self.regrouping and replace(
            self.regrouping, unbound=others_than(self.regrouping.unbound, gone)
        )
        since = self.unbound_since if state and state.unbound else None
        size = max(self.min_size, self.size - len(gone))
        return replace(self, bookings=left, size=size, regrouping=state, unbound_since=since)

    def as_mover(self) -> Self:
        """The gang, which may stay on a node that it avoids but never moves to one."""
        if not self.avoided:
            return self
        own = {booking.node for booking in self.bookings}
        return replace(self, barred=frozenset(self.avoided) - own, avoided=())


@dataclass(frozen=True, slots=True)
class DisruptionBudget:
    """A PodDisruptionBudget, and how many evictions it allows now."""

    namespace: str
    selector: Selector
    allowed: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class OrdinaryPod:
    """A pod in no gang, which a gang may evict by its priority or by its team's guarantee."""

    uid: str
    priority: int
    bookings: tuple[Booking]
    budgets: tuple[DisruptionBudget, ...] = ()
    """Those that cover it."""
    name: str = ""
    critical: bool = False
    """The cluster itself needs it, so no guarantee evicts it."""

    @property
    def namespace(self) -> str:
        return self.bookings[0].footprint.namespace

    @property
    def protected(self) -> bool:
        return any(budget.allowed < 1 for budget in self.budgets)


Tenant = RunningGang | OrdinaryPod
"""What holds room, and gives it up as a whole."""
AnyTenant = TypeVar("AnyTenant", bound=Tenant)
AnyGang = TypeVar("AnyGang", bound=Gang)
