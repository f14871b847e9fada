"""One trace under one policy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from bench.simulate import gavel
from bench.simulate.engine import Cluster, Policy, summarise
from bench.simulate.fifo import Fifo
from bench.simulate.max_min import MaxMinFairness
from bench.simulate.planned import LeastAttainedService, Paceline
from bench.simulate.sia import Sia

POLICIES: dict[str, Callable[[Cluster], Policy]] = {
    "paceline": Paceline,
    "blind": lambda _: Fifo(),
    "scattered": lambda _: Fifo(pack=False),
    "flavors": lambda _: Fifo(flavors=True),
    "las": LeastAttainedService,
    "gavel": MaxMinFairness,
    "sia": Sia,
}


def simulate(
    trace: Path,
    throughputs: Path,
    gpus: Mapping[str, int],
    per_node: int,
    policy: str,
    *,
    spread_is_free: bool = False,
) -> dict[str, float]:
    read, left_out = gavel.read_trace(trace, gavel.read_throughputs(throughputs), gpus)
    # Every policy gets the same jobs: those that fit on one type on which they run.
    jobs = [job for job in read if any(gpus[kind] >= job.gpus for kind in job.together)]
    if spread_is_free:
        jobs = [replace(job, spread=job.together) for job in jobs]
    if not jobs:
        raise gavel.InputError(f"{trace} has no job that can run on these GPUs")
    cluster = Cluster(gpus, per_node)
    figures = summarise(cluster.replay(jobs, POLICIES[policy](cluster)), sum(gpus.values()))
    return {**figures, "jobs": len(jobs), "jobs_left_out": left_out + len(read) - len(jobs)}
