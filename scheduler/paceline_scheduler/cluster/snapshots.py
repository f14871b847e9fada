"""The one place where a cycle's snapshot is built: from pods, past runs and recent evictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline_scheduler.cluster import backoff, gangs, runs
from paceline_scheduler.cluster.avoidance import Avoidance
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.objects import GangPod
from paceline_scheduler.cluster.shrinking import Shrinking
from paceline_scheduler.cluster.state import ClusterView
from paceline_scheduler.cluster.volumes import Volumes
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.model.records import (
    Booking,
    DisruptionBudget,
    OrdinaryPod,
    RunningGang,
    WaitingGang,
)
from paceline_scheduler.model.rules import matches
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.queue.decisions import INCOMPLETE, Evict, Preempt
from paceline_scheduler.queue.snapshot import Snapshot

# An eviction that has not shown by now was refused, by a budget say.
_EVICTION_SECONDS = 30
# Other schedulers do not know whom cleared room is for. A gang that keeps losing it to them waits
# twice as long each time before it preempts again.
_PREEMPT_AGAIN_SECONDS, _MAX_DOUBLINGS = 15, 6
# A controller makes a wave's pods as soon as it sees the last one end.
_WAVE_SECONDS = 15

_Budgets = Mapping[str, Sequence[DisruptionBudget]]


class _Formed(NamedTuple):
    """A group, and what it was formed from."""

    pods: Sequence[GangPod]
    budgets: Sequence[DisruptionBudget]
    volumes: Volumes | None
    """None if its pods claim none."""
    group: PodGroup


class SnapshotBuilder:
    """Keeps what must outlast a cycle, and the API server does not hold."""

    def __init__(self, store: WorkloadStore, bind_seconds: float) -> None:
        self._store = store
        self._backoff = backoff.BindBackoff(bind_seconds)
        self._shrinking = Shrinking()
        self._evicted: dict[str, float] = {}
        """When, by a gang's name or an ordinary pod's UID."""
        self._preempting: dict[str, tuple[float, int]] = {}
        """By gang, when it may preempt ordinary pods again, and how often it has."""
        self._formed: dict[str, _Formed] = {}
        self._unbound: dict[str, float] = {}
        """By UID, when a released pod was first seen without a node."""
        self._waves: dict[tuple[str, int], float] = {}
        """By gang and count of pods, when a wave that is short was first seen."""

    def build(
        self, view: ClusterView, now: float, *, learn_live: bool
    ) -> tuple[Snapshot, dict[str, PodGroup]]:
        """The snapshot, and the pods of each gang by its name."""
        self._evicted = {n: at for n, at in self._evicted.items() if now < at + _EVICTION_SECONDS}
        self._backoff.forget_old(now)
        budgets: dict[str, list[DisruptionBudget]] = {}
        for budget in view.budgets:
            budgets.setdefault(budget.namespace, []).append(budget)
        groups = self._groups(view, budgets)
        self._preempting = {name: each for name, each in self._preempting.items() if name in groups}
        self._learn(view, groups, now, learn_live)
        kept = self._shrinking.bookings(groups, now)
        waiting, running = [], []
        unbound, self._unbound = self._unbound, {}
        waves, self._waves = self._waves, {}
        avoidance = Avoidance(view.suspects, now)
        for name, group in groups.items():
            workers = group.workers
            gang = group.gang and avoidance.apply(group.gang, workers[0].member.annotations)
            if isinstance(gang, RunningGang):
                # It may have been given a barred node, and must be able to complete itself there.
                gang = gang.unbarred() if gang.barred else gang
                gang = runs.recall_running(gang, workers, self._store, view.live, now)
                if gang.unbound_since is not None:
                    gang = replace(gang, unbound_since=self._unbound_since(group, unbound, now))
                running.append(replace(gang, leaving=True) if name in self._evicted else gang)
            elif gang and self._backoff.holds(group, now):
                groups[name] = PodGroup(workers, obstacle=backoff.MESSAGE)
            elif gang and group.last_wave and not self._has_settled(name, group, waves, now):
                groups[name] = PodGroup(workers)
            elif gang:
                waiting.append(self._waiting(gang, group, now))
        ordinary = _ordinary(view, budgets, waiting)
        evicted = (pod for pod in view.ordinary if pod.uid in self._evicted)
        snapshot = Snapshot(
            now=now,
            nodes=view.nodes,
            survey=view.survey,
            bookings=[*view.bookings, *kept],
            terminating=[
                *view.terminating,
                *(Booking(p.node, p.footprint) for p in evicted if p.node),
            ],
            waiting=waiting,
            running=running,
            ordinary=[pod for pod in ordinary if pod.uid not in self._evicted],
            teams=[each.team for each in view.team_quotas],
        )
        return snapshot, groups

    def note_eviction(self, evict: Evict, group: PodGroup, now: float) -> None:
        self._evicted[evict.gang.name] = now
        if evict.kept:
            self._shrinking.add(group, evict.kept, now)
        if evict.reason == INCOMPLETE:
            self._backoff.add(group, now)

    def note_preemptions(self, preemptions: Sequence[Preempt], now: float) -> None:
        self._evicted.update((each.pod.uid, now) for each in preemptions)
        for name in {each.gang.name for each in preemptions}:
            times = min(self._preempting.get(name, (0, 0))[1], _MAX_DOUBLINGS)
            self._preempting[name] = now + _PREEMPT_AGAIN_SECONDS * 2**times, times + 1

    def _unbound_since(self, group: PodGroup, before: Mapping[str, float], now: float) -> float:
        """On our own clock: other machines wrote the times on the pods."""
        released = (*(w for w in group.workers if w.live and w.node), *group.unplanned)
        since = {w.pod.uid: before.get(w.pod.uid, now) for w in released if not w.pod.node}
        self._unbound |= since
        return max(since.values(), default=now)

    def _has_settled(
        self, name: str, group: PodGroup, before: Mapping[tuple[str, int], float], now: float
    ) -> bool:
        key = name, len(group.workers)
        self._waves[key] = since = before.get(key, now)
        return now >= since + _WAVE_SECONDS

    def _waiting(self, gang: WaitingGang, group: PodGroup, now: float) -> WaitingGang:
        gang = runs.recall_waiting(gang, group.workers[0], self._store, now)
        if group in self._shrinking:
            gang = replace(gang, shrunk=True)
        failed = self._backoff.failed_again(group)
        lost = now < self._preempting.get(gang.name, (0, 0))[0]
        return replace(gang, failed_to_bind=failed, lost_room=lost) if failed or lost else gang

    def _groups(self, view: ClusterView, budgets: _Budgets) -> dict[str, PodGroup]:
        """Only the gangs that changed are formed anew."""
        before, self._formed = self._formed, {}
        for name, pods in view.gangs.items():
            formed, own = before.get(name), budgets.get(pods[0].pod.namespace, ())
            if not (
                formed
                and formed.pods is pods
                and formed.budgets == own
                and formed.volumes in (None, view.volumes)
            ):
                volumes = view.volumes if any(p.member.volume_claims for p in pods) else None
                formed = _Formed(pods, own, volumes, gangs.form(pods, own, view.volumes))
            self._formed[name] = formed
        return {name: formed.group for name, formed in self._formed.items()}

    def _learn(
        self, view: ClusterView, groups: Mapping[str, PodGroup], now: float, learn_live: bool
    ) -> None:
        live = groups.values() if learn_live and view.live else ()
        if not (live or view.ended):
            return
        ledger = Ledger(view.nodes, view.survey, view.bookings)
        for group in live:
            runs.learn_from_running(group, ledger, self._store, view.live, now)
        for name, workers in view.ended.items():
            holding = (each for each in view.gangs.get(name, ()) if not each.pod.ended)
            booked = [Booking(each.node, each.pod.footprint) for each in holding if each.node]
            runs.learn_from_ended(workers, booked, ledger, self._store, now)


def _ordinary(
    view: ClusterView, budgets: _Budgets, waiting: Sequence[WaitingGang]
) -> list[OrdinaryPod]:
    highest = max((gang.priority for gang in waiting if gang.may_preempt), default=None)
    return [
        OrdinaryPod(
            uid=pod.uid,
            priority=pod.priority,
            bookings=(Booking(pod.node, pod.footprint),),
            budgets=tuple(
                budget
                for budget in budgets.get(pod.namespace, ())
                if matches(budget.selector, pod.footprint.labels)
            ),
        )
        for pod in view.ordinary
        if highest is not None and pod.priority < highest and pod.node
    ]
