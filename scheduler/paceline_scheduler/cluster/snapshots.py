"""The one place where a cycle's snapshot is built: from pods, past runs and recent evictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline_scheduler.cluster import gangs, runs
from paceline_scheduler.cluster.avoidance import Avoidance
from paceline_scheduler.cluster.gangs import PodGroup
from paceline_scheduler.cluster.objects import GangPod, WatchedPod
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
from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.snapshot import Snapshot

# A controller makes a wave's pods as soon as it sees the last one end.
_WAVE_SECONDS = 15
# Only the classes system-cluster-critical and system-node-critical reach this priority.
_CRITICAL = 2_000_000_000
_HELD_BACK = (
    "kube-scheduler could not bind all of its workers last time, so it waits before trying again."
    " The FailedScheduling events of its last pods say why; a volume is the usual cause"
)

_Budgets = Mapping[str, Sequence[DisruptionBudget]]


class _Formed(NamedTuple):
    """A group, and what it was formed from."""

    pods: Sequence[GangPod]
    budgets: Sequence[DisruptionBudget]
    volumes: Volumes | None
    """None if its pods claim none."""
    regroup_seconds: float | None
    group: PodGroup


class SnapshotBuilder:
    """A builder that remembers what it has seen of the pods, and when it first saw it."""

    def __init__(self, store: WorkloadStore) -> None:
        self._store = store
        self._formed: dict[str, _Formed] = {}
        self._unbound: dict[str, float] = {}
        """By UID, when a released pod was first seen without a node."""
        self._waves: dict[tuple[str, int], float] = {}
        """By gang and count of pods, when a wave that is short was first seen."""

    def build(
        self, view: ClusterView, cooldowns: Cooldowns, now: float, *, learn_live: bool
    ) -> tuple[Snapshot, dict[str, PodGroup]]:
        """The snapshot, and the pods of each gang by its name."""
        budgets: dict[str, list[DisruptionBudget]] = {}
        for budget in view.budgets:
            budgets.setdefault(budget.namespace, []).append(budget)
        groups = self._groups(view, budgets)
        self._learn(view, groups, now, learn_live)
        waiting, running = [], []
        unbound, self._unbound = self._unbound, {}
        waves, self._waves = self._waves, {}
        avoidance = Avoidance(view.suspects, now)
        for name, group in groups.items():
            workers = group.workers
            annotations = (group.newest or workers[0]).member.annotations
            gang = group.gang and avoidance.apply(group.gang, annotations)
            if isinstance(gang, RunningGang):
                # It may have been given a barred node, and must be able to complete itself there.
                gang = gang.unbarred() if gang.barred and not gang.regrouping else gang
                gang = runs.recall_running(gang, workers, self._store, view.live, now)
                if gang.unbound_since is not None:
                    gang = replace(gang, unbound_since=self._unbound_since(group, unbound, now))
                running.append(gang)
            elif gang and group.last_wave and not self._has_settled(name, group, waves, now):
                groups[name] = PodGroup(workers)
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
            ordinary=_ordinary(view, budgets, waiting),
            teams=[each.team for each in view.team_quotas],
        ).under(cooldowns)
        for gang in waiting:
            if cooldowns.holds_back(gang, now):
                groups[gang.name] = PodGroup(groups[gang.name].workers, obstacle=_HELD_BACK)
        return snapshot, groups

    def _unbound_since(self, group: PodGroup, before: Mapping[str, float], now: float) -> float:
        """On our own clock: other machines wrote the times on the pods."""
        planned = (w for w in group.workers if w.live and w.node)
        released = (*planned, *(w for w in group.unplanned if not w.is_newcomer))
        since = {w.pod.uid: before.get(w.pod.uid, now) for w in released if not w.pod.node}
        self._unbound |= since
        return max(since.values(), default=now)

    def _has_settled(
        self, name: str, group: PodGroup, before: Mapping[tuple[str, int], float], now: float
    ) -> bool:
        key = name, len(group.workers)
        self._waves[key] = since = before.get(key, now)
        return now >= since + _WAVE_SECONDS

    def _groups(self, view: ClusterView, budgets: _Budgets) -> dict[str, PodGroup]:
        """Only the gangs that changed are formed anew."""
        before, self._formed = self._formed, {}
        for name, pods in view.gangs.items():
            formed, own = before.get(name), budgets.get(pods[0].pod.namespace, ())
            last = formed.regroup_seconds if formed else None
            seconds = runs.regroup_seconds(pods, view.live, last)
            if not (
                formed
                and seconds == last
                and formed.pods is pods
                and formed.budgets == own
                and formed.volumes in (None, view.volumes)
            ):
                volumes = view.volumes if any(p.member.volume_claims for p in pods) else None
                formed = _Formed(
                    pods, own, volumes, seconds, gangs.form(pods, own, view.volumes, seconds)
                )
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
    highest = max((gang.priority for gang in waiting if gang.may_preempt), default=-math.inf)
    wanting = {gang.namespace for gang in waiting if gang.demand.gpus}
    teams = (each.team for each in view.team_quotas if each.team.guaranteed)
    reclaiming = any(not wanting.isdisjoint(team.namespaces) for team in teams)

    def matters(pod: WatchedPod) -> bool:
        if pod.priority < highest:
            return True
        profile = view.survey.profiles.get(pod.node or "") if wanting else None
        gpus = profile.gpus if profile else {}
        return bool(gpus) and (reclaiming or not gpus.keys().isdisjoint(pod.footprint.requests))

    return [
        OrdinaryPod(
            uid=pod.uid,
            name=pod.name,
            priority=pod.priority,
            critical=pod.priority >= _CRITICAL or pod.namespace == "kube-system",
            bookings=(Booking(pod.node, pod.footprint),),
            budgets=tuple(
                budget
                for budget in budgets.get(pod.namespace, ())
                if matches(budget.selector, pod.footprint.labels)
            ),
        )
        for pod in view.ordinary
        if pod.node and matters(pod)
    ]
