"""What Prometheus knows of a job's ranks and of the nodes."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from paceline_cli.cluster import Cluster
from paceline_core.contract import node, worker
from paceline_core.pods import Json
from paceline_core.prometheus import Sample, read_samples
from paceline_scheduler.cluster import gpu_queries
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.record import Accelerator
from paceline_scheduler.model.accelerators.telemetry import Telemetry


@dataclass(frozen=True)
class Rank:
    rank: int
    node: str
    share: float | None = None
    speed: float | None = None
    compute: float | None = None
    """Like the next two, a part of the time."""
    communication: float | None = None
    waiting: float | None = None


@dataclass(frozen=True)
class Node:
    """What is known of a node. The flat GPU fields sum up `accelerators`."""

    name: str
    cores: float | None = None
    core_flops: float | None = None
    busy_cores: float | None = None
    memory_free: float | None = None
    link: float | None = None
    rdma: float | None = None
    gpus: float | None = None
    gpus_slowed: float | None = None
    gpu_model: str | None = None
    gpus_lost: int = 0
    accelerators: tuple[Accelerator, ...] = ()
    profiled_cpu_flops: float | None = None
    """What `paceline profile` reached on the node's cores."""
    suspicion: dict[str, str] | None = None
    """Its `evidence`, a `message`, and `until` when it lasts."""


def selector(job: Json) -> str:
    return 'namespace="{namespace}",training_job="{name}"'.format_map(job["metadata"])


async def ranks(cluster: Cluster, job: Json) -> list[Rank]:
    """Of the present attempt only."""
    pods = {each["pod"] for each in job.get("status", {}).get("attempt", {}).get("workers", ())}
    mine = selector(job)
    queries = {"share": f"{worker.SHARE}{{{mine}}}", "speed": f"{worker.SPEED}{{{mine}}}"}
    spent = f"sum without (phase) (rate({worker.TIME}{{{mine}}}[2m]))"
    for phase in worker.Phase:
        part = f'rate({worker.TIME}{{{mine},phase="{phase}"}}[2m])'
        queries[phase.value] = f"{part} / ignoring (phase) {spent}"
    found: dict[tuple[int, str], dict[str, float]] = {}
    for field, labels, value in await _gather(cluster, queries):
        if labels.get("pod") in pods and labels.get("rank", "").isdecimal():
            found.setdefault((int(labels["rank"]), labels.get("node", "")), {})[field] = value
    return [Rank(rank, where, **fields) for (rank, where), fields in sorted(found.items())]


async def nodes(cluster: Cluster) -> list[Node]:
    """The nodes whose agents report, with only the GPUs that those see."""
    figures, gpus = await agents(cluster)
    inventory = Inventory(Ratings())
    return [
        node_from(name, fields, inventory.of({}, {}, gpus[name]), gpus[name])
        for name, fields in sorted(figures.items())
    ]


async def agents(cluster: Cluster) -> tuple[dict[str, Json], defaultdict[str, Telemetry]]:
    """By node: the measured fields of a `Node`, and what the agent sees of the GPUs."""
    queries = {
        "cores": f"max by (node) ({node.CPU_USABLE_CORES})",
        "core_flops": f"max by (node) ({node.CPU_CORE_FLOPS})",
        "busy_cores": f"max by (node) (rate({node.CPU_BUSY}[2m]))",
        "memory_free": f"max by (node) ({node.MEMORY_FREE})",
        "link": f"max by (node) ({node.LINK_BANDWIDTH})",
        "rdma": f"sum by (node) ({node.RDMA_SPEED})",
        "gpus_slowed": f'sum by (node) ({node.GPU_THROTTLED}{{reason!="power_cap"}})',
    }
    figures: dict[str, Json] = {}
    for field, labels, value in await _gather(cluster, queries):
        figures.setdefault(labels.get("node", ""), {})[field] = value
    answers: dict[str, list[Sample]] = {}
    for field, labels, value in await _gather(cluster, gpu_queries.QUERIES):
        answers.setdefault(field, []).append(Sample(labels, value))
    gpus = gpu_queries.read(answers)
    return {name: {} for name in gpus} | figures, defaultdict(Telemetry, gpus)


def node_from(
    name: str, figures: Json, accelerators: tuple[Accelerator, ...], seen: Telemetry
) -> Node:
    return Node(
        name,
        **figures,
        gpus=sum(each.count for each in accelerators) or None,
        gpu_model=", ".join(dict.fromkeys(each.model for each in accelerators)) or None,
        gpus_lost=seen.lost,
        accelerators=accelerators,
    )


async def _gather(
    cluster: Cluster, queries: Mapping[str, str]
) -> list[tuple[str, dict[str, str], float]]:
    asking = (cluster.ask("query", query=query) for query in queries.values())
    found = []
    for field, rows in zip(
        queries, await asyncio.gather(*asking, return_exceptions=True), strict=True
    ):
        if isinstance(rows, BaseException):
            raise rows
        found += [(field, each.labels, each.value) for each in read_samples(rows)]
    return found
