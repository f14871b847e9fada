"""Which of Kubernetes' extended resources are GPUs, and whose."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")
NVIDIA, AMD = "NVIDIA", "AMD"
# Exact, since plugins also offer other things under these domains, such as nvidia.com/gpumem.
_PATTERNS = {
    NVIDIA: re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)"),
    AMD: re.compile(r"amd\.com/(gpu|[sdtqc]px_nps\d)"),
}
DRA_DRIVERS = {"gpu.nvidia.com": NVIDIA, "gpu.amd.com": AMD}
"""Those whose devices are GPUs, with their vendors."""


@lru_cache(maxsize=1024)
def vendor_of(resource: str) -> str | None:
    """None if the resource is not a GPU or a part of one."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.fullmatch(resource)), None)


def gpus_in(resources: Mapping[str, T]) -> dict[str, T]:
    """The entries that are GPUs."""
    return {name: amount for name, amount in resources.items() if vendor_of(name)}


def offers_nvidia_gpus(node: Mapping[str, Any]) -> bool:
    """Then its agent should see them. `node` is as the API gives it."""
    allocatable = node.get("status", {}).get("allocatable", {})
    return any(vendor_of(name) == NVIDIA and count != "0" for name, count in allocatable.items())
