"""The simulated cluster: what really happens to a job, whatever a policy believes."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean
from typing import Protocol

from bench.simulate.gavel import TraceJob

RESTART_SECONDS = 60
MIXED_EFFICIENCY = (0.80, 0.87)
"""The part of their summed speed that unequal GPUs reach: `fraction_of_ideal` in `balance`."""
_DAY = 86400


@dataclass(eq=False)
class Job:
    trace: TraceJob
    name: str
    steps_left: float
    service: float = 0
    """Seconds for which it has held its GPUs."""
    nodes: tuple[str, ...] = ()
    starts: int = 0
    failures: int = 0
    """The starts that ended because its model does not run there."""
    speed: float = 0
    working_from: float = 0
    """When its restart is over."""
    finished: float | None = None


class Policy(Protocol):
    def decide(self, cluster: "Cluster") -> None:
        """Start and stop jobs. Called at each arrival, end and alarm."""


class Cluster:
    def __init__(self, gpus: Mapping[str, int], per_node: int) -> None:
        self.size = {
            f"{kind}-{index}": min(per_node, total - first)
            for kind, total in gpus.items()
            for index, first in enumerate(range(0, total, per_node))
        }
        self.kind = {node: node.rpartition("-")[0] for node in self.size}
        self.free = dict(self.size)
        self.now = 0.0
        self.active: dict[str, Job] = {}
        """Jobs that have arrived and not ended, in order of arrival."""
        self.running: dict[str, Job] = {}
        self._alarms: list[tuple[float, int, Job | None, int]] = []
        self._order = count()

    def gpu_speeds(self, job: Job, *, spread: bool) -> list[float]:
        """Each GPU's part of the job's steps a second. 0 where its model does not run."""
        table = job.trace.spread if spread else job.trace.together
        return [table.get(self.kind[node], 0) / job.trace.gpus for node in job.nodes]

    def start(
        self,
        job: Job,
        nodes: Sequence[str],
        *,
        balanced: bool,
        restart_seconds: float = RESTART_SECONDS,
    ) -> None:
        for node, taken in Counter(nodes).items():
            self.free[node] -= taken
        if len(nodes) != job.trace.gpus or job.nodes or any(self.free[node] < 0 for node in nodes):
            raise AssertionError(f"{job.name} cannot start on {nodes}")
        job.nodes = tuple(nodes)
        speeds = self.gpu_speeds(job, spread=len(set(nodes)) > 1)
        job.speed = min(speeds) * len(speeds)
        if balanced and job.speed and len({self.kind[node] for node in nodes}) > 1:
            job.speed = sum(speeds) * random.Random(job.name).uniform(*MIXED_EFFICIENCY)
        job.working_from = self.now + (restart_seconds if job.starts else 0)
        job.starts += 1
        self.running[job.name] = job

    def stop(self, job: Job) -> None:
        """Its work is saved."""
        for node in job.nodes:
            self.free[node] += 1
        job.nodes = ()
        del self.running[job.name]

    def alarm(self, job: Job | None, at: float) -> None:
        """Ask the policy again then: in any case, or if the job has not been stopped meanwhile."""
        heapq.heappush(self._alarms, (at, next(self._order), job, job.starts if job else 0))

    def replay(self, trace: Sequence[TraceJob], policy: Policy) -> list[Job]:
        jobs = [Job(each, f"job-{index}", each.steps) for index, each in enumerate(trace)]
        coming = jobs[::-1]
        while coming or self.active:
            ends = {job: self._end(job) for job in self.running.values()}
            arrival = coming[-1].trace.arrival if coming else math.inf
            moment = min(arrival, self._next_alarm(), *ends.values())
            if moment == math.inf:
                raise AssertionError(f"{len(self.active)} jobs wait on an idle cluster")
            self._advance(moment)
            for job in (job for job, end in ends.items() if end <= moment):
                self.stop(job)
                job.finished = moment
                del self.active[job.name]
            while coming and coming[-1].trace.arrival <= moment:
                self.active[coming[-1].name] = coming[-1]
                coming.pop()
            policy.decide(self)
        return jobs

    def _end(self, job: Job) -> float:
        return (
            max(self.now, job.working_from) + job.steps_left / job.speed if job.speed else math.inf
        )

    def _next_alarm(self) -> float:
        while self._alarms:
            at, _, job, starts = self._alarms[0]
            if at > self.now and (job is None or (job.nodes and job.starts == starts)):
                return at
            heapq.heappop(self._alarms)
        return math.inf

    def _advance(self, moment: float) -> None:
        for job in self.running.values():
            worked = max(0, moment - max(self.now, job.working_from))
            job.steps_left = max(0, job.steps_left - worked * job.speed)
            job.service += moment - self.now
        self.now = moment


def summarise(jobs: Sequence[Job], gpus: int) -> dict[str, float]:
    times = {job: (job.finished or 0) - job.trace.arrival for job in jobs}
    ordered = sorted(times.values())
    span = max(job.finished or 0 for job in jobs) - jobs[0].trace.arrival
    # Against running alone on its fastest GPUs; and against a minute at least, as is usual.
    alone = {job: job.trace.steps / max(job.trace.together.values()) for job in jobs}
    return {
        "mean_jct_hours": fmean(ordered) / 3600,
        "p99_jct_hours": ordered[math.ceil(0.99 * len(ordered)) - 1] / 3600,
        "worst_slowdown": max(times[job] / max(60, alone[job]) for job in jobs),
        "mean_alone_hours": fmean(alone.values()) / 3600,
        "utilisation": sum(job.service * job.trace.gpus for job in jobs) / (span * gpus or 1),
        "restarts_per_job": fmean(job.starts - 1 for job in jobs),
        # A job that runs for less than a day counts as running for one.
        "restarts_per_day_max": max(
            (job.starts - 1 - job.failures) / max(1, job.service / _DAY) for job in jobs
        ),
    }
