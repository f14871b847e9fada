"""What Prometheus knows of a job's ranks and of the nodes."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass

from paceline_cli.cluster import Cluster
from paceline_core.contract import node, worker
from paceline_core.pods import Json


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
    queries = {
        "cores": f"max by (node) ({node.CPU_USABLE_CORES})",
        "core_flops": f"max by (node) ({node.CPU_CORE_FLOPS})",
        "busy_cores": f"max by (node) (rate({node.CPU_BUSY}[2m]))",
        "memory_free": f"max by (node) ({node.MEMORY_FREE})",
        "link": f"max by (node) ({node.LINK_BANDWIDTH})",
        "rdma": f"sum by (node) ({node.RDMA_SPEED})",
        "gpus": f"count by (node, model) ({node.GPU_INFO})",
        "gpus_slowed": f'sum by (node) ({node.GPU_THROTTLED}{{reason!="power_cap"}})',
    }
    found: dict[str, Json] = {}
    for field, labels, value in await _gather(cluster, queries):
        fields = found.setdefault(labels.get("node", ""), {})
        fields[field] = value
        if "model" in labels:
            fields["gpu_model"] = labels["model"]
    return [Node(name, **fields) for name, fields in sorted(found.items())]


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
        found += [(field, row["metric"], float(row["value"][1])) for row in rows]
    return [each for each in found if math.isfinite(each[2])]
