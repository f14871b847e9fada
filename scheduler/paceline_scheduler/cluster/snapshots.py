"""The one place where a cycle's snapshot is built: from pods, past runs and recent evictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline_scheduler.cluster import backoff, gangs, runs
from paceline_scheduler.cluster.gangs import GangPod, PodGroup
from paceline_scheduler.cluster.objects import DisruptionBudget
from paceline_scheduler.cluster.state import ClusterView
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import Booking, RunningGang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.cycle import INCOMPLETE, Evict
from paceline_scheduler.queue.snapshot import Snapshot

# An eviction that has not shown by now was refused, by a budget say.
_EVICTION_SECONDS = 30


class _Formed(NamedTuple):
    """A group, and what it was formed from."""

    pods: Sequence[GangPod]
    budgets: Sequence[DisruptionBudget]
    group: PodGroup


class SnapshotBuilder:
    """Keeps what must outlast a cycle, and the API server does not hold."""

    def __init__(self, store: WorkloadStore, bind_seconds: float) -> None:
        self._store = store
        self._backoff = backoff.BindBackoff(bind_seconds)
        self._evicted: dict[str, float] = {}
        self._formed: dict[str, _Formed] = {}

    def build(
        self, view: ClusterView, now: float, *, learn_live: bool
    ) -> tuple[Snapshot, dict[str, PodGroup]]:
        """The snapshot, and the pods of each gang by its name."""
        self._evicted = {n: at for n, at in self._evicted.items() if now < at + _EVICTION_SECONDS}
        self._backoff.forget_old(now)
        groups = self._groups(view)
        self._learn(view, groups, now, learn_live)
        waiting, running = [], []
        for name, group in groups.items():
            gang, workers = group.gang, group.workers
            if isinstance(gang, RunningGang):
                gang = runs.recall_running(gang, workers, self._store, view.live, now)
                running.append(replace(gang, leaving=True) if name in self._evicted else gang)
            elif gang and self._backoff.holds(group, now):
                groups[name] = PodGroup(workers, obstacle=backoff.MESSAGE)
            elif gang:
                waiting.append(runs.recall_waiting(gang, workers[0], self._store, now))
        snapshot = Snapshot(
            now=now,
            nodes=view.nodes,
            survey=view.survey,
            bookings=view.bookings,
            terminating=view.terminating,
            waiting=waiting,
            running=running,
        )
        return snapshot, groups

    def note_eviction(self, evict: Evict, group: PodGroup, now: float) -> None:
        self._evicted[evict.gang.name] = now
        if evict.reason == INCOMPLETE:
            self._backoff.add(group, now)

    def _groups(self, view: ClusterView) -> dict[str, PodGroup]:
        """Only the gangs that changed are formed anew."""
        budgets: dict[str, list[DisruptionBudget]] = {}
        for budget in view.budgets:
            budgets.setdefault(budget.namespace, []).append(budget)
        before, self._formed = self._formed, {}
        for name, pods in view.gangs.items():
            formed, own = before.get(name), budgets.get(pods[0].pod.namespace, ())
            if formed is None or formed.pods is not pods or formed.budgets != own:
                formed = _Formed(pods, own, gangs.form(pods, own))
            self._formed[name] = formed
        return {name: formed.group for name, formed in self._formed.items()}

    def _learn(
        self, view: ClusterView, groups: Mapping[str, PodGroup], now: float, learn_live: bool
    ) -> None:
        live = groups.values() if learn_live and view.live.reports else ()
        if not (live or view.ended):
            return
        ledger = Ledger(view.nodes, view.survey, view.bookings)
        for group in live:
            runs.learn_from_running(group, ledger, self._store, view.live, now)
        for name, workers in view.ended.items():
            holding = (each for each in view.gangs.get(name, ()) if not each.pod.ended)
            booked = [Booking(each.node, each.pod.footprint) for each in holding if each.node]
            runs.learn_from_ended(workers, booked, ledger, self._store, now)
