"""What a run needs of the cluster before it starts: the user's rights, and an image."""

import asyncio
from dataclasses import replace

from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.profile.pod import PodSettings
from paceline_core.contract.device_profiles import CONFIG_MAP
from paceline_core.kube import path

_OPERATOR = "paceline-operator"


async def require_rights(cluster: Cluster, namespace: str, *, dry_run: bool) -> None:
    """Name every missing right at once, before any device is taken."""
    needed = [("list", "nodes", "", ""), ("list", "pods", "", "")]
    if not dry_run:
        needed += [(verb, "pods", "", namespace) for verb in ("create", "get", "delete")]
        needed += [
            ("get", "deployments.apps", _OPERATOR, cluster.home),
            ("create", "configmaps", "", cluster.home),
            ("get", "configmaps", CONFIG_MAP, cluster.home),
            ("update", "configmaps", CONFIG_MAP, cluster.home),
        ]
    allowed = await asyncio.gather(*(_may(cluster, *right) for right in needed))
    missing = [_describe(*right) for right, may in zip(needed, allowed, strict=True) if not may]
    if missing:
        raise CliError("\n  ".join(["profiling needs rights that you lack:", *missing]))


async def _may(cluster: Cluster, verb: str, kind: str, name: str, namespace: str) -> bool:
    resource, _, group = kind.partition(".")
    asked = {"verb": verb, "group": group, "resource": resource, "name": name}
    review = await cluster.kube.create(
        path("selfsubjectaccessreviews", group="authorization.k8s.io/v1"),
        {"spec": {"resourceAttributes": asked | {"namespace": namespace}}},
    )
    return bool(review["status"]["allowed"])


def _describe(verb: str, kind: str, name: str, namespace: str) -> str:
    where = f"in the namespace {namespace}" if namespace else "in the whole cluster"
    return f"{verb} {kind}/{name} {where}" if name else f"{verb} {kind} {where}"


async def with_installed_image(cluster: Cluster, settings: PodSettings) -> PodSettings:
    """Pull as the operator does, and unless an image is named, use the one built beside its own."""
    operator = await cluster.kube.find(
        path("deployments", cluster.home, _OPERATOR, group="apps/v1")
    )
    if operator is None:
        raise CliError(
            f"Paceline is not installed in the namespace {cluster.home}; "
            "set PACELINE_NAMESPACE if it is elsewhere"
        )
    spec = operator["spec"]["template"]["spec"]
    settings = replace(settings, pull_secrets=tuple(spec.get("imagePullSecrets", ())))
    if settings.image:
        return settings
    own = spec["containers"][0]
    return replace(settings, image=training_image(own["image"]), pull_policy=own["imagePullPolicy"])


def training_image(control_plane_image: str) -> str:
    """The README and the releases name the two images `NAME:TAG` and `NAME-train:TAG`."""
    folder, slash, last = control_plane_image.partition("@")[0].rpartition("/")
    name, colon, tag = last.partition(":")
    return f"{folder}{slash}{name}-train{colon}{tag}"
