"""How many of each node's GPUs no pod holds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline_cli.cluster import Cluster
from paceline_core.gpu_resources import gpus_in
from paceline_core.kube import path
from paceline_scheduler.model import records
from paceline_scheduler.model.dra import supply
from paceline_scheduler.model.dra.records import ResourceSlice, read_claim
from paceline_scheduler.model.resources import pod_requests

_HOLDING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


async def read(
    cluster: Cluster, nodes: Mapping[str, records.Node], slices: Sequence[ResourceSlice]
) -> dict[str, dict[str, int]]:
    """By node, and then by resource or DRA driver."""
    free = await _of_device_plugins(cluster, nodes)
    for node, counts in (await _of_drivers(cluster, slices)).items():
        free.setdefault(node, {}).update(counts)
    return free


async def _of_device_plugins(
    cluster: Cluster, nodes: Mapping[str, records.Node]
) -> dict[str, dict[str, int]]:
    free = {
        name: {resource: count for resource, count in gpus_in(node.allocatable).items() if count}
        for name, node in nodes.items()
    }
    if not any(free.values()):
        return free
    async for page in cluster.kube.pages(path("pods"), fieldSelector=_HOLDING):
        for pod in page["items"]:
            own, asked = free.get(pod["spec"]["nodeName"], {}), pod_requests(pod)
            for resource in own:
                own[resource] = max(0, own[resource] - asked.get(resource, 0))
    return free


async def _of_drivers(cluster: Cluster, slices: Sequence[ResourceSlice]) -> dict[str, Counter[str]]:
    if not (published := supply.gpus_by_node(slices)):
        return {}
    claims = await cluster.items(path("resourceclaims", group="resource.k8s.io/v1"))
    held = {device for claim in map(read_claim, claims) for device in claim.allocated or ()}
    unheld = supply.gpus_by_node(
        replace(each, devices=tuple(d for d in each.devices if d.id not in held and not d.tainted))
        for each in slices
    )
    free: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node, gpus in published.items():
        free[node].update({gpu.resource: 0 for gpu in gpus})
        for gpu in unheld.get(node, ()):
            free[node][gpu.resource] += gpu.count
    return free
