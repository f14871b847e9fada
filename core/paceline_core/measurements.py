"""What agents and workers have measured, as plain records. `readings` fills them in."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

PodKey = tuple[str, str]
"""A namespace and a pod's name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceGroup:
    """A node's GPUs of one model, either all whole or all split by MIG. Each figure is the worst
    device's, and 0 if the driver does not give it."""

    model: str
    count: float = 1
    capability: float = 0
    driver: str = ""
    memory: float = 0
    link: float = 0
    health: float = 1
    memory_errors: float = 0
    mig_instances: float = 0
    """In the whole group."""
    mig_memory: float = 0


@dataclass(frozen=True, slots=True)
class Telemetry:
    """One agent's view of its GPUs."""

    groups: tuple[DeviceGroup, ...] = ()
    lost: int = 0
    """Devices that do not answer, and so are in no group."""
    throttled: int = 0
    """Devices that heat or a fault slows."""


@dataclass(slots=True)
class NodeMeasurement:
    """One agent's last word."""

    at: float = 0
    core_flops: float | None = None
    usable_cores: float | None = None
    busy_cores: float = 0
    memory_free: float | None = None
    rdma: float = 0
    bandwidth_from: dict[str, float] = field(default_factory=dict)
    round_trip: float | None = None
    gpus: Telemetry = field(default_factory=Telemetry)
    gpus_idle: float | None = None
    """The part of its GPUs' time in which they run no kernel."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerMeasurement:
    """A running pod's metrics. Only a gang's lowest worker has those of the whole job."""

    up: float | None = None
    share: float | None = None
    speed: float | None = None
    """Samples for each second of compute."""
    step: float | None = None
    total_steps: float | None = None
    saved_step: float | None = None
    resumed_step: float | None = None
    resumable: float | None = None
    regroups: float | None = None
    regroup_seconds: float | None = None
    step_seconds: float | None = None
    global_batch: float | None = None
    gradient_bytes: float | None = None
    gathered_bytes: float | None = None
    sharded_bytes: float | None = None
    unit_bytes: float | None = None
    balanced: float | None = None
    computing: float | None = None
    """The part of the time in which its ranks compute."""
    loading: float | None = None
    """That in which they wait for data."""


@dataclass(frozen=True)
class RankMeasurement:
    """One process of a job."""

    rank: int
    node: str
    share: float | None = None
    speed: float | None = None
    compute: float | None = None
    """Like the next three, a part of the time."""
    communication: float | None = None
    waiting: float | None = None
    loading: float | None = None
    padding_saved: float | None = None


def even_step_seconds(
    step_seconds: float, global_batch: float, ranks: Sequence[tuple[float, float]]
) -> float | None:
    """The step if the slowest rank had an even share. `ranks` has each one's share and speed.

    None unless they are all there.
    """
    if abs(sum(share for share, _ in ranks) - 1) > 0.01 or not all(speed > 0 for _, speed in ranks):
        return None
    computing = global_batch * max(share / speed for share, speed in ranks)
    evenly = global_batch / len(ranks) / min(speed for _, speed in ranks)
    even = max(0, step_seconds - computing) + evenly
    return even if math.isfinite(even) else None


def best_links(measured: Mapping[str, NodeMeasurement]) -> dict[str, float]:
    """A probe shows the slower of two nodes, so each node's own link is at least its best probe."""
    best: dict[str, float] = {}
    for name, peer, bandwidth in probes(measured):
        for end in (name, peer):
            if bandwidth > best.get(end, 0):
                best[end] = bandwidth
    return best


def probes(measured: Mapping[str, NodeMeasurement]) -> Iterable[tuple[str, str, float]]:
    """Two nodes, and the bandwidth between them."""
    for name, each in measured.items():
        for peer, bandwidth in each.bandwidth_from.items():
            if bandwidth > 0:
                yield name, peer, bandwidth
