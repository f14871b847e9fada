"""The policies that use the scheduler's own code. They know only what a run has shown.

Every job is taken to use `paceline.prepare` and to have shown that it saves and resumes.
"""

import math
import random
from dataclasses import replace
from functools import cache

from bench.simulate.engine import RESTART_SECONDS, Cluster, Job
from paceline_core.contract.gang import GPU_RESOURCE
from paceline_scheduler.learning.reports import RunReport, learn
from paceline_scheduler.model.records import Demand, Footprint, Gang, Node, RunningGang, WaitingGang
from paceline_scheduler.placement.ledger import Ledger
from paceline_scheduler.placement.profiles import survey
from paceline_scheduler.placement.search import Placement, place
from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Decision, Evict, Start
from paceline_scheduler.queue.ordering import Policy
from paceline_scheduler.queue.snapshot import Snapshot

LEARN_SECONDS = 120
LEARNING_ERROR = 0.05
"""The standard deviation of a run's reported speed, and apart from that of its step's time."""
SAVE_SECONDS = 30
"""How long an evicted job keeps its GPUs, to save and to exit."""
RETURN_SECONDS = 10
"""From then until its new pods are in the queue."""
# The real planner looks every five seconds. Here it looks when something is due, and this often.
_TICK_SECONDS = 3600


@cache
def _one_gpu(namespace: str) -> Demand:
    return Demand(Footprint({GPU_RESOURCE: 1}, namespace, threads=1), gpus=1)


class _Planned:
    """Keeps a ledger and a gang for each job in step with the cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self.nodes = [
            Node(name, {GPU_RESOURCE: size}, {"nvidia.com/gpu.product": cluster.kind[name]})
            for name, size in cluster.size.items()
        ]
        self.ledger = Ledger(self.nodes, survey(self.nodes, {}, {}))
        self.gangs: dict[str, WaitingGang | RunningGang] = {}
        self._unlearned: set[str] = set()

    def catch_up(self, cluster: Cluster) -> None:
        for name in self.gangs.keys() - cluster.active.keys():
            if isinstance(gang := self.gangs.pop(name), RunningGang):
                self.ledger.release(gang.bookings)
            self._unlearned.discard(name)
        for name in sorted(cluster.active.keys() - self.gangs.keys()):
            trace = cluster.active[name].trace
            size = trace.gpus
            self.gangs[name] = WaitingGang(
                name=name,
                namespace=trace.team,
                demand=_one_gpu(trace.team),
                size=size,
                min_size=size,
                queued_at=trace.arrival,
                resumable=True,
            )
        for job in list(cluster.running.values()):
            if job.name in self._unlearned and cluster.now >= job.working_from + LEARN_SECONDS:
                self._learn(cluster, job)
            gang = self.gangs[job.name]
            steps_left = job.steps_left if gang.workload.total_steps else None
            self.gangs[job.name] = gang.progressed(
                steps_left=steps_left, service_seconds=job.service
            )

    def start(self, cluster: Cluster, gang: Gang, placement: Placement) -> None:
        job, bookings = cluster.active[gang.name], placement.bookings(gang)
        cluster.start(job, placement.nodes, balanced=True)
        cluster.alarm(job, job.working_from + LEARN_SECONDS)
        self.ledger.book(bookings)
        self.gangs[gang.name] = self.gangs[gang.name].running(bookings, cluster.now)
        self._unlearned.add(gang.name)

    def stop(self, cluster: Cluster, name: str) -> None:
        gang = self._running(name)
        cluster.stop(cluster.active[name])
        self.ledger.release(gang.bookings)
        self.gangs[name] = replace(gang.waiting(), attempt=gang.attempt + 1)
        self._unlearned.discard(name)

    def snapshot(self, now: float) -> Snapshot:
        running = [gang for gang in self.gangs.values() if isinstance(gang, RunningGang)]
        return Snapshot(
            now=now,
            nodes=self.nodes,
            survey=self.ledger.survey,
            bookings=[booking for gang in running for booking in gang.bookings],
            waiting=[gang for gang in self.gangs.values() if isinstance(gang, WaitingGang)],
            running=running,
        )

    def _running(self, name: str) -> RunningGang:
        gang = self.gangs[name]
        assert isinstance(gang, RunningGang)
        return gang

    def _learn(self, cluster: Cluster, job: Job) -> None:
        self._unlearned.remove(job.name)
        gang, speeds = self._running(job.name), cluster.gpu_speeds(job, spread=False)
        if job.speed:
            chance = random.Random(f"{job.name} {job.starts}")
            error, step_error = (chance.lognormvariate(0, LEARNING_ERROR) for _ in range(2))
            report = RunReport(
                total_steps=math.ceil(job.trace.steps),
                step_seconds=step_error / job.speed,
                global_batch=1,
                balanced=True,
                speeds={worker: speed * error for worker, speed in enumerate(speeds)},
            )
        else:
            report = RunReport(out_of_memory_on=job.nodes[speeds.index(0)])
        with self.ledger.without(gang.bookings):
            learned = learn(self.ledger, gang, job.nodes, report)
        self.gangs[job.name] = replace(gang, workload=learned)
        if not job.speed:
            job.failures += 1
            self.stop(cluster, job.name)


class Paceline(_Planned):
    """One cycle for each event, under the planner's own timers."""

    def __init__(self, cluster: Cluster, policy: Policy | None = None) -> None:
        super().__init__(cluster)
        self._policy = replace(policy or Policy(), restart_seconds=RESTART_SECONDS)
        self._cooldowns = Cooldowns()
        self._saving: dict[str, float] = {}
        """By job, until when."""
        self._away: dict[str, float] = {}
        self._tick = 0.0

    def decide(self, cluster: Cluster) -> None:
        self.catch_up(cluster)
        self._follow_evicted(cluster)
        snapshot = self.snapshot(cluster.now).under(self._cooldowns)
        decisions = self.run_cycle(cluster, Cycle(snapshot, self._policy))
        self._cooldowns = snapshot.cooldowns.after(decisions, self._policy, cluster.now)
        for decision in decisions:
            if isinstance(decision, Start):
                self.start(cluster, decision.gang, decision.placement)
                job, gang = cluster.active[decision.gang.name], self._running(decision.gang.name)
                cluster.alarm(job, self._policy.yields_from(gang))
                cluster.alarm(job, self._policy.moves_from(gang))
            elif isinstance(decision, Evict):
                self._evict(cluster, decision.gang.name)
        if cluster.running and cluster.now >= self._tick:
            self._tick = cluster.now + _TICK_SECONDS
            cluster.alarm(None, self._tick)
        cluster.alarm(None, self._cooldowns.next_move)

    def run_cycle(self, cluster: Cluster, cycle: Cycle) -> list[Decision]:
        return cycle.decide()

    def snapshot(self, now: float) -> Snapshot:
        plain = super().snapshot(now)
        return replace(plain, waiting=[g for g in plain.waiting if g.name not in self._away])

    def _evict(self, cluster: Cluster, name: str) -> None:
        cluster.active[name].speed = 0
        self._unlearned.discard(name)
        self.gangs[name] = replace(self._running(name), leaving=True)
        self._saving[name] = cluster.now + SAVE_SECONDS
        cluster.alarm(None, self._saving[name])

    def _follow_evicted(self, cluster: Cluster) -> None:
        self._away = {name: until for name, until in self._away.items() if until > cluster.now}
        for name in [name for name, until in self._saving.items() if until <= cluster.now]:
            del self._saving[name]
            self.stop(cluster, name)
            self._away[name] = cluster.now + RETURN_SECONDS
            cluster.alarm(None, self._away[name])


class LeastAttainedService(_Planned):
    """Those with the least GPU time run. Service counts in doubling steps, as in Tiresias (Gu et
    al., NSDI 2019), or jobs with equal service would take turns and spend their time restarting."""

    _FIRST_STEP = 600

    def decide(self, cluster: Cluster) -> None:
        self.catch_up(cluster)
        levels = {job: self._level(job) for job in cluster.active.values()}
        queue = sorted(levels, key=lambda job: (levels[job], not job.nodes, job.trace.arrival))
        room, chosen = sum(cluster.size.values()), set()
        for job in queue:
            if job.trace.gpus <= room:
                room -= job.trace.gpus
                chosen.add(job)
        for job in [job for job in cluster.running.values() if job not in chosen]:
            self.stop(cluster, job.name)
        free = sum(cluster.free.values())
        for job in queue:
            gang = self.gangs[job.name]
            if not job.nodes and gang.size <= free and (placement := place(self.ledger, gang)):
                self.start(cluster, gang, placement)
                free -= gang.size
        if running := list(cluster.running.values()):
            job = min(running, key=self._until_next_level)
            cluster.alarm(job, cluster.now + self._until_next_level(job) + 1)

    def _level(self, job: Job) -> int:
        return int(math.log2(1 + job.service * job.trace.gpus / self._FIRST_STEP))

    def _until_next_level(self, job: Job) -> float:
        boundary: float = (2 ** (self._level(job) + 1) - 1) * self._FIRST_STEP
        return boundary / job.trace.gpus - job.service
