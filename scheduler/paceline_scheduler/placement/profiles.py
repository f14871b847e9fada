"""What each node can do, from whatever is known: measurements, else labels, else a low guess."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import median

from paceline_core.contract import node as contract
from paceline_core.contract.device_profiles import DeviceProfile
from paceline_core.measurements import NodeMeasurement, best_links, probes
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings, rating
from paceline_scheduler.model.accelerators.record import Accelerator, worst_of
from paceline_scheduler.model.records import Node

# What is missing is taken as a little worse than the worst seen, and what is old as a little worse
# than it was. Either lowers a node's rank, and neither stops it being used.
_DOUBT = 0.8
_STALE_SECONDS = 120
_LINK, _ROUND_TRIP = 1.25e9, 2e-4


@dataclass(frozen=True, slots=True)
class NodeProfile:
    """What the planner takes one node to be capable of."""

    measured: bool = False
    core_speed: float = 1
    """Relative to the cluster's median core."""
    cores: float = 1
    busy_cores: float = 0
    """Without what gangs' own workers use."""
    memory_free: float | None = None
    link: float = _LINK
    round_trip: float = _ROUND_TRIP
    rdma: float = 0
    gpus: Mapping[str, Accelerator] = field(default_factory=dict)
    """For each GPU resource that the node offers, what a pod that asks for it can count on."""
    zone: str = ""
    rack: str = ""
    fabric: str = ""


@dataclass(frozen=True)
class Survey:
    """The nodes' profiles, and what holds for the cluster as a whole."""

    profiles: Mapping[str, NodeProfile]
    across_racks: float = float("inf")
    """The bandwidth usual between racks of one zone."""
    across_zones: float = float("inf")
    typical_gpu: float = 1
    """The median GPU's rating."""
    ratings: Mapping[str, float] = field(default_factory=dict)
    """By name, for the cluster's accelerators. Where nodes differ, the median."""

    def rating(self, name: str) -> float:
        return self.ratings.get(name) or rating(name)


def survey(
    nodes: Collection[Node],
    measured: Mapping[str, NodeMeasurement],
    own_threads: Mapping[str, int],
    device_profiles: Iterable[DeviceProfile] = (),
) -> Survey:
    """`own_threads` are those of workers that run on each node, or did when it was measured."""
    known = [measured[node.name] for node in nodes if node.name in measured]
    links = best_links(measured)
    flops = [each.core_flops for each in known if each.core_flops]
    newest = max((each.at for each in known), default=0)
    worst = NodeMeasurement(
        core_flops=min(flops, default=1) * _DOUBT,
        usable_cores=min((u for m in known if (u := m.usable_cores or 1) < 1), default=None),
    )
    worst_link = min(links.values(), default=_LINK / _DOUBT) * _DOUBT
    median_flops = median(flops) if flops else _DOUBT
    inventory, profiles = Inventory(Ratings(device_profiles)), {}
    for node in nodes:
        seen = measured.get(node.name, worst)
        trust = _DOUBT if known and (seen is worst or newest - seen.at > _STALE_SECONDS) else 1
        cores = seen.usable_cores or node.allocatable.get("cpu", 1000) / 1000
        labels = node.labels
        profiles[node.name] = NodeProfile(
            measured=trust == 1 and seen.core_flops is not None and node.name in links,
            core_speed=trust * (seen.core_flops or worst.core_flops or 1) / median_flops,
            cores=max(cores, 0.01),
            busy_cores=max(0, seen.busy_cores - own_threads.get(node.name, 0)),
            memory_free=seen.memory_free if trust == 1 else None,
            link=trust * links.get(node.name, worst_link),
            round_trip=seen.round_trip or _ROUND_TRIP,
            rdma=seen.rdma,
            gpus=_by_resource(_accelerators(inventory, node, seen), trust),
            zone=labels.get(contract.ZONE, ""),
            rack=labels.get(contract.RACK, ""),
            fabric=labels.get(contract.FABRIC, ""),
        )
    return Survey(profiles, *_tiers(profiles, measured), *_ratings(profiles.values()))


def _accelerators(inventory: Inventory, node: Node, seen: NodeMeasurement) -> Iterable[Accelerator]:
    if not node.dra_gpus:
        return inventory.of(node.allocatable, node.labels, seen.gpus)
    published = {gpu.resource for gpu in node.dra_gpus}
    plugins = {name: count for name, count in node.allocatable.items() if name not in published}
    in_order = sorted(node.dra_gpus, key=lambda gpu: (gpu.resource, gpu.name, gpu.memory))
    return [*inventory.of(plugins, node.labels, seen.gpus), *inventory.rated(in_order, seen.gpus)]


def _by_resource(accelerators: Iterable[Accelerator], trust: float) -> dict[str, Accelerator]:
    behind: dict[str, list[Accelerator]] = {}
    for each in accelerators:
        if trust < 1:  # the lost device may be back by now
            each = replace(each, health=trust * each.health, lost=False)
        if each.resource:
            behind.setdefault(each.resource, []).append(each)
    return {resource: worst_of(each) for resource, each in behind.items()}


def _ratings(profiles: Iterable[NodeProfile]) -> tuple[float, dict[str, float]]:
    by_name: dict[str, list[float]] = {}
    for profile in profiles:
        for gpu in profile.gpus.values():
            by_name.setdefault(gpu.name, []).append(gpu.rating)
    every = [each for ratings in by_name.values() for each in ratings]
    return median(every or [1]), {name: median(ratings) for name, ratings in by_name.items()}


def _tiers(
    profiles: Mapping[str, NodeProfile], measured: Mapping[str, NodeMeasurement]
) -> tuple[float, float]:
    racks, zones = [], []
    for name, peer, bandwidth in probes(measured):
        if (here := profiles.get(name)) and (there := profiles.get(peer)):
            if here.zone != there.zone:
                zones.append(bandwidth)
            elif here.rack != there.rack:
                racks.append(bandwidth)
    return _usual(racks), _usual(zones)


def _usual(bandwidths: list[float]) -> float:
    """The upper quartile: the lower probes show slow nodes, which are counted separately."""
    return sorted(bandwidths)[len(bandwidths) * 3 // 4] if bandwidths else float("inf")
