"""Readings of a pod's spec on which the operator, the scheduler and `paceline run` must agree."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from paceline_core.contract import gang
from paceline_core.gpu_resources import gpus_in
from paceline_core.quantity import parse_quantity

Json = dict[str, Any]
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_RDMA_WORDS = ("rdma", "mlnx", "roce", "infiniband", "/efa", "hostdev")


def trainer_of(pod_spec: Mapping[str, Any], default: str | None = None) -> Json:
    containers: list[Json] = pod_spec["containers"]
    named = (c for name in (gang.TRAINER, default) for c in containers if c["name"] == name)
    return next(named, containers[0])


def trainer_in(pod: Mapping[str, Any]) -> Json:
    """Of a pod that exists, in which a webhook may have put a sidecar first."""
    return trainer_of(pod["spec"], pod["metadata"].get("annotations", {}).get(DEFAULT_CONTAINER))


def cpu_holder(pod_spec: Mapping[str, Any], trainer: Mapping[str, Any]) -> Mapping[str, Any]:
    """The trainer, or the pod if only that says how much CPU there is."""
    return trainer if amount(trainer, "cpu") else pod_spec


def amount(container: Mapping[str, Any], resource: str) -> Fraction:
    """What a container may use: its limit, else its request, else 0."""
    resources = container.get("resources") or {}
    for kind in ("limits", "requests"):
        if resource in (resources.get(kind) or {}):
            return parse_quantity(resources[kind][resource])
    return Fraction(0)


def gpus_of(container: Mapping[str, Any]) -> int:
    """Of any maker, and counting each MIG instance or replica as one."""
    resources = container.get("resources") or {}
    asked = (resources.get("requests") or {}) | (resources.get("limits") or {})
    return sum(int(amount(container, name)) for name in gpus_in(asked))


def threads_of(container: Mapping[str, Any]) -> int:
    """How many threads to compute with. Left alone, libraries would count the host's cores."""
    return max(1, int(amount(container, "cpu")))


def cpu_limit_of(container: Mapping[str, Any]) -> float:
    """In cores. 0 if it has none."""
    limits = (container.get("resources") or {}).get("limits") or {}
    return float(parse_quantity(limits.get("cpu", 0)))


def wants_rdma(resources: Iterable[str]) -> bool:
    """Each device plugin has a name of its own for it."""
    return any(word in name.lower() for name in resources for word in _RDMA_WORDS)
