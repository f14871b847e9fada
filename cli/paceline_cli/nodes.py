"""`paceline nodes`: each node as the scheduler sees it, as far as the user may read."""

from dataclasses import dataclass, field, replace

from paceline_cli import free_gpus, readings
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import suspects
from paceline_core.contract import device_profiles
from paceline_core.gpu_resources import gpus_in
from paceline_core.kube import ApiError, path
from paceline_core.prometheus import PrometheusError
from paceline_core.readings import gpus
from paceline_core.times import format_time
from paceline_scheduler.cluster import objects
from paceline_scheduler.model import records
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.dra import supply
from paceline_scheduler.model.dra.records import read_slice

_TRIES = 5
_CORDONED = "node.kubernetes.io/unschedulable"
_NOT_READY = "node.kubernetes.io/not-ready"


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
        listing.warnings.append(f"cordons, and GPUs that no agent sees, are left out: {error}")
    try:
        stored = await cluster.kube.find(
            path("configmaps", cluster.home, device_profiles.CONFIG_MAP)
        )
        profiles = objects.read_device_profiles(stored or {})
    except ApiError as error:
        listing.warnings.append(f"ratings leave out what `paceline profile` measured: {error}")
    summary = await readings.summary(cluster)
    suspected = {}
    try:
        stored = await cluster.kube.find(path("configmaps", cluster.home, suspects.CONFIG_MAP))
        suspected = suspects.read(stored).at(cluster.kube.clock.now())
    except ApiError as error:
        if summary:
            suspected = summary.suspected
        else:
            listing.warnings.append(f"nodes under suspicion are not marked: {error}")
    slices = []
    try:
        bodies = await cluster.items(path("resourceslices", group="resource.k8s.io/v1"))
        slices = list(map(read_slice, bodies))
    except ApiError as error:
        # Whoever may not list nodes has been told so already.
        if error.status != 404 and listed:
            listing.warnings.append(f"GPUs of resource claims are left out: {error}")
    published, free = supply.gpus_by_node(slices), {}
    try:
        free = await free_gpus.read(cluster, listed, slices)
    except ApiError as error:
        free = summary.free_gpus if summary else {}
        if not summary:
            listing.warnings.append(f"which GPUs are free is unknown: {error}")
    measured, working = {}, {}
    try:
        measured = await readings.agents(cluster)
        working = await gpus.working(cluster.query)
    except PrometheusError as error:
        offered = (count for n in listed.values() for count in gpus_in(n.allocatable).values())
        if not (measured := summary.measured if summary else {}):
            if not (suspected or published or any(offered)):
                raise
            listing.warnings.append(
                f"nothing is measured, since Prometheus cannot be read: {error}"
            )
    in_order = sorted(profiles, key=lambda profile: profile.measured_at)
    cpu_flops = {each.node: each.matmul_flops for each in in_order if each.device_type == "cpu"}
    marks = {
        n: each.to_json() | {"until": format_time(each.until)} for n, each in suspected.items()
    }
    taints = {name: {taint.key for taint in node.taints} for name, node in listed.items()}
    listed = {name: records.Node(name, {}) for name in suspected} | listed
    listing.nodes = [
        replace(
            node,
            profiled_cpu_flops=cpu_flops.get(node.name),
            suspicion=marks.get(node.name),
            free_gpus=free.get(node.name),
            idle_gpus=_idle_gpus(node, free.get(node.name), working.get(node.name)),
            cordoned=_CORDONED in taints[node.name] if node.name in taints else None,
            ready=_NOT_READY not in taints[node.name] if node.name in taints else None,
        )
        for node in readings.describe(listed, measured, Ratings(profiles), published)
    ]
    return listing


def _idle_gpus(node: readings.Node, free: dict[str, int] | None, working: int | None) -> int | None:
    offered = [each for each in node.accelerators if each.resource]
    if not free or working is None or not all(each.whole for each in offered):
        return None
    return max(0, sum(each.count for each in offered) - sum(free.values()) - working)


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
