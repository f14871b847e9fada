"""A generated cluster: racks of 20 nodes with 8 GPUs each, in three zones and four models."""

import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from lab.api import Api
from paceline_core.contract import gang, node
from paceline_core.measurements import DeviceGroup, NodeMeasurement, Telemetry
from paceline_core.pods import Json

T = TypeVar("T")
GPUS, RACK_SIZE = 8, 20
_MODELS = ["NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB", "NVIDIA-L40S", "Tesla-V100-SXM2-32GB"]


def name(index: int) -> str:
    return f"node-{index:05}"


def labels(index: int) -> dict[str, str]:
    rack = index // RACK_SIZE
    return {
        node.ZONE: f"zone-{rack % 3}",
        node.RACK: f"rack-{rack}",
        "nvidia.com/gpu.product": _MODELS[rack % len(_MODELS)],
    }


def measured(index: int, nodes: int) -> NodeMeasurement:
    """Noisy, with one link in twenty degraded and one node in fifty too hot."""
    chance = random.Random(index)
    own = 1.25e9 if chance.random() < 0.05 else 12.5e9
    peers = {1: 1, 2: 1, 3 * RACK_SIZE: 0.5, 6 * RACK_SIZE: 0.5, RACK_SIZE: 0.1, 2 * RACK_SIZE: 0.1}
    gpus = DeviceGroup(model=labels(index)["nvidia.com/gpu.product"], count=GPUS)
    return NodeMeasurement(
        core_flops=chance.uniform(4e10, 5e10),
        usable_cores=64,
        busy_cores=chance.uniform(0, 8),
        memory_free=4e11,
        bandwidth_from={
            name((index + step) % nodes): own * part * chance.uniform(0.9, 1)
            for step, part in peers.items()
        },
        round_trip=1e-4,
        gpus=Telemetry((replace(gpus, health=0.7) if chance.random() < 0.02 else gpus,)),
    )


def add_nodes(api: Api, indices: Iterable[int]) -> None:
    each(lambda index: api.add_node(name(index), gpus=GPUS, cpu=64, labels=labels(index)), indices)


def pod(index: int, gang_size: int, scheduler: str, prefix: str) -> Json:
    resources = {"requests": {"cpu": "2", "memory": "4Gi"}, "limits": {gang.GPU_RESOURCE: "1"}}
    container = {"name": "trainer", "image": "image", "resources": resources}
    spec: Json = {"schedulerName": scheduler, "containers": [container]}
    if scheduler == gang.SCHEDULER_NAME:
        spec["schedulingGates"] = [{"name": gang.GATE}]
    metadata = {
        "name": f"{prefix}-{index}",
        "labels": {gang.GANG: f"{prefix}-{index // gang_size}", gang.INDEX: str(index % gang_size)},
        "annotations": {gang.SIZE: str(gang_size)},
    }
    return {"metadata": metadata, "spec": spec}


def each(act: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(act, items))
