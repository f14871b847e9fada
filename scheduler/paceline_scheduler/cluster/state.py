"""The cluster as this scheduler knows it: the watches, and its writes that they do not show yet."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from paceline_core.contract import device_profiles
from paceline_core.kube import Kube, path
from paceline_core.mirror import Mirror
from paceline_scheduler.cluster import objects
from paceline_scheduler.cluster.gangs import GangPod
from paceline_scheduler.cluster.measurements import LiveReports, Measurements
from paceline_scheduler.cluster.objects import Pod
from paceline_scheduler.model.records import Booking, Node
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.profiles import Survey, survey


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
    ended: Mapping[str, Sequence[GangPod]]
    """Gangs as they were when a worker left a summary. Each is in one view only."""
    budgets: Sequence[objects.DisruptionBudget]
    live: LiveReports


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
        self.changed = asyncio.Event()
        self.pods = Mirror(kube, path("pods"), objects.read_pod, self._pod_changed)
        self.nodes = Mirror(kube, path("nodes"), objects.read_node, self._resurvey)
        self.budgets = Mirror(
            kube, path("poddisruptionbudgets", group="policy/v1"), objects.read_budget
        )
        self.device_profiles = Mirror(
            kube,
            path("configmaps", namespace),
            objects.read_device_profiles,
            self._resurvey,
            fieldSelector=f"metadata.name={device_profiles.CONFIG_MAP}",
        )
        """Not among `mirrors`: without it the scheduler is still ready, and goes by the table."""
        self.assumed: dict[str, PodPlan] = {}
        """By pod UID, until the pod is bound or gone."""
        self.ended: dict[str, list[GangPod]] = {}
        """Gangs as they were when a worker left a summary, until it is learned from."""
        self.pending: set[str] = set()
        """UIDs of gangs' pods that have no node yet."""
        self._members: dict[str, dict[str, Pod]] = {}
        self._survey: Survey | None = None
        # A worker's load stays in the measurements for a scrape or two after it has ended.
        self._echo_seconds = 3 * poll_seconds
        self._echoes: list[tuple[float, str, int]] = []

    @property
    def mirrors(self) -> tuple[Mirror[Pod], Mirror[Node], Mirror[objects.DisruptionBudget]]:
        return self.pods, self.nodes, self.budgets

    @property
    def loaded(self) -> bool:
        return all(mirror.loaded.is_set() for mirror in self.mirrors)

    def measurements_changed(self) -> None:
        self._survey = None
        self.changed.set()

    def ledger(self) -> Ledger:
        """With every bound or planned pod booked."""
        return Ledger(self.nodes.records.values(), self._surveyed(), self._bookings())

    def view(self) -> ClusterView:
        going = (pod for pod in self.pods.records.values() if pod.terminating)
        ended, self.ended = self.ended, {}
        return ClusterView(
            nodes=list(self.nodes.records.values()),
            survey=self._surveyed(),
            bookings=self._bookings(),
            terminating=list(filter(None, map(self.booking_of, going))),
            gangs={name: self.workers_of(name) for name in self._members},
            ended=ended,
            budgets=list(self.budgets.records.values()),
            live=LiveReports(self.measurements.reports, self.measurements.speeds),
        )

    def _bookings(self) -> list[Booking]:
        return list(filter(None, map(self.booking_of, self.pods.records.values())))

    def _surveyed(self) -> Survey:
        if self._survey is None:
            self._survey = self._take_survey()
        return self._survey

    def workers_of(self, gang: str) -> list[GangPod]:
        workers = []
        for pod in self._members.get(gang, {}).values():
            if member := pod.member:
                if plan := self.assumed.get(pod.uid):
                    member = replace(
                        member, planned=plan.node, planned_at=plan.at, world_size=plan.world_size
                    )
                workers.append(GangPod(pod, member))
        return workers

    def booking_of(self, pod: Pod) -> Booking | None:
        node = pod.node
        if node is None and pod.member and not pod.terminating:
            node = plan.node if (plan := self.assumed.get(pod.uid)) else pod.member.planned
        return Booking(node, pod.footprint) if node and not pod.ended else None

    def _take_survey(self) -> Survey:
        now, nodes = time.monotonic(), self.nodes.records.values()
        self._echoes = [echo for echo in self._echoes if echo[0] > now]
        own: Counter[str] = Counter()
        for _, node, threads in self._echoes:
            own[node] += threads
        for pod in self.pods.records.values():
            if pod.member and pod.node and not pod.ended:
                own[pod.node] += pod.footprint.threads
        names, known = {node.name for node in nodes}, self.measurements.nodes
        self.measurements.nodes = {name: each for name, each in known.items() if name in names}
        profiled = chain.from_iterable(self.device_profiles.records.values())
        return survey(nodes, self.measurements.nodes, own, profiled)

    def _resurvey(self, old: object, new: object) -> None:
        self.measurements_changed()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self.changed.set()
        if old and old.member:
            name = _gang_name(old)
            self._members[name].pop(old.uid)
            self.pending.discard(old.uid)
            if not self._members[name]:
                del self._members[name]
            if new is None or new.node:
                self.assumed.pop(old.uid, None)
            if old.node and not old.ended and (new is None or new.ended):
                until = time.monotonic() + self._echo_seconds
                self._echoes.append((until, old.node, old.footprint.threads))
        if new and new.member:
            name = _gang_name(new)
            self._members.setdefault(name, {})[new.uid] = new
            if not new.node and not new.ended:
                self.pending.add(new.uid)
            if new.member.summary and old and old.member and not old.member.summary:
                # Pods of the gang that are gone by now were there for an earlier summary.
                earlier = {worker.pod.uid: worker for worker in self.ended.get(name, ())}
                now = {worker.pod.uid: worker for worker in self.workers_of(name)}
                self.ended[name] = list((earlier | now).values())


def _gang_name(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.member.gang if pod.member else ''}"
