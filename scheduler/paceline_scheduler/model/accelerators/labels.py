"""Reads a node's labels: GPU Feature Discovery's, AMD's labeller's, GKE's and Karpenter's.

Anyone who may label a node may have written them, so a value that makes no sense counts as absent.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from paceline_core.gpu_resources import AMD, vendor_of
from paceline_scheduler.model.accelerators import catalogue, partitions
from paceline_scheduler.model.accelerators.catalogue import GIB
from paceline_scheduler.model.accelerators.record import UNKNOWN_GPU, from_name, model_name

Labels = Mapping[str, str]

_MIB = 2**20
_GFD, _GKE = "nvidia.com/gpu", "cloud.google.com/gke-"
_AMD = ("amd.com/gpu.", "beta.amd.com/gpu.")
# The second is Karpenter as EKS Auto Mode runs it.
_KARPENTER = ("karpenter.k8s.aws/instance-gpu-", "eks.amazonaws.com/instance-gpu-")
PREFIXES = ("nvidia.com/", "amd.com/", *_AMD, _GKE, *_KARPENTER)
"""Of every label that is read here."""

# As the driver names them, so that a node has one model whether or not its agent sees it.
_GKE_MODELS = {
    "nvidia-tesla-t4": "Tesla T4",
    "nvidia-tesla-p4": "Tesla P4",
    "nvidia-tesla-p100": "Tesla P100 PCIE 16GB",
    "nvidia-tesla-v100": "Tesla V100 SXM2 16GB",
    "nvidia-tesla-a100": "NVIDIA A100 SXM4 40GB",
    "nvidia-a100-80gb": "NVIDIA A100 SXM4 80GB",
    "nvidia-h100-80gb": "NVIDIA H100 80GB HBM3",
    "nvidia-h100-mega-80gb": "NVIDIA H100 80GB HBM3",
    "nvidia-h200-141gb": "NVIDIA H200",
}
# By PCI device id, for a labeller that was not asked for product names.
_AMD_INSTINCT = {
    "738c": "MI100",
    "740f": "MI210",
    "740c": "MI250",
    "7408": "MI250X",
    "74a0": "MI300A",
    "74a1": "MI300X",
    "74b5": "MI300X",
    "74a5": "MI325X",
    "75a0": "MI350X",
    "75a3": "MI355X",
}


@dataclass(frozen=True, kw_only=True)
class Labelled:
    """What the labels say of the devices behind one resource. Empty or 0 where they are silent."""

    models: Mapping[str, int]
    """How many whole devices there are of each. Only the proportions count."""
    partition: str = ""
    replicas: int = 0
    enforced: bool = False
    """Each replica is held to its part of the memory, as under MPS."""
    memory: float = 0
    """Of a whole device."""
    partition_memory: float = 0
    capability: float = 0
    driver: str = ""


def read(labels: Labels, resource: str, offered: Mapping[str, int]) -> Labelled:
    """`offered` has the count of each of the node's GPU resources."""
    if vendor_of(resource) == AMD:
        return _amd(labels, resource)
    return _nvidia(labels, resource, offered)


def _nvidia(labels: Labels, resource: str, offered: Mapping[str, int]) -> Labelled:
    stem = resource.removesuffix(".shared")
    product = from_name(labels.get(f"{stem}.product") or labels.get(f"{_GFD}.product", ""))
    own_partition = partitions.named_in(stem) or partitions.named_in(product.partition)
    model, memory = product.model, _count(labels.get(f"{_GFD}.memory")) * _MIB
    if stem == _GFD and own_partition:
        memory = 0  # under the single strategy, the whole GPU's labels describe a slice
    if model == UNKNOWN_GPU:
        model, on_cloud = _cloud(labels)
        memory = memory or on_cloud
    strategy = labels.get(f"{stem}.sharing-strategy") or labels.get(f"{_GKE}gpu-sharing-strategy")
    major, minor = (_count(labels.get(f"{_GFD}.compute.{part}")) for part in ("major", "minor"))
    return Labelled(
        models={model: 1},
        partition=own_partition or partitions.named_in(labels.get(f"{_GKE}gpu-partition-size", "")),
        replicas=_replicas(labels, resource, offered),
        enforced=strategy == "mps",
        memory=memory,
        partition_memory=_count(labels.get(f"{stem}.memory")) * _MIB if own_partition else 0,
        capability=(10 * major + minor) / 10 if major else 0,
        driver=labels.get("nvidia.com/cuda.driver-version.full", ""),
    )


def _replicas(labels: Labels, resource: str, offered: Mapping[str, int]) -> int:
    if f"{resource}.shared" in offered:  # the labels then speak of the devices under that name
        return 1
    stem = resource.removesuffix(".shared")
    stated = max(
        _count(labels.get(f"{stem}.replicas")),
        _count(labels.get(f"{_GKE}max-shared-clients-per-gpu")),
    )
    if stated < 2 and (stem != resource or labels.get(f"{stem}.product", "").endswith("-SHARED")):
        devices = _count(labels.get(f"{stem}.count"))
        return max(2, offered[resource] // devices if devices else 0)
    return stated


def _cloud(labels: Labels) -> tuple[str, int]:
    """The model and its memory, as a cloud's own labels give them."""
    if name := labels.get(f"{_GKE}accelerator", "").strip("-_ "):
        return _GKE_MODELS.get(name) or model_name(name).upper(), 0
    for prefix in _KARPENTER:
        if name := model_name(labels.get(f"{prefix}name", "")):
            memory = _count(labels.get(f"{prefix}memory")) * _MIB
            listed = catalogue.look_up(name)
            # For some instance types, EC2 has given the memory of all the GPUs together.
            if listed and memory > 3 * listed.gibibytes * GIB:
                memory //= _count(labels.get(f"{prefix}count")) or 1
            return f"{labels.get(f'{prefix}manufacturer', '')} {name}".strip().upper(), memory
    return UNKNOWN_GPU, 0


def _amd(labels: Labels, resource: str) -> Labelled:
    models = {model_name(name): count for name, count in _tally(labels, "product-name").items()}
    if not models or not all(map(catalogue.look_up, models)):
        ids = _tally(labels, "device-id")
        if ids and ids.keys() <= _AMD_INSTINCT.keys():
            models = {f"AMD Instinct {_AMD_INSTINCT[each]}": count for each, count in ids.items()}
    model, memory = _cloud(labels)
    sizes = [_count(size.removesuffix("G")) * GIB for size in _tally(labels, "vram")]
    mode = next((labels[key] for key in labels if key.endswith("compute-memory-partition")), "")
    partition = partitions.named_in(mode if resource.endswith("/gpu") else resource)
    return Labelled(
        models=models or {model: 1},
        partition=partition,
        # A partition's label may count memory that it shares with the others.
        memory=0 if partition else min(sizes, default=memory),
        driver=labels.get("amd.com/gpu.driver-version", ""),
    )


def _tally(labels: Labels, kind: str) -> dict[str, int]:
    """AMD's labeller writes KIND=VALUE if the devices agree, else KIND.VALUE=COUNT for each."""
    for prefix in _AMD:
        if model_name(value := labels.get(prefix + kind, "")):
            return {value: 1}
        start = f"{prefix}{kind}."
        counts = {
            key.removeprefix(start): count
            for key, text in labels.items()
            if key.startswith(start) and (count := _count(text))
        }
        if counts:
            return counts
    return {}


def _count(text: str | None) -> int:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else 0
