"""Gavel's heterogeneity-aware max-min fairness (Narayanan et al., OSDI 2020), from the paper.

A linear program gives each job a part of the time on each GPU type. In each round, the jobs that
are furthest behind their parts run. As in the paper's simulator, it knows every job's true speeds,
and pays nothing for a switch. It pays for spanning nodes, and packs each round afresh.
"""

import math
from collections import Counter, defaultdict

import numpy as np
from scipy import optimize, sparse

from bench.simulate.engine import Cluster, Job
from bench.simulate.packing import Packer

ROUND_SECONDS = 1800
# Max-min leaves open what jobs above the minimum get. This hands them what would stay idle.
_TIE_BREAK = 1e-6


class MaxMinFairness:
    def __init__(self, cluster: Cluster) -> None:
        self._packer = Packer(cluster)
        self._gpus = self._packer.gpus
        self._jobs: list[Job] = []
        self._parts: dict[tuple[Job, str], float] = {}
        self._had: Counter[tuple[Job, str]] = Counter()
        """Rounds since the parts were last computed."""
        self._owed: defaultdict[tuple[Job, str], float] = defaultdict(float)
        """Rounds over the job's life. Under load the parts change too often to catch up on."""
        self._next_round = 0.0

    def decide(self, cluster: Cluster) -> None:
        if cluster.now < self._next_round or not cluster.active:
            return
        self._next_round = cluster.now + ROUND_SECONDS
        cluster.alarm(None, self._next_round)
        if (jobs := list(cluster.active.values())) != self._jobs:
            self._jobs, self._parts = jobs, self._allocate(jobs)
            self._had.clear()
        for job in list(cluster.running.values()):
            cluster.stop(job)
        for pair, part in self._parts.items():
            self._owed[pair] += part
        free, chosen = self._gpus.copy(), dict[Job, str]()
        for job, kind in sorted(self._parts, key=self._priority, reverse=True):
            if job not in chosen and job.trace.gpus <= free[kind]:
                free[kind] -= job.trace.gpus
                chosen[job] = kind
                self._had[job, kind] += 1
                self._owed[job, kind] -= 1
        for job, nodes in self._packer.pack(chosen).items():
            cluster.start(job, nodes, balanced=False, restart_seconds=0)

    def _priority(self, pair: tuple[Job, str]) -> tuple[float, float]:
        part, had = self._parts[pair], self._had[pair]
        return part / had if had else math.inf, self._owed[pair]

    def _allocate(self, jobs: list[Job]) -> dict[tuple[Job, str], float]:
        """Maximises the least throughput, each over that under an equal share, times its GPUs."""
        kinds, count = list(self._gpus), len(jobs)
        gpus = np.array([self._gpus[kind] for kind in kinds])
        sizes = np.array([job.trace.gpus for job in jobs])
        speeds = np.array([self._packer.speeds(job) for job in jobs])
        worth = speeds * (sizes / (speeds @ gpus / gpus.sum()))[:, None]
        of_job = sparse.kron(sparse.eye(count), np.ones((1, len(kinds))))
        of_kind = sparse.kron(sizes[None, :], sparse.eye(len(kinds)))
        least = [-of_job.multiply(worth.ravel()), np.ones((count, 1))]
        solved = optimize.linprog(
            np.append(-_TIE_BREAK * worth.ravel(), -1),
            A_ub=sparse.bmat([least, [of_job, None], [of_kind, None]]),
            b_ub=np.concatenate([np.zeros(count), np.ones(count), gpus]),
        )
        parts = solved.x[:-1].reshape(speeds.shape) * (speeds > 0)
        return {(jobs[j], kinds[k]): parts[j, k] for j, k in np.argwhere(parts > 1e-9)}
