"""Sia's policy (Jayaram Subramanya et al., SOSP 2023) for jobs of a fixed batch size and GPU count.

An integer program gives each job one GPU type or none. A job's goodput on a type counts relative
to that on its slowest, and is discounted for the restart if it is not there now. Unlike the real
Sia, which profiles jobs that adapt, it is told every job's true speeds.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from bench.simulate.engine import RESTART_SECONDS, Cluster, Job
from bench.simulate.packing import Packer

ROUND_SECONDS = 60
# The paper's defaults: the power that sets fairness, and the cost of leaving a job waiting.
POWER, WAITING_COST = -0.5, 1.1
# While the jobs stay the same only their ages change, so fewer and fewer rounds are solved.
_SLOWDOWN = 8


class Sia:
    def __init__(self, cluster: Cluster) -> None:
        self._packer = Packer(cluster)
        self._jobs: list[Job] = []
        self._next_round, self._interval = 0.0, ROUND_SECONDS

    def decide(self, cluster: Cluster) -> None:
        if (jobs := list(cluster.active.values())) != self._jobs:
            self._jobs, self._interval = jobs, ROUND_SECONDS
            self._next_round = math.ceil(cluster.now / ROUND_SECONDS) * ROUND_SECONDS
        if not jobs:
            return
        if cluster.now >= self._next_round:
            self._interval *= _SLOWDOWN
            self._next_round = cluster.now + self._interval
            self._run_round(cluster)
        cluster.alarm(None, self._next_round)

    def _run_round(self, cluster: Cluster) -> None:
        gpus, jobs = self._packer.gpus, self._jobs
        kinds = list(gpus)
        goodput = np.array([self._goodput(cluster, job) for job in jobs])
        sizes = np.array([job.trace.gpus for job in jobs])
        chosen = allocate(goodput, sizes, np.array(list(gpus.values())))
        layout = self._packer.repack({jobs[job]: kinds[kind] for job, kind in chosen.items()})
        for job in [job for job in cluster.running.values() if job.nodes != layout.get(job)]:
            cluster.stop(job)
        for job, nodes in layout.items():
            if not job.nodes:
                cluster.start(job, nodes, balanced=False)

    def _goodput(self, cluster: Cluster, job: Job) -> list[float]:
        speeds = self._packer.speeds(job)
        scale = job.trace.gpus / min(filter(None, speeds))
        if not job.nodes:
            return [speed * scale for speed in speeds]
        age, lost = cluster.now - job.trace.arrival, (job.starts - 1) * RESTART_SECONDS
        discount = max(0, age - lost) / (age + RESTART_SECONDS)
        home = cluster.kind[job.nodes[0]]
        pairs = zip(self._packer.gpus, speeds, strict=True)
        return [speed * scale * (1 if kind == home else discount) for kind, speed in pairs]


def allocate(
    goodput: NDArray[np.float64], sizes: NDArray[np.int_], gpus: NDArray[np.int_]
) -> dict[int, int]:
    """By job, the type that it gets. `goodput` has a row for each job, with 0 where it fails."""
    runs = goodput > 0
    cost = np.where(runs, np.where(runs, goodput, 1) ** POWER - WAITING_COST, 0)
    best = {job: int(kind) for job, kind in enumerate(cost.argmin(axis=1)) if cost[job, kind] < 0}
    asked = np.bincount(list(best.values()), sizes[list(best)], len(gpus)) if best else 0
    if np.all(asked <= gpus):
        return best
    of_job = sparse.kron(sparse.eye(len(sizes)), np.ones((1, len(gpus))))
    of_kind = sparse.kron(sizes[None, :], sparse.eye(len(gpus)))
    limits = np.concatenate([np.ones(len(sizes)), gpus])
    with _stdout_to_stderr():
        solved = optimize.milp(
            cost.ravel(),
            constraints=optimize.LinearConstraint(sparse.vstack([of_job, of_kind]), ub=limits),
            integrality=1,
            bounds=optimize.Bounds(0, runs.ravel()),
        )
    return {int(j): int(k) for j, k in np.argwhere(solved.x.reshape(goodput.shape) > 0.5)}


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """HiGHS sometimes prints a line of its own, which would spoil our JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
