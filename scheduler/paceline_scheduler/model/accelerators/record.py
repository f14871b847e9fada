"""One kind of accelerator on one node, and the name by which it is known across nodes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache

UNKNOWN_GPU = "unknown GPU"
PCIE = 12e9
"""Bytes per second, for a GPU whose link is not known."""
EITHER = " or "
"""Joins the names of models of which a pod may get any."""

_NAME = re.compile(
    r"(?P<model>.*?)( (?P<partition>MIG \S+|[DTQC]PX))?"
    r"(?P<shared> SHARED( (?P<replicas>\d{1,4}))?)?"
)


class Basis(StrEnum):
    """Where a rating comes from."""

    MEASURED = "measured"
    """`paceline profile` ran on this model."""
    TABLE = "table"
    GUESS = "guess"
    """The catalogue does not list the model."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Accelerator:
    """A node's devices of one model that are offered in one way. Each figure is for what a pod
    gets when it asks for one, and the worst device's where they differ."""

    resource: str = ""
    """What a pod asks for. Empty for devices that the node does not offer."""
    count: int = 1
    vendor: str = ""
    model: str = UNKNOWN_GPU
    """Of the whole device."""
    partition: str = ""
    """The part of the device that is walled off for the pod: `MIG 1g.5gb`, or AMD's `CPX`."""
    replicas: int = 1
    """How many pods may take turns on it."""
    memory: float = 0
    """0 if unknown, like the compute capability."""
    capability: float = 0
    driver: str = ""
    link: float = PCIE
    """To the other GPUs of the same pod."""
    health: float = 1
    """The part of its proper speed that it has."""
    memory_errors: bool = False
    lost: bool = False
    """The node still offers a device that its driver has lost."""
    rating: float = 1
    """Its speed when healthy, with a V100 as 1."""
    basis: Basis = Basis.GUESS
    name: str = field(init=False)
    """The model, the partition and the sharing. What is learned of workloads is stored under it."""

    def __post_init__(self) -> None:
        shared = f"SHARED {self.replicas}" if self.replicas > 1 else ""
        name = " ".join(filter(None, (model_name(self.model), self.partition, shared)))
        object.__setattr__(self, "name", name)

    @property
    def whole(self) -> bool:
        return not self.partition and self.replicas == 1


@lru_cache(maxsize=1024)
def model_name(reported: str) -> str:
    """One spelling for the driver's `Tesla T4` and a node label's `Tesla-T4`."""
    return " ".join(re.split(r"[\s_-]+", reported)).strip()


def is_named(name: str, words: str) -> bool:
    """By whole words, so that A10 is not taken for A100."""
    return _words(words) <= _words(name)


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z0-9]+", name.upper()))


def from_name(name: str) -> Accelerator:
    """What a name alone says. It also reads GPU Feature Discovery's product labels."""
    parts = _NAME.fullmatch(model_name(name))
    assert parts, "every part is optional"
    # A product label says that a GPU is shared, but not by how many.
    replicas = max(2, int(parts["replicas"] or 0)) if parts["shared"] else 1
    return Accelerator(
        model=parts["model"] or UNKNOWN_GPU, partition=parts["partition"] or "", replicas=replicas
    )


def worst_of(accelerators: Sequence[Accelerator]) -> Accelerator:
    """What a pod can count on when the kubelet chooses among these for it."""
    if len(accelerators) == 1:
        return accelerators[0]
    slowest = min(accelerators, key=lambda each: each.rating)
    return replace(
        slowest,
        count=sum(each.count for each in accelerators),
        model=EITHER.join(sorted({each.model for each in accelerators})),
        memory=min(each.memory for each in accelerators),
        capability=min(each.capability for each in accelerators),
        link=min(each.link for each in accelerators),
        health=min(each.rating * each.health for each in accelerators) / slowest.rating,
        memory_errors=any(each.memory_errors for each in accelerators),
        lost=any(each.lost for each in accelerators),
    )
