"""Checks an installation, and says what to fix."""

import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from paceline_cli import readings
from paceline_cli.cluster import Cluster
from paceline_core.gpu_resources import offers_nvidia_gpus
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError
from paceline_core.times import parse_time
from paceline_scheduler.model import rules

_AGENTS = ("paceline-agent", "paceline-agent-gpu")
_ARCHITECTURE = "kubernetes.io/arch"
_LEASE_SECONDS, _SETTLING_SECONDS = 60, 150
Check = Callable[[Cluster], Awaitable[str | None]]
"""Returns what to fix."""


@dataclass(frozen=True)
class Result:
    check: str
    outcome: Literal["ok", "failed", "unknown"]
    advice: str = ""


class _TooSoonError(Exception):
    pass


async def examine(cluster: Cluster) -> list[Result]:
    version = await _version(cluster)
    recent = (_minor(version) or 0) >= 30
    advice = "" if recent else f"{version} is too old: scheduling gates need 1.30"
    results = [Result("Kubernetes", "ok" if recent else "failed", advice)]
    for title, check in _CHECKS.items():
        try:
            fix = await check(cluster)
        except (ApiError, PrometheusError, _TooSoonError) as error:
            results.append(Result(title, "unknown", str(error)))
        else:
            results.append(Result(title, "failed" if fix else "ok", fix or ""))
    return results


async def _version(cluster: Cluster) -> str:
    return str((await cluster.kube.get("/version"))["gitVersion"])


def _minor(text: str) -> int | None:
    """Of a version of Kubernetes, or of an image with one as its tag."""
    found = re.search(r"(?:^|:)v1\.(\d+)", text)
    return int(found[1]) if found else None


async def _crd(cluster: Cluster) -> str | None:
    if await cluster.kube.find(cluster.jobs_path()) is None:
        return "this cluster has no TrainingJobs: run `helm install`"
    return None


def _service(part: str, *leases: str) -> Check:
    async def check(cluster: Cluster) -> str | None:
        pods = await _pods_of(cluster, part)
        look = f"kubectl -n {cluster.home}"
        if refusal := await _refusal(cluster, part):
            return refusal
        if not pods:
            return (
                f"there are no pods in the namespace {cluster.home}. Set PACELINE_NAMESPACE if "
                f"Paceline is elsewhere, or see why in `{look} get events`"
            )
        for pod in pods:
            if why := _trouble(pod):
                see = f"{why}: see `{look} describe pod {pod['metadata']['name']}`"
                return await _wrong_architecture(cluster, pod, pods) or see
        for name in leases:
            leases_path = path("leases", cluster.home, name, group="coordination.k8s.io/v1")
            renewed = (await cluster.kube.find(leases_path) or {}).get("spec", {}).get("renewTime")
            if not renewed or time.time() - parse_time(renewed) > _LEASE_SECONDS:
                return (
                    f"nobody holds the lease {name}: see `{look} logs deployment/paceline-{part}`"
                )
        return None

    return check


async def _refusal(cluster: Cluster, part: str) -> str | None:
    """Why one of the part's controllers cannot create its pods now."""
    kind = "daemonsets" if part == "agent" else "replicasets"
    for owner in await cluster.items(path(kind, cluster.home, group="apps/v1")):
        name, status = owner["metadata"]["name"], owner.get("status", {})
        wanted = status.get("desiredNumberScheduled", owner["spec"].get("replicas", 0))
        made = status.get("currentNumberScheduled", status.get("replicas", 0))
        if name.startswith(f"paceline-{part}") and made < wanted:
            about = f"reason=FailedCreate,involvedObject.uid={owner['metadata']['uid']}"
            if events := await cluster.items(path("events", cluster.home), fieldSelector=about):
                why = events[-1]["message"]
                fix = ". Set agent.readHost=false" if "hostPath" in why else ""
                return f"the pods of {name} are refused: {why}{fix}"
    return None


async def _wrong_architecture(cluster: Cluster, failing: Json, pods: list[Json]) -> str | None:
    nodes: dict[str, dict[str, str]] = {}
    with suppress(ApiError):
        nodes = {n["metadata"]["name"]: _labels(n) for n in await cluster.items(path("nodes"))}

    def architecture(pod: Json) -> str | None:
        return nodes.get(pod["spec"].get("nodeName"), {}).get(_ARCHITECTURE)

    working = {architecture(pod) for pod in pods if not _trouble(pod)}
    if not working or (other := architecture(failing)) in (None, *working):
        return None
    return (
        f"it runs on no {other} node: build the image for {other} too, or name the others in "
        "image.architectures"
    )


async def _skew(cluster: Cluster) -> str | None:
    """Kubernetes lets kube-scheduler be one minor version behind the API server, and none ahead."""
    version = await _version(cluster)
    for pod in await _pods_of(cluster, "scheduler"):
        for container in pod["spec"]["containers"]:
            ours = _minor(container["image"]) if container["name"] == "kube-scheduler" else None
            if ours and (_minor(version) or ours) - ours not in (0, 1):
                return (
                    f"{container['image']} does not suit Kubernetes {version}: run `helm upgrade`, "
                    "or set scheduler.kubeScheduler.image.tag"
                )
    return None


async def _pods_of(cluster: Cluster, part: str) -> list[Json]:
    """Without those that are on their way out."""
    selector = f"app.kubernetes.io/name=paceline,app.kubernetes.io/component={part}"
    pods = await cluster.items(path("pods", cluster.home), labelSelector=selector)
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def _trouble(pod: Json) -> str | None:
    status = pod["status"]
    for container in status.get("containerStatuses", ()):
        if reason := container["state"].get("waiting", {}).get("reason"):
            return f"{container['image']} is in {reason}"
    ready = any(
        c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", ())
    )
    return None if ready else "a pod is not ready"


async def _measurements(cluster: Cluster) -> str | None:
    """What is missing just after an install is no fault."""
    agents = await _pods_of(cluster, "agent")
    newest = max((parse_time(pod["metadata"]["creationTimestamp"]) for pod in agents), default=0)
    if time.time() - newest > _SETTLING_SECONDS:
        return await _gaps(cluster)
    with suppress(PrometheusError):
        if await _gaps(cluster) is None:
            return None
    raise _TooSoonError("the agents are taking their first measurements; try again in a minute")


async def _gaps(cluster: Cluster) -> str | None:
    measured = {node.name: node for node in await readings.nodes(cluster)}
    nodes = await _nodes_for_agents(cluster)
    if not measured:
        return "Prometheus has nothing from the agents: check that it scrapes them"
    gpus = {n["metadata"]["name"]: offers_nvidia_gpus(n) for n in nodes}
    if absent := sorted(gpus.keys() - measured.keys()):
        return f"nothing from {_some(absent)}: check agent.nodeSelector and agent.tolerations"
    if len(gpus) > 1 and (cut := [name for name in gpus if not measured[name].link]):
        return f"no link of {_some(cut)} is measured: agents must reach each other on port 9471"
    if lost := [name for name in gpus if measured[name].gpus_lost]:
        return f"the driver has lost a GPU on {_some(lost)}: drain it, and read the kernel's log"
    if unseen := [name for name in gpus if gpus[name] and not measured[name].accelerators]:
        return f"the agent sees no GPU on {_some(unseen)}: set agent.gpuNodes.runtimeClassName"
    return None


async def _nodes_for_agents(cluster: Cluster) -> list[Json]:
    """Without Windows and virtual nodes, and those of another architecture."""
    daemons = await cluster.items(path("daemonsets", cluster.home, group="apps/v1"))
    specs = [d["spec"]["template"]["spec"] for d in daemons if d["metadata"]["name"] in _AGENTS]
    terms = [term for spec in specs for term in rules.read_terms(rules.required_terms(spec) or [])]
    return [
        node
        for node in await cluster.items(path("nodes"))
        if not terms or any(rules.matches(term.labels, _labels(node)) for term in terms)
    ]


def _labels(node: Json) -> dict[str, str]:
    return dict(node["metadata"].get("labels", {}))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


_CHECKS: dict[str, Check] = {
    "TrainingJob resource": _crd,
    "Operator": _service("operator", "paceline-operator"),
    "Scheduler": _service("scheduler", "paceline-planner", "paceline-kube-scheduler"),
    "kube-scheduler's version": _skew,
    "Agents": _service("agent"),
    "Measurements": _measurements,
}
