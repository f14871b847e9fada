"""Checks an installation, and says what to fix."""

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
    version = (await cluster.kube.get("/version"))["gitVersion"]
    recent = tuple(map(int, version.lstrip("v").split(".")[:2])) >= (1, 30)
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


async def _crd(cluster: Cluster) -> str | None:
    if await cluster.kube.find(cluster.jobs_path()) is None:
        return "this cluster has no TrainingJobs: run `helm install`"
    return None


def _service(part: str, *leases: str) -> Check:
    async def check(cluster: Cluster) -> str | None:
        pods = await _pods_of(cluster, part)
        look = f"kubectl -n {cluster.home}"
        if not pods:
            return (
                f"there are no pods in the namespace {cluster.home}. Set PACELINE_NAMESPACE if "
                f"Paceline is elsewhere, or see why in `{look} get events`"
            )
        for pod in pods:
            if why := _trouble(pod):
                return f"{why}: see `{look} describe pod {pod['metadata']['name']}`"
        for name in leases:
            leases_path = path("leases", cluster.home, name, group="coordination.k8s.io/v1")
            renewed = (await cluster.kube.find(leases_path) or {}).get("spec", {}).get("renewTime")
            if not renewed or time.time() - parse_time(renewed) > _LEASE_SECONDS:
                return (
                    f"nobody holds the lease {name}: see `{look} logs deployment/paceline-{part}`"
                )
        return None

    return check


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
    nodes = await cluster.items(path("nodes"))
    if not measured:
        return "Prometheus has nothing from the agents: check that it scrapes them"
    gpus = {n["metadata"]["name"]: offers_nvidia_gpus(n) for n in nodes}
    if absent := sorted(gpus.keys() - measured.keys()):
        return f"nothing from {_some(absent)}: check agent.nodeSelector and agent.tolerations"
    if len(gpus) > 1 and (cut := [name for name in gpus if not measured[name].link]):
        return f"no link of {_some(cut)} is measured: agents must reach each other on port 9471"
    if lost := [name for name in gpus if measured[name].gpus_lost]:
        return f"the driver has lost a GPU on {_some(lost)}: drain it, and read the kernel's log"
    if unseen := [name for name in gpus if gpus[name] and not measured[name].gpus]:
        return f"the agent sees no GPU on {_some(unseen)}: set agent.runtimeClassName"
    return None


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


_CHECKS: dict[str, Check] = {
    "TrainingJob resource": _crd,
    "Operator": _service("operator", "paceline-operator"),
    "Scheduler": _service("scheduler", "paceline-planner", "paceline-kube-scheduler"),
    "Agents": _service("agent"),
    "Measurements": _measurements,
}
