"""The ConfigMaps that hold projects. Each lives as long as some job needs it.

Jobs own an empty ConfigMap, a holder, which owns the parts. etcd writes a whole object again when
it gains an owner, so a new job would otherwise cost as much as its project. Large files have a
holder of their own, which an edit of the code leaves alone.
"""

import base64
import hashlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from paceline_cli.cluster import Cluster
from paceline_cli.submit.archive import Part
from paceline_core.api import API_VERSION, KIND
from paceline_core.kube import STRATEGIC, ApiError, path
from paceline_core.pods import Json

LABEL, VERSION = "paceline.dev/project", "v2"
_HOLDER, _FILES = "paceline.dev/project-holder", "paceline.dev/project-files"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def config_map(part: Part) -> Json:
    """Named for its content, so that projects share what they have in common."""
    name = digest(part.data)
    labels = {LABEL: VERSION, _FILES: "large" if part.of_large_files else "small"}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": f"paceline-project-{name}", "labels": labels},
        "immutable": True,
        "binaryData": {f"part-{name}": base64.b64encode(part.data).decode()},
    }


async def store(
    cluster: Cluster, parts: Sequence[Json], jobs: Sequence[Json], present: Mapping[str, Json]
) -> AsyncIterator[None]:
    """Yields after each part. `present` has the metadata of the namespace's ConfigMaps."""
    groups: dict[str | None, list[Json]] = {}
    for part in parts:
        groups.setdefault(part["metadata"].get("labels", {}).get(_FILES), []).append(part)
    for group in groups.values():
        names = " ".join(part["metadata"]["name"] for part in group)
        metadata = {
            "name": f"paceline-holder-{digest(names.encode())}",
            "labels": {_HOLDER: VERSION},
        }
        holder = await _add(cluster, {"metadata": metadata}, as_owners(jobs, API_VERSION, KIND))
        (owner,) = as_owners([holder], "v1", "ConfigMap")
        for part in group:
            if _lacks(present.get(part["metadata"]["name"]), owner):
                await _add(cluster, part, [owner])
            yield


def _lacks(stored: Json | None, owner: Json) -> bool:
    """One that has no owners was made with kubectl, for a job that would lose it with ours."""
    if stored is None:
        return True
    owners = [each["uid"] for each in stored.get("ownerReferences", ())]
    return bool(owners) and owner["uid"] not in owners


def as_owners(owners: Iterable[Json], version: str, kind: str) -> list[Json]:
    return [
        {"apiVersion": version, "kind": kind} | {k: each["metadata"][k] for k in ("name", "uid")}
        for each in owners
    ]


async def _add(cluster: Cluster, config_map: Json, owners: Sequence[Json]) -> Json:
    """Create it, or give it more owners. Another submission may be creating it just now."""
    kept = {
        k: v for k, v in config_map["metadata"].items() if k in ("name", "labels", "annotations")
    }
    metadata, all_of_them = (
        kept | {"ownerReferences": owners},
        path("configmaps", cluster.namespace),
    )
    while True:
        try:
            own = f"{all_of_them}/{kept['name']}"
            return await cluster.kube.patch(own, {"metadata": metadata}, STRATEGIC)
        except ApiError as error:
            if error.status != 404:
                raise
        try:
            return await cluster.kube.create(all_of_them, config_map | {"metadata": metadata})
        except ApiError as error:
            if error.status != 409:
                raise
