"""`paceline nodes`: each node as the scheduler sees it, as far as the user may read."""

from collections import defaultdict
from dataclasses import dataclass, field

from paceline_cli import readings
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import suspects
from paceline_core.contract import device_profiles
from paceline_core.gpu_resources import gpus_in
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError
from paceline_core.times import format_time
from paceline_scheduler.cluster import objects
from paceline_scheduler.model import records
from paceline_scheduler.model.accelerators.inventory import Inventory
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.telemetry import Telemetry

_TRIES = 5


@dataclass
class Listing:
    """The nodes, and a warning for each source that could not be read."""

    nodes: list[readings.Node] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def read(cluster: Cluster) -> Listing:
    """Without Prometheus, GPUs and suspects can still be listed. With neither, it is an error."""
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
    suspected = {}
    try:
        stored = await cluster.kube.find(path("configmaps", cluster.home, suspects.CONFIG_MAP))
        suspected = suspects.read(stored).at(cluster.kube.clock.now())
    except ApiError as error:
        listing.warnings.append(f"nodes under suspicion are not marked: {error}")
    figures: dict[str, Json] = {}
    gpus: defaultdict[str, Telemetry] = defaultdict(Telemetry)
    try:
        figures, gpus = await readings.agents(cluster)
    except PrometheusError as error:
        offered = (count for n in listed.values() for count in gpus_in(n.allocatable).values())
        if not suspected and not any(offered):
            raise
        listing.warnings.append(f"nothing is measured, since Prometheus cannot be read: {error}")
    for profile in sorted(profiles, key=lambda profile: profile.measured_at):
        if profile.device_type == "cpu" and profile.node in listed.keys() | figures.keys():
            figures.setdefault(profile.node, {})["profiled_cpu_flops"] = profile.matmul_flops
    for name, suspicion in suspected.items():
        until = {"until": format_time(suspicion.until)}
        figures.setdefault(name, {})["suspicion"] = suspicion.to_json() | until
    inventory = Inventory(Ratings(profiles))
    for name in sorted(listed.keys() | figures.keys()):
        node = listed.get(name) or records.Node(name, {})
        accelerators = inventory.of(node.allocatable, node.labels, gpus[name])
        listing.nodes.append(
            readings.node_from(name, figures.get(name, {}), accelerators, gpus[name])
        )
    return listing


async def clear(cluster: Cluster, name: str) -> None:
    """Lift a suspicion. Only evidence that comes later can bring it back."""
    own = path("configmaps", cluster.home, suspects.CONFIG_MAP)
    for tries_left in reversed(range(_TRIES)):
        body = await cluster.kube.find(own)
        stored, now = suspects.read(body), cluster.kube.clock.now()
        if name not in stored.at(now):
            raise CliError(f"no node called {name!r} is under suspicion; see `paceline nodes`")
        try:
            await cluster.kube.replace(own, stored.cleared(name, now).written_into(body))
            return
        except ApiError as error:
            if error.status != 409 or not tries_left:
                raise
