"""Nodes for the policies that decide only which GPU type each job gets."""

from collections import Counter
from collections.abc import Mapping

from bench.simulate.engine import Cluster, Job

Layout = dict[Job, tuple[str, ...]]


class Packer:
    def __init__(self, cluster: Cluster) -> None:
        self.gpus = Counter[str]()
        self._nodes: dict[str, dict[str, int]] = {}
        for node, size in cluster.size.items():
            self.gpus[cluster.kind[node]] += size
            self._nodes.setdefault(cluster.kind[node], {})[node] = size
        self._largest = {kind: max(nodes.values()) for kind, nodes in self._nodes.items()}

    def speeds(self, job: Job) -> list[float]:
        """On each type, when packed as well as its nodes allow. 0 where the job cannot run."""
        trace = job.trace
        return [
            (trace.together if trace.gpus <= self._largest[kind] else trace.spread).get(kind, 0)
            if trace.gpus <= gpus
            else 0
            for kind, gpus in self.gpus.items()
        ]

    def pack(self, kinds: Mapping[Job, str]) -> Layout:
        """On empty nodes. The largest jobs go first, so that they get whole ones."""
        free = {kind: dict(nodes) for kind, nodes in self._nodes.items()}
        ordered = sorted(kinds, key=lambda job: -job.trace.gpus)
        return {job: _take(free[kinds[job]], job.trace.gpus) for job in ordered}

    def repack(self, kinds: Mapping[Job, str]) -> Layout:
        """As `pack`, but a job stays where it is unless a larger one needs the node."""
        free = {kind: dict(nodes) for kind, nodes in self._nodes.items()}
        staying = {job for job in kinds if job.nodes and job.nodes[0] in free[kinds[job]]}
        held = Counter(node for job in staying for node in job.nodes)
        layout: Layout = {}
        for job in sorted(kinds, key=lambda job: (-job.trace.gpus, job not in staying)):
            room = free[kinds[job]]
            if job in staying:
                held.subtract(own := Counter(job.nodes))
                if all(room[node] >= count for node, count in own.items()):
                    room.update({node: room[node] - count for node, count in own.items()})
                    layout[job] = job.nodes
                    continue
            layout[job] = _take(room, job.trace.gpus, held)
        return layout


def _take(free: dict[str, int], wanted: int, held: Counter[str] | None = None) -> tuple[str, ...]:
    """From as few nodes as can be, then displacing the fewest GPUs of `held`, then most tightly."""
    taken: list[str] = []

    def cost(node: str) -> tuple[int, int, int]:
        count, spare = (
            min(free[node], wanted - len(taken)),
            free[node] - (held[node] if held else 0),
        )
        return -count, max(0, count - spare), spare

    while len(taken) < wanted:
        count = min(free[node := min(free, key=cost)], wanted - len(taken))
        free[node] -= count
        taken += [node] * count
    return tuple(taken)
