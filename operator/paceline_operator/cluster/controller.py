"""Gathers what bears on each job, and carries out the plans."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from paceline_core.api import API_VERSION, KIND, PLURAL, team_quota
from paceline_core.contract import gang, kueue
from paceline_core.kube import ApiError, Kube, path
from paceline_core.mirror import Mirror
from paceline_core.pods import Json
from paceline_operator.builders import events
from paceline_operator.cluster import creator
from paceline_operator.cluster.job_cache import PAGE_SIZE, JobCache, Tracked
from paceline_operator.cluster.log_keeper import LogKeeper
from paceline_operator.cluster.measurements import Readings
from paceline_operator.cluster.submissions import Submissions
from paceline_operator.cluster.suspect_store import SuspectStore
from paceline_operator.cluster.work_queue import WorkQueue
from paceline_operator.model.job import Job
from paceline_operator.model.pod import Pod, read_pod
from paceline_operator.model.team import Team, read_team, team_of
from paceline_operator.planning import admission, quota, succession
from paceline_operator.planning.plan import plan
from paceline_operator.planning.records import Observed, Plan

_log = logging.getLogger(__name__)
_WORKERS, _RECALLERS = 16, 4
_RECALL_RETRY_SECONDS = 5
# Pods change in bursts. Waiting this long turns a burst into one status write.
_GATHER_SECONDS = 0.2
# A restart waits twice for its old pods to change, and a small gang's status is cheap to write.
_HURRY_SECONDS, _SMALL_GANG = 0.02, 16


class Indices(NamedTuple):
    """What kopf's watches keep up to date, in every replica."""

    job_versions: Mapping[str, int]
    """By UID, as far as the watch has brought them."""
    priority_classes: Mapping[None, Collection[quota.PriorityClass]]


class _Node(NamedTuple):
    name: str
    lost: bool


class Controller:
    def __init__(self, kube: Kube, namespace: str, indices: Indices, *, keep_logs: bool) -> None:
        """Pods and nodes have watches of our own. kopf would list them all in one piece."""
        self._kube, self._keep_logs = kube, keep_logs
        self._queue = WorkQueue()
        self.jobs = JobCache(kube, indices.job_versions, self._job_changed)
        self._recalls = WorkQueue()
        """The shelved jobs that need a look."""
        self._pods_of: dict[str, dict[str, Pod]] = {}
        self._lost: set[str] = set()
        self._readings = Readings()
        self._claimants: dict[str, dict[str, quota.Claimant]] = {}
        """The jobs that wait for quota, by namespace and UID."""
        self._pods = Mirror(
            kube,
            path("pods"),
            read_pod,
            self._pod_changed,
            page_size=PAGE_SIZE,
            labelSelector=gang.JOB,
        )
        self._nodes = Mirror(kube, path("nodes"), _read_node, self._node_changed)
        self._teams = Mirror(
            kube, path(team_quota.PLURAL, group=API_VERSION), read_team, self._team_changed
        )
        self.suspect_store = SuspectStore(
            kube, namespace, lambda: {node.name for node in self._nodes.records.values()}
        )
        self._submissions = Submissions(kube)
        self._classes = indices.priority_classes

    @property
    def fresh(self) -> bool:
        return all(each.fresh for each in (self._pods, self._nodes, self._teams, self.jobs))

    def jobs_and_pods(self) -> list[tuple[Job, list[Pod]]]:
        """Safe to call from another thread."""
        return [(job, self._pods_in(job)) for job in self.jobs.all()]

    def hear(self, readings: Readings) -> None:
        self.suspect_store.hear_agents(readings.device_faults)
        # A node that has begun to work must be noticed, or the job would count as idle throughout.
        news = readings.workers or readings.idle_nodes or self._readings.idle_nodes
        self._readings = readings
        for uid, pods in self._pods_of.items() if news else ():
            if any(pod.started and not pod.exit for pod in pods.values()):
                self._queue.add(uid)

    async def run(self, indexed: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in (self._pods, self._nodes, self._teams, self.jobs):
                tasks.create_task(cache.run())
                await cache.loaded.wait()
            tasks.create_task(self.suspect_store.run())
            tasks.create_task(self._submissions.run())
            logs = LogKeeper(self._kube, tasks, self._lost) if self._keep_logs else None
            await indexed.wait()
            for _ in range(_WORKERS):
                tasks.create_task(self._work(logs))
            for _ in range(_RECALLERS):
                tasks.create_task(self._recall())

    def _job_changed(self, job: Job) -> None:
        self.suspect_store.hear_job(job)
        self._submissions.hear(job)
        tracked = self.jobs.get(job.uid)
        if job.deleting or tracked is None:
            self._claim(job, None)
        if job.deleting or tracked is None or job.status.completion_time:
            for successor in self._successors(job):
                self._queue.add(successor.uid)
        # At once, or a list of many that have ended would be in memory whole.
        if tracked and (self._queue.is_busy(job.uid) or not self._shelve_if_done(tracked)):
            self._queue.add(job.uid)

    def _successors(self, job: Job) -> list[Job]:
        return [
            each for each in self.jobs.neighbours(job) if succession.awaited_by(each) == job.name
        ]

    def _shelve_if_done(self, tracked: Tracked) -> bool:
        """A job that has ended is needed again only if it or a pod changes, or a time comes."""
        job, now = tracked.job, self._kube.clock.now()
        if not job.status.completion_time:
            return False
        pods = self._pods_in(job)
        if tracked.departed or any(pod.gone_by for pod in pods):
            return False
        try:
            decided = plan(job, Observed(pods, self._lost), now)
        except Exception:  # a worker meets it again, and reports it
            return False
        if decided.status != job.status or decided.delete or decided.delete_job:
            return False
        self._claim(job, None)
        self.jobs.shelve(job)
        if decided.look_again_at:
            self._recalls.add_after(job.uid, decided.look_again_at - now)
        return True

    async def _recall(self) -> None:
        while True:
            uid = await self._recalls.take()
            try:
                await self.jobs.recall(uid)
            except ApiError as error:
                _log.warning("reading a job that has ended: %s", error)
                self._recalls.add_after(uid, _RECALL_RETRY_SECONDS)
            self._recalls.done(uid)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            del self._pods_of[old.job_uid][old.uid]
            if not self._pods_of[old.job_uid]:
                del self._pods_of[old.job_uid]
            self._queue.add_after(old.job_uid, _GATHER_SECONDS)
            # A pod that is being deleted goes within a moment of showing its summary.
            tracked = self.jobs.get(old.job_uid) if not new and old.exit else None
            if tracked and tracked.job.namespace == old.namespace and not tracked.job.deleting:
                tracked.departed.append(old)
            # What it held of a quota is free now.
            if (not new or new.stopped) and (owner := self.jobs.get(old.job_uid)):
                owner.spare_at = 0
        if new:
            self._pods_of.setdefault(new.job_uid, {})[new.uid] = new
            ending = (new.exit or new.gone_by) and len(self._pods_of[new.job_uid]) <= _SMALL_GANG
            self._queue.add_after(new.job_uid, _HURRY_SECONDS if ending else _GATHER_SECONDS)
            if self.jobs.is_shelved(new.job_uid):
                self._recalls.add(new.job_uid)

    def _node_changed(self, old: _Node | None, new: _Node | None) -> None:
        if old:
            self._lost.discard(old.name)
        if new and new.lost:
            self._lost.add(new.name)
            for pod in self._pods.records.values():
                if pod.node == new.name:
                    self._queue.add(pod.job_uid)

    def _team_changed(self, old: Team | None, new: Team | None) -> None:
        namespaces = {name for team in (old, new) if team for name in team.namespaces}
        for job in self.jobs.all():
            if job.namespace in namespaces:
                self._queue.add(job.uid)

    async def _work(self, logs: LogKeeper | None) -> None:
        while True:
            uid = await self._queue.take()
            if (tracked := self.jobs.get(uid)) and not tracked.job.deleting:
                try:
                    await self._reconcile(tracked, logs)
                    tracked.errors = 0
                    if self.jobs.get(uid):
                        self._shelve_if_done(tracked)
                except Exception as error:  # one job must never stop the others
                    self._retry(tracked, error)
            self._queue.done(uid)

    def _retry(self, tracked: Tracked, error: Exception) -> None:
        job, expected = tracked.job, isinstance(error, ApiError)
        _log.warning("%s", error, exc_info=not expected, extra=_about(job))
        tracked.errors += 1
        self._queue.add_after(job.uid, min(30, 0.25 * 2 ** min(tracked.errors, 10)))

    async def _reconcile(self, tracked: Tracked, logs: LogKeeper | None) -> None:
        job = tracked.job
        pods = await tracked.slow_starts.explain(self._kube, job, self._pods_in(job))
        pods = await tracked.last_words.explain(self._kube, job, pods)
        after = succession.awaited_by(job)
        predecessor = await self.jobs.named(job.namespace, after) if after else None
        seen, now = self._observe(job, tracked, pods, predecessor), self._kube.clock.now()
        decided = plan(job, seen, now)
        if decided.status != job.status and not await self._store(job, decided, now):
            return
        del tracked.departed[: len(seen.departed)]
        if logs and not decided.delete_job:
            await logs.keep(tracked, pods, decided.delete)
        pods_path = path("pods", job.namespace)
        await asyncio.gather(
            *(
                self._kube.delete(f"{pods_path}/{pod.name}", pod.uid, decided.grace_seconds)
                for pod in decided.delete
            )
        )
        if decided.create:
            self._queue.add_after(job.uid, creator.ECHO_SECONDS)
            before = tracked.refusal
            await creator.create(self._kube, tracked, decided.create)
            if tracked.refusal and tracked.refusal is not before:
                self._queue.add(job.uid)
        elif decided.status.state != "Pending":
            tracked.refusal = None
        self._claim(job, tracked.refusal.shortfall if tracked.refusal else None)
        if decided.add_spare is not None:
            self._queue.add_after(job.uid, creator.SPARE_SECONDS)
            if job.namespace not in self._claimants:  # a job that has no pods comes first
                await creator.add_spare(self._kube, tracked, decided.add_spare)
        if decided.newcomers:
            await self._add_newcomers(tracked, decided)
        await self._release_groups(tracked, decided.abandoned_groups)
        if decided.suspend:
            body = {"metadata": {"uid": job.uid}, "spec": {"runPolicy": {"suspend": True}}}
            await self._kube.patch(_job_path(job), body)
        if decided.delete_job:
            await self._kube.delete(_job_path(job), job.uid)
        for time in filter(None, (decided.look_again_at, tracked.slow_starts.look_again_at)):
            self._queue.add_after(job.uid, time - self._kube.clock.now())

    async def _add_newcomers(self, tracked: Tracked, decided: Plan) -> None:
        """A job that has no pods comes before a gang that only grows."""
        attempt, pause = decided.status.attempt, float(creator.SPARE_SECONDS)
        if (attempt and attempt.short_time) or tracked.job.namespace not in self._claimants:
            pause = await creator.add_newcomers(self._kube, tracked, decided.newcomers)
        self._queue.add_after(tracked.job.uid, pause)

    async def _release_groups(self, tracked: Tracked, groups: Collection[str]) -> None:
        for name in set(groups) - tracked.released_groups:
            for version in kueue.API_VERSIONS:
                where = path("workloads", tracked.job.namespace, name, group=version)
                await self._kube.delete(where, None)
            tracked.released_groups.add(name)

    def _observe(
        self, job: Job, tracked: Tracked, pods: list[Pod], predecessor: Job | None
    ) -> Observed:
        for pod in pods:
            tracked.created.pop(pod.name, None)
        said = self._readings.workers
        live = {p.name: each for p in pods if (each := said.get((job.namespace, p.name)))}
        claimants = self._claimants.get(job.namespace)
        give_way = None
        if claimants and job.spec:
            give_way = quota.give_way_to(job.spec, self._priority(job), claimants.values())
        rival = admission.rival_writer(job, self.jobs.neighbours(job))
        departed = list(tracked.departed)
        awaited = bool(job.policy.ttl_seconds_after_finished is not None and self._successors(job))
        return Observed(
            pods,
            self._lost,
            tracked.refusal,
            live,
            give_way,
            rival,
            departed,
            predecessor,
            awaited,
            team_of(job.namespace, self._teams.records.values()),
            self._readings.idle_nodes,
        )

    def _pods_in(self, job: Job) -> list[Pod]:
        """Anyone can write an owner reference, on a pod of their own namespace."""
        owned = list(self._pods_of.get(job.uid, {}).values())
        return [pod for pod in owned if pod.namespace == job.namespace]

    def _priority(self, job: Job) -> int:
        return quota.priority(job.spec, self._classes.get(None, ())) if job.spec else 0

    def _claim(self, job: Job, shortfall: quota.Shortfall | None) -> None:
        """Record whether the job waits for quota, and tell the lesser jobs if that has changed."""
        claimants = self._claimants.setdefault(job.namespace, {})
        old, new = claimants.pop(job.uid, None), None
        if shortfall and (tracked := self.jobs.get(job.uid)) and not tracked.job.deleting:
            new = claimants[job.uid] = quota.Claimant(job.name, self._priority(job), shortfall)
        if not claimants:
            del self._claimants[job.namespace]
        if old != new and (changed := new or old):
            for other in self.jobs.neighbours(job):
                if not other.status.completion_time and self._priority(other) < changed.priority:
                    self._queue.add(other.uid)

    async def _store(self, job: Job, decided: Plan, now: float) -> bool:
        """False if the job changed meanwhile, which makes the whole plan void."""
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": job.name, "uid": job.uid, "resourceVersion": job.version},
            "status": decided.status.to_json(),
        }
        try:
            stored: Json | None = await self._kube.replace(_job_path(job, "status"), body)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            self._take(job, await self._kube.find(_job_path(job)))
            return False
        self._take(job, stored)
        if decided.status.state != job.status.state:
            _log.info("the job is %s", decided.status.state, extra=_about(job))
        for event in events.transitions(job, decided.status, now):
            with suppress(ApiError):
                await self._kube.create(path("events", job.namespace), event)
        return True

    def _take(self, job: Job, body: Json | None) -> None:
        if body and body["metadata"]["uid"] == job.uid:
            self.jobs.observe(body)
        else:
            self.jobs.forget(job.uid)


def _about(job: Job) -> dict[str, Json]:
    return {"fields": {"namespace": job.namespace, "job": job.name}}


def _job_path(job: Job, *subresource: str) -> str:
    return path(PLURAL, job.namespace, job.name, *subresource, group=API_VERSION)


def _read_node(node: Json) -> _Node:
    conditions = node.get("status", {}).get("conditions", ())
    lost = any(c["type"] == "Ready" and c["status"] == "Unknown" for c in conditions)
    return _Node(node["metadata"]["name"], lost)
