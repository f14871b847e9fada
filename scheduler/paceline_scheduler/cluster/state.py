"""The cluster as this scheduler knows it: the watches, and its writes that they do not show yet."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from paceline_core.api import API_VERSION, queue_listing, suspects, team_quota
from paceline_core.api.suspects import Suspects
from paceline_core.contract import device_profiles
from paceline_core.kube import Kube, path
from paceline_core.measurements import NodeMeasurement, PodKey, WorkerMeasurement
from paceline_core.mirror import Mirror
from paceline_scheduler.cluster import batch_jobs, objects
from paceline_scheduler.cluster.dra import DeviceWatches, with_devices
from paceline_scheduler.cluster.measurements import Measurements
from paceline_scheduler.cluster.objects import GangPod, WatchedPod
from paceline_scheduler.cluster.teams import TeamQuota, read_team_quota
from paceline_scheduler.cluster.volumes import Volumes, read_claim, read_storage_class, read_volume
from paceline_scheduler.model.dra.supply import Supply
from paceline_scheduler.model.records import Booking, DisruptionBudget, Node
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.profiles import Survey, survey

# A standby runs no cycle, and would keep every gang that ever ended.
_MAX_ENDED = 1000


@dataclass(frozen=True)
class PodPlan:
    """What is written on a pod to release it."""

    node: str
    world_size: int
    at: float


@dataclass(frozen=True, kw_only=True)
class ClusterView:
    """A copy of what the watches show, which later events do not change."""

    nodes: Sequence[Node]
    survey: Survey
    bookings: Sequence[Booking]
    terminating: Sequence[Booking]
    gangs: Mapping[str, Sequence[GangPod]]
    """For a gang that has not changed, the very object that the last view had."""
    ended: Mapping[str, Sequence[GangPod]]
    """Gangs as they were when a worker left a summary. Each is in one view only."""
    budgets: Sequence[DisruptionBudget]
    ordinary: Sequence[WatchedPod]
    """The bound pods in no gang that could be evicted. Paceline's own are not among them."""
    volumes: Volumes
    live: Mapping[PodKey, WorkerMeasurement]
    measured: Mapping[str, NodeMeasurement] = field(default_factory=dict)
    working_gpus: Mapping[str, int] = field(default_factory=dict)
    """By node, where its agent knows."""
    suspects: Sequence[Suspects] = ()
    team_quotas: Sequence[TeamQuota] = ()
    """The oldest first."""
    listings: Mapping[str, str] = field(default_factory=dict)
    """The queue as it stands written, by namespace."""


class ClusterState:
    """The watch caches, indexed by gang. Only the event loop may touch it."""

    def __init__(
        self,
        kube: Kube,
        measurements: Measurements,
        poll_seconds: float,
        namespace: str = "paceline",
    ) -> None:
        self.measurements = measurements
        self._namespace = namespace
        self.changed = asyncio.Event()
        self.pods = Mirror(kube, path("pods"), objects.read_pod, self._pod_changed)
        self.nodes = Mirror(kube, path("nodes"), objects.read_node, self._devices_changed)
        self.budgets = Mirror(
            kube, path("poddisruptionbudgets", group="policy/v1"), objects.read_budget
        )
        self.team_quotas = Mirror(
            kube,
            path(team_quota.PLURAL, group=API_VERSION),
            read_team_quota,
            lambda old, new: self.changed.set(),
        )
        self.listings = Mirror(
            kube,
            path("configmaps"),
            lambda body: (body["metadata"]["namespace"], queue_listing.text_of(body)),
            fieldSelector=f"metadata.name={queue_listing.CONFIG_MAP}",
        )
        self.jobs = Mirror(
            kube, path("jobs", group="batch/v1"), batch_jobs.read_job, self._job_changed
        )
        self.device_profiles = Mirror(
            kube,
            path("configmaps", namespace),
            objects.read_device_profiles,
            self._resurvey,
            fieldSelector=f"metadata.name={device_profiles.CONFIG_MAP}",
        )
        self.suspects = Mirror(
            kube,
            path("configmaps", namespace),
            suspects.read,
            lambda old, new: self.changed.set(),
            fieldSelector=f"metadata.name={suspects.CONFIG_MAP}",
        )
        self.claims = Mirror(
            kube, path("persistentvolumeclaims"), read_claim, self._storage_changed
        )
        self.volumes = Mirror(kube, path("persistentvolumes"), read_volume, self._storage_changed)
        self.storage_classes = Mirror(
            kube,
            path("storageclasses", group="storage.k8s.io/v1"),
            read_storage_class,
            self._storage_changed,
        )
        self.devices = DeviceWatches(kube, self._devices_changed)
        self._supply, self._supply_is_old = Supply((), {}), True
        self._volumes: Volumes | None = None
        self._ordinary: dict[str, WatchedPod] = {}
        self.ended: dict[str, list[GangPod]] = {}
        """Gangs as they were when a worker left a summary, until it is learned from."""
        self.pending: set[str] = set()
        """UIDs of gangs' pods that have no node yet."""
        self.bookings: dict[str, Booking] = {}
        """By UID, for each pod that is bound or planned."""
        self._terminating: dict[str, Booking] = {}
        self._assumed: dict[str, PodPlan] = {}
        """By UID, until the pod is bound or gone."""
        self._members: dict[str, dict[str, GangPod]] = {}
        self._gangs: dict[str, tuple[GangPod, ...]] = {}
        self._changed_gangs: set[str] = set()
        self._surveyed: tuple[Sequence[Node], Survey] = (), Survey({})
        self._survey_is_old = True
        self._surveying = asyncio.Lock()
        # A worker's load stays in the measurements for a scrape or two after it has ended.
        self._echo_seconds = 3 * poll_seconds
        self._echoes: list[tuple[float, str, int]] = []

    @property
    def mirrors(self) -> tuple[Mirror[Any], ...]:
        return self.pods, self.nodes, self.budgets, self.team_quotas

    @property
    def optional_mirrors(self) -> tuple[Mirror[Any], ...]:
        """Without these the scheduler is still ready, and goes by what else it knows."""
        storage = self.claims, self.volumes, self.storage_classes
        stored = self.device_profiles, self.suspects, self.listings
        return *stored, self.jobs, *storage, *self.devices.mirrors

    @property
    def loaded(self) -> bool:
        return all(mirror.loaded.is_set() for mirror in self.mirrors)

    @property
    def anyone_waits(self) -> bool:
        return any(uid not in self.bookings for uid in self.pending)

    def measurements_changed(self) -> None:
        self._survey_is_old = True
        self.changed.set()

    def assume(self, uid: str, plan: PodPlan | None) -> None:
        """Take the pod to have this plan, whatever the watch shows. None takes that back."""
        if (pod := self.pods.records.get(uid)) and not pod.node:
            self._assumed.pop(uid, None)
            if plan:
                self._assumed[uid] = plan
            self._pod_changed(pod, pod)

    def with_devices(self, pod: WatchedPod) -> WatchedPod:
        return with_devices(pod, self._supply.pods.get(pod.uid))

    def forget_assumptions(self) -> None:
        for uid in list(self._assumed):
            self.assume(uid, None)

    async def ledger(self, names: Collection[str]) -> Ledger:
        """Of just these nodes, with every bound or planned pod booked."""
        nodes, surveyed = await self._survey()
        wanted = set(names)
        bookings = (each for each in self.bookings.values() if each.node in wanted)
        return Ledger((node for node in nodes if node.name in wanted), surveyed, bookings)

    async def view(self) -> ClusterView:
        nodes, surveyed = await self._survey()
        while self._changed_gangs:
            name = self._changed_gangs.pop()
            self._gangs[name] = tuple(self._members[name].values())
        ended, self.ended = self.ended, {}
        return ClusterView(
            nodes=nodes,
            survey=surveyed,
            bookings=list(self.bookings.values()),
            terminating=list(self._terminating.values()),
            gangs=dict(self._gangs),
            ended=ended,
            budgets=list(self.budgets.records.values()),
            ordinary=list(self._ordinary.values()),
            volumes=self._read_volumes(),
            live=self.measurements.workers,
            measured=self.measurements.nodes,
            working_gpus=self.measurements.working_gpus,
            suspects=list(self.suspects.records.values()),
            team_quotas=sorted(
                self.team_quotas.records.values(), key=lambda each: (each.created, each.team.name)
            ),
            listings=dict(self.listings.records.values()),
        )

    async def _survey(self) -> tuple[Sequence[Node], Survey]:
        """The nodes and their profiles. That is slow in a large cluster, so a thread does it."""
        async with self._surveying:
            if self._supply_is_old:
                await self._count_devices()
            if self._survey_is_old:
                self._survey_is_old = False
                nodes = self._supply.nodes
                names, known = {node.name for node in nodes}, self.measurements.nodes
                self.measurements.nodes = measured = {n: known[n] for n in known if n in names}
                profiled = list(chain.from_iterable(self.device_profiles.records.values()))
                taken = await asyncio.to_thread(survey, nodes, measured, self._threads(), profiled)
                self._surveyed = nodes, taken
        return self._surveyed

    async def _count_devices(self) -> None:
        self._supply_is_old = not all(each.loaded.is_set() for each in self.devices.mirrors)
        count = self.devices.count(list(self.nodes.records.values()), self.pods.records.values())
        try:
            before, self._supply = self._supply, await asyncio.to_thread(count)
        except asyncio.CancelledError:  # as when the Lease is lost
            self._supply_is_old = True
            raise
        self._survey_is_old |= before.nodes != self._supply.nodes
        for uid in before.pods.keys() | self._supply.pods.keys():
            if before.pods.get(uid) != self._supply.pods.get(uid) and (
                pod := self.pods.records.get(uid)
            ):
                self._remove(pod)
                self._add(pod)

    def _devices_changed(self, old: object, new: object) -> None:
        self._supply_is_old = True
        self.changed.set()

    def _threads(self) -> Counter[str]:
        """By node, those of the workers that the last measurements may show."""
        now = time.monotonic()
        self._echoes = [echo for echo in self._echoes if echo[0] > now]
        own: Counter[str] = Counter()
        for _, node, threads in self._echoes:
            own[node] += threads
        for pod in self.pods.records.values():
            if pod.member and pod.node and not pod.ended:
                own[pod.node] += pod.footprint.threads
        return own

    def _read_volumes(self) -> Volumes:
        mirrors = self.claims, self.volumes, self.storage_classes
        if self._volumes is None and all(mirror.loaded.is_set() for mirror in mirrors):
            self._volumes = Volumes(
                self.claims.records.values(),
                self.volumes.records.values(),
                self.storage_classes.records.values(),
                loaded=True,
            )
        return self._volumes or Volumes()

    def _storage_changed(self, old: object, new: object) -> None:
        self._volumes = None
        self.changed.set()

    def _job_changed(
        self, old: batch_jobs.BatchJob | None, new: batch_jobs.BatchJob | None
    ) -> None:
        if new is None:
            return
        self.changed.set()
        for pod in self.pods.records.values():
            if pod.member and pod.member.owning_job == new.uid:
                self._remove(pod)
                self._add(pod)

    def _resurvey(self, old: object, new: object) -> None:
        self.measurements_changed()

    def _pod_changed(self, old: WatchedPod | None, new: WatchedPod | None) -> None:
        self.changed.set()
        if _claim_state(old) != _claim_state(new) or (
            old and old.uid in self._supply.pods and not new
        ):
            self._supply_is_old = True
        if old:
            self._remove(old)
            if new is None or new.node:
                self._assumed.pop(old.uid, None)
            if old.member and old.node and not old.ended and (new is None or new.ended):
                until = time.monotonic() + self._echo_seconds
                self._echoes.append((until, old.node, old.footprint.threads))
        if new:
            self._add(new)
            if new.member and new.member.summary and old and old.member and not old.member.summary:
                # Pods of the gang that are gone by now were there for an earlier summary.
                name = _gang_name(new)
                earlier = {worker.pod.uid: worker for worker in self.ended.get(name, ())}
                self.ended[name] = list((earlier | self._members[name]).values())
                if len(self.ended) > _MAX_ENDED:
                    del self.ended[next(iter(self.ended))]

    def _add(self, pod: WatchedPod) -> None:
        pod = self.with_devices(pod)
        if pod.member and pod.member.owning_job:
            pod = batch_jobs.with_size(pod, self.jobs.records.get(pod.member.owning_job))
        node = pod.node
        if member := pod.member:
            if plan := self._assumed.get(pod.uid):
                member = replace(
                    member, planned=plan.node, planned_at=plan.at, world_size=plan.world_size
                )
            name, worker = _gang_name(pod), GangPod(pod, member)
            self._members.setdefault(name, {})[pod.uid] = worker
            self._changed_gangs.add(name)
            node = worker.node
            if not pod.node and not pod.ended:
                self.pending.add(pod.uid)
        if node and not pod.ended:
            self.bookings[pod.uid] = Booking(node, pod.footprint)
            if pod.terminating:
                self._terminating[pod.uid] = self.bookings[pod.uid]
            elif not (pod.member or pod.pinned or pod.namespace == self._namespace):
                self._ordinary[pod.uid] = pod

    def _remove(self, pod: WatchedPod) -> None:
        self.bookings.pop(pod.uid, None)
        self._terminating.pop(pod.uid, None)
        self._ordinary.pop(pod.uid, None)
        self.pending.discard(pod.uid)
        if pod.member:
            name = _gang_name(pod)
            del self._members[name][pod.uid]
            self._changed_gangs.add(name)
            if not self._members[name]:
                del self._members[name]
                self._gangs.pop(name, None)
                self._changed_gangs.remove(name)


def _claim_state(pod: WatchedPod | None) -> object:
    """What the count of devices depends on."""
    return (pod.claims, pod.ended) if pod and pod.claims else None


def _gang_name(pod: WatchedPod) -> str:
    return f"{pod.namespace}/{pod.member.gang if pod.member else ''}"
