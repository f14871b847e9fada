"""`paceline nodes`: each node as the scheduler sees it, as far as the user may read."""

from collections import defaultdict
from dataclasses import dataclass, field

from paceline_cli import readings
from paceline_cli.cluster import Cluster
from paceline_core.contract import device_profiles
from paceline_core.gpu_resources import gpus_in
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError
from paceline_scheduler.cluster import objects
from paceline_scheduler.model import records
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.telemetry import Telemetry


@dataclass
class Listing:
    """The nodes, and a warning for each source that could not be read."""

    nodes: list[readings.Node] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def read(cluster: Cluster) -> Listing:
    """Without Prometheus, GPUs can still be listed. With none of those either, it is an error."""
    listing, listed, profiles = Listing(), {}, []
    try:
        listed = {n.name: n for n in map(objects.read_node, await cluster.items(path("nodes")))}
    except ApiError as error:
        listing.warnings.append(f"only GPUs that the agents see are listed: {error}")
    try:
        stored = await cluster.kube.find(
            path("configmaps", cluster.home, device_profiles.CONFIG_MAP)
        )
        profiles = objects.read_device_profiles(stored or {})
    except ApiError as error:
        listing.warnings.append(f"ratings leave out what `paceline profile` measured: {error}")
    figures: dict[str, Json] = {}
    gpus: defaultdict[str, Telemetry] = defaultdict(Telemetry)
    try:
        figures, gpus = await readings.agents(cluster)
    except PrometheusError as error:
        if not any(count for n in listed.values() for count in gpus_in(n.allocatable).values()):
            raise
        listing.warnings.append(f"nothing is measured, since Prometheus cannot be read: {error}")
    for profile in sorted(profiles, key=lambda profile: profile.measured_at):
        if profile.device_type == "cpu" and profile.node in listed.keys() | figures.keys():
            figures.setdefault(profile.node, {})["profiled_cpu_flops"] = profile.matmul_flops
    inventory = Inventory(Ratings(profiles))
    for name in sorted(listed.keys() | figures.keys()):
        node = listed.get(name) or records.Node(name, {})
        accelerators = inventory.of(node.allocatable, node.labels, gpus[name])
        listing.nodes.append(
            readings.node_from(name, figures.get(name, {}), accelerators, gpus[name])
        )
    return listing
