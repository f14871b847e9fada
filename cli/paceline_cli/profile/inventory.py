"""Reads the cluster's devices, and who is using them, into the records of `choice.py`."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import replace

from paceline_cli import readings
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.profile.choice import Candidate, Occupant
from paceline_core.contract import gang
from paceline_core.gpu_resources import NVIDIA, gpus_in
from paceline_core.kube import path
from paceline_core.measurements import NodeMeasurement
from paceline_core.pods import Json
from paceline_core.readings import gpus
from paceline_core.readings.nodes import busy_cores
from paceline_scheduler.cluster.objects import read_node
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.record import UNKNOWN_GPU, Accelerator
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.resources import pod_requests

_NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"
_AGENT_LABELS = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/component": "agent"}


async def candidates(cluster: Cluster, only: Collection[str]) -> list[Candidate]:
    """Of the named nodes, or of all if none is named."""
    nodes = [read_node(body) for body in await cluster.items(path("nodes"))]
    if unknown := sorted(set(only) - {node.name for node in nodes}):
        raise CliError(f"there is no node {unknown[0]}")
    measured = await readings.agents(cluster)
    cores_at_work, gpus_at_work = await busy_cores(cluster.query), await gpus.busy(cluster.query)
    occupants, runtime_classes = defaultdict(list), {}
    async for name, pod in _pods(cluster):
        occupants[name].append(_occupant(pod))
        if _is_agent(pod, cluster.home):
            runtime_classes[name] = pod["spec"].get("runtimeClassName")
    inventory, found = Inventory(Ratings()), []
    for node in nodes:
        if not only or node.name in only:
            seen = measured.get(node.name, NodeMeasurement())
            accelerators = inventory.of(node.allocatable, node.labels, seen.gpus)
            cores = replace(
                _cores(node, seen, occupants[node.name]),
                busy_cores=cores_at_work.get(node.name, 0),
                busy_gpus=gpus_at_work.get(node.name, 0),
            )
            found += _devices(cores, accelerators, runtime_classes.get(node.name)) or [cores]
    return found


async def occupants_of(cluster: Cluster, node: str, *, planned: bool) -> list[Occupant]:
    """As of now. With `planned`, also the pods that are not bound yet, of which there are many."""
    places = ("", node) if planned else (node,)  # in this order, no pod slips between the two
    return [
        _occupant(pod)
        for place in places
        async for name, pod in _pods(cluster, f"spec.nodeName={place}")
        if name == node
    ]


def _cores(node: Node, seen: NodeMeasurement, occupants: Sequence[Occupant]) -> Candidate:
    """Kubernetes does not name a node's processor, so nodes of one type and size count as alike."""
    labels, offered = node.labels, node.allocatable.get("cpu", 0) / 1000
    kind = labels.get("node.kubernetes.io/instance-type") or labels.get("kubernetes.io/arch")
    system = labels.get("kubernetes.io/os", "linux")
    return Candidate(
        node=node,
        model=" ".join(filter(None, ("cpu", kind, f"{round(offered)} cores"))),
        unfit=None if system == "linux" else f"it runs {system}",
        cores=min(offered, seen.usable_cores or offered),
        occupants=occupants,
    )


def _devices(
    host: Candidate, accelerators: Sequence[Accelerator], runtime_class: str | None
) -> list[Candidate]:
    models = Counter(each.resource for each in accelerators)
    return [
        replace(
            host,
            # With its siblings idle, a time-sliced replica has the whole device.
            model=replace(each, replicas=1).name,
            driver=each.driver,
            resource=each.resource,
            shared=each.replicas > 1,
            unfit=host.unfit or _unfit(each, models[each.resource]),
            runtime_class=runtime_class if each.vendor == NVIDIA else None,
        )
        for each in accelerators
    ]


def _unfit(accelerator: Accelerator, models: int) -> str | None:
    if not accelerator.resource:
        return "no device plugin offers its GPUs"
    if accelerator.model == UNKNOWN_GPU:
        return "neither its agent nor its labels name the model"
    if models > 1:
        return f"{accelerator.resource} has several models there, and a pod cannot choose"
    if accelerator.lost:
        return "its driver has lost a GPU"
    if accelerator.memory_errors:
        return "a GPU has memory errors"
    return "a GPU is slowed by heat or a fault" if accelerator.health < 1 else None


async def _pods(cluster: Cluster, *fields: str) -> AsyncIterator[tuple[str, Json]]:
    """Each pod that has a node or is promised one, with that node's name."""
    async for page in cluster.kube.pages(
        path("pods"), fieldSelector=",".join((_NOT_ENDED, *fields))
    ):
        for pod in page["items"]:
            if name := (
                pod["spec"].get("nodeName")
                or pod["metadata"].get("annotations", {}).get(gang.PLANNED_NODE)
                or pod["status"].get("nominatedNodeName")
            ):
                yield name, pod


def _occupant(pod: Json) -> Occupant:
    metadata, spec = pod["metadata"], pod["spec"]
    owners = {owner["kind"] for owner in metadata.get("ownerReferences", ())}
    return Occupant(
        name=f"{metadata['namespace']}/{metadata['name']}",
        gpus=gpus_in(pod_requests(pod)),
        bound=bool(spec.get("nodeName")),
        daemon=bool(owners & {"DaemonSet", "Node"}),
        claims_devices=bool(spec.get("resourceClaims")),
    )


def _is_agent(pod: Json, home: str) -> bool:
    labels: dict[str, str] = pod["metadata"].get("labels", {})
    return labels.items() >= _AGENT_LABELS.items() and pod["metadata"]["namespace"] == home
