"""Which device stands for each model and driver, or why none can. Pure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline_core.gpu_resources import vendor_of
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.rules import Taint

_NEVER_TOLERATED = {
    "node.kubernetes.io/unschedulable": "it is cordoned",
    "node.kubernetes.io/not-ready": "it is not ready",
    "node.kubernetes.io/unreachable": "it is not ready",
}
_REASONS_SHOWN = 3


@dataclass(frozen=True, kw_only=True)
class Occupant:
    """A pod that is on a node, or is about to be."""

    name: str
    """With its namespace."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    bound: bool = True
    """False if a scheduler has only set the node aside for it."""
    daemon: bool = False
    """It is there because the node is: a DaemonSet's pod, or a static one."""
    claims_devices: bool = False
    """Through Dynamic Resource Allocation, which does not show in `gpus`."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One node's devices of one model, or the cores of a node that has no GPU."""

    node: Node
    model: str
    driver: str = ""
    resource: str | None = None
    """What a pod asks for to get one. None for cores."""
    shared: bool = False
    """The resource counts time-sliced replicas."""
    unfit: str | None = None
    """Why the figures would not be this model's, even with the node idle."""
    cores: float = 1
    busy_cores: float = 0
    busy_gpus: int = 0
    """On the whole node, as its agent sees them."""
    runtime_class: str | None = None
    occupants: Sequence[Occupant] = ()

    @property
    def exclusive(self) -> bool:
        """Whether Kubernetes keeps other pods off the device while one has it."""
        return self.resource is not None and not self.shared


@dataclass(frozen=True)
class Selection:
    """The device to measure for a model and driver, or the reason that there is none."""

    model: str
    driver: str
    target: Candidate | None
    reason: str = ""


def select(candidates: Iterable[Candidate], tolerated: Collection[str] = ()) -> list[Selection]:
    groups: dict[tuple[str, str], list[Candidate]] = {}
    for candidate in sorted(candidates, key=_preference):
        groups.setdefault((candidate.model, candidate.driver), []).append(candidate)
    return [_select_one(group, tolerated) for _, group in sorted(groups.items())]


def _preference(candidate: Candidate) -> tuple[int, float, str]:
    """The fewest neighbours, then the most cores: there the host holds a device back least."""
    neighbours = sum(not each.daemon for each in candidate.occupants)
    return neighbours, -candidate.cores, candidate.node.name


def _select_one(group: Sequence[Candidate], tolerated: Collection[str]) -> Selection:
    model, driver, reasons = group[0].model, group[0].driver, []
    for each in group:
        reason = _closed(each, tolerated) or each.unfit or taken(each) or _busy(each)
        if reason is None:
            return Selection(model, driver, each)
        reasons.append(f"{each.node.name}: {reason}")
    if len(reasons) > _REASONS_SHOWN + 1:
        reasons[_REASONS_SHOWN:] = [f"and {len(reasons) - _REASONS_SHOWN} more nodes"]
    return Selection(model, driver, None, "; ".join(reasons))


def _closed(candidate: Candidate, tolerated: Collection[str]) -> str | None:
    taints = candidate.node.taints
    for taint in taints:
        if taint.key in _NEVER_TOLERATED:
            return _NEVER_TOLERATED[taint.key]
    for taint in taints:
        if taint.key not in tolerated and not (candidate.resource and _is_gpu_taint(taint)):
            return f"it has a taint, which --tolerate {taint.key} would allow"
    return None


def _is_gpu_taint(taint: Taint) -> bool:
    """One that only keeps pods without GPUs away, such as nvidia.com/gpu or sku=gpu."""
    return taint.effect == "NoSchedule" and bool(vendor_of(taint.key) or taint.value == "gpu")


def taken(candidate: Candidate) -> str | None:
    """Why a pod that measured here could be in another pod's way."""
    resource, held = candidate.resource, 0
    for pod in candidate.occupants:
        if not pod.bound and (resource is None or pod.gpus):
            return f"the pod {pod.name} is about to start there"
        if resource is None:
            if not pod.daemon:
                return f"it runs the pod {pod.name}"
        elif pod.claims_devices:
            return f"the pod {pod.name} has claimed devices there"
        elif resource in pod.gpus:
            # The kubelet may hand out a replica of the very device that this pod has.
            if candidate.shared:
                return f"the pod {pod.name} has a time-sliced replica there"
            held += pod.gpus[resource]
    if resource and held >= candidate.node.allocatable.get(resource, 0):
        return f"no {resource} is free"
    return None


def _busy(candidate: Candidate) -> str | None:
    """What the agent sees includes work that Kubernetes knows nothing of."""
    if candidate.resource is None:
        if candidate.busy_cores > min(1, candidate.cores / 2):
            return f"its agent sees {candidate.busy_cores:.1f} cores at work"
    elif candidate.busy_gpus:
        # Nothing says which GPUs the pods have, so a busy one may be the next that is handed out.
        return f"its agent sees {candidate.busy_gpus} of its GPUs at work"
    return None
