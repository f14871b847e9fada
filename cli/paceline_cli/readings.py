"""What Prometheus knows of a job's ranks and of the nodes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from paceline_cli import scraping
from paceline_cli.cluster import Cluster
from paceline_core.api import node_summary
from paceline_core.api.node_summary import NodeSummary
from paceline_core.kube import ApiError, path
from paceline_core.measurements import NodeMeasurement, RankMeasurement, best_links
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError
from paceline_core.readings import workers
from paceline_core.readings.nodes import NodeReader
from paceline_scheduler.model import records
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.record import Accelerator

_FRESH_SECONDS = 600


@dataclass(frozen=True)
class Node:
    name: str
    cores: float | None = None
    core_flops: float | None = None
    busy_cores: float | None = None
    memory_free: float | None = None
    link: float | None = None
    rdma: float | None = None
    gpus_lost: int = 0
    accelerators: tuple[Accelerator, ...] = ()
    profiled_cpu_flops: float | None = None
    """What `paceline profile` reached on the node's cores."""
    suspicion: dict[str, str] | None = None
    """Its `evidence`, a `message`, and `until` when it lasts."""
    free_gpus: dict[str, int] | None = None
    """Those that no pod holds, by resource. Like the next two, None if the user may not know."""
    cordoned: bool | None = None
    ready: bool | None = None
    idle_gpus: int | None = None
    """Those that pods hold, and that have done no work for five minutes. None if unknown."""


def selector(job: Json) -> str:
    return 'namespace="{namespace}",training_job="{name}"'.format_map(job["metadata"])


async def ranks(cluster: Cluster, job: Json) -> list[RankMeasurement]:
    """Of the present attempt only."""
    pods = {each["pod"] for each in job.get("status", {}).get("attempt", {}).get("workers", ())}
    try:
        return await workers.ranks(cluster.query, selector(job), pods)
    except PrometheusError:
        with suppress(ApiError):
            if (scraped := await scraping.ranks(cluster, job)) is not None:
                return scraped
        raise


async def nodes(cluster: Cluster) -> list[Node]:
    """The nodes whose agents report, with only the GPUs that those see."""
    return describe({}, await agents(cluster), Ratings())


async def known_nodes(cluster: Cluster) -> list[Node]:
    """The same, or else as the scheduler last knew them."""
    try:
        return await nodes(cluster)
    except PrometheusError:
        known = await summary(cluster)
        return describe({}, known.measured if known else {}, Ratings())


async def summary(cluster: Cluster) -> NodeSummary | None:
    """The scheduler's, if the user may read it and it is current."""
    with suppress(ApiError):
        own = path("configmaps", cluster.home, node_summary.CONFIG_MAP)
        found = node_summary.read(await cluster.kube.find(own))
        if found and cluster.kube.clock.now() - found.at < _FRESH_SECONDS:
            return found
    return None


async def agents(cluster: Cluster) -> dict[str, NodeMeasurement]:
    return await NodeReader().read(cluster.query, cluster.kube.clock.now())


def describe(
    listed: Mapping[str, records.Node],
    measured: Mapping[str, NodeMeasurement],
    ratings: Ratings,
    published: Mapping[str, Sequence[Accelerator]] | None = None,
) -> list[Node]:
    """Every node that is listed or measured, by name. `published` are DRA drivers' GPUs."""
    inventory, links, found = Inventory(ratings), best_links(measured), []
    for name in sorted(listed.keys() | measured.keys()):
        node, seen = listed.get(name, records.Node(name, {})), measured.get(name, NodeMeasurement())
        accelerators = inventory.of(node.allocatable, node.labels, seen.gpus)
        if of_drivers := inventory.rated((published or {}).get(name, ()), seen.gpus):
            # The agent sees the same devices, and lists them under no resource.
            accelerators = (*(each for each in accelerators if each.resource), *of_drivers)
        described = Node(
            name,
            cores=seen.usable_cores,
            core_flops=seen.core_flops,
            busy_cores=seen.busy_cores or None,
            memory_free=seen.memory_free,
            link=links.get(name),
            rdma=seen.rdma or None,
            gpus_lost=seen.gpus.lost,
            accelerators=accelerators,
        )
        found.append(described)
    return found
