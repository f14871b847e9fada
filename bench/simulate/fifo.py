"""The baselines that never stop a job: oldest first, and any later job that fits starts too.

None tries a GPU on which the job's model does not run.
"""

import random
from collections.abc import Collection

from bench.simulate.engine import Cluster, Job


class Fifo:
    """Blind to speed, or with `flavors` taking the job's truly fastest single type that is free.

    It packs a job onto as few nodes as it can, unless told to take its GPUs from anywhere.
    """

    def __init__(self, *, flavors: bool = False, pack: bool = True) -> None:
        self._flavors, self._packs = flavors, pack
        self._random = random.Random(0)

    def decide(self, cluster: Cluster) -> None:
        free = sum(cluster.free.values())
        for job in cluster.active.values():
            if not job.nodes and job.trace.gpus <= free and (nodes := self._choose(cluster, job)):
                cluster.start(job, nodes, balanced=False)
                free -= len(nodes)

    def _choose(self, cluster: Cluster, job: Job) -> list[str] | None:
        speeds = job.trace.together
        if not self._flavors:
            return self._pack(cluster, job.trace.gpus, speeds)
        kinds = sorted(speeds, key=lambda kind: -speeds[kind])
        return next(
            filter(None, (self._pack(cluster, job.trace.gpus, [kind]) for kind in kinds)), None
        )

    def _pack(self, cluster: Cluster, wanted: int, kinds: Collection[str]) -> list[str] | None:
        free = [(node, n) for node, n in cluster.free.items() if n and cluster.kind[node] in kinds]
        if not self._packs:
            gpus = [node for node, count in free for _ in range(count)]
            return self._random.sample(gpus, wanted) if wanted <= len(gpus) else None
        self._random.shuffle(free)
        free.sort(key=lambda entry: entry[1])
        chosen: list[str] = []
        while free and (left := wanted - len(chosen)):
            node, count = next((entry for entry in free if entry[1] >= left), free[-1])
            free.remove((node, count))
            chosen += [node] * min(count, left)
        return chosen if len(chosen) == wanted else None
