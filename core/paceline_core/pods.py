"""Readings of a pod's spec on which the operator, the scheduler and `paceline run` must agree."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from paceline_core.contract import gang
from paceline_core.gpu_resources import gpus_in
from paceline_core.quantity import parse_quantity

Json = dict[str, Any]
_RDMA_WORDS = ("rdma", "mlnx", "roce", "infiniband", "/efa", "hostdev")


def trainer_of(pod_spec: Mapping[str, Any]) -> Json:
    containers: list[Json] = pod_spec["containers"]
    return next((c for c in containers if c["name"] == gang.TRAINER), containers[0])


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
