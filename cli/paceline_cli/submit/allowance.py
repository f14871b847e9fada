"""Refuses a submission that would take its namespace past what it may keep in etcd."""

from collections.abc import Iterable, Mapping, Sequence

import orjson

from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.contract import storage
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.quantity import parse_quantity


def weighed(made: Json) -> Json:
    """A job or a part, with its size written on it."""
    if "spec" in made:  # each pod has a copy of the template, and stays when it has exited
        size = len(orjson.dumps(made["spec"])) * (1 + made["spec"]["workers"])
    else:
        size = sum(map(len, made.get("binaryData", {}).values())) * 3 // 4
    notes = made["metadata"].get("annotations", {}) | {storage.BYTES: str(size)}
    return made | {"metadata": made["metadata"] | {"annotations": notes}}


async def config_maps(cluster: Cluster) -> dict[str, Json]:
    """The metadata of those in the namespace, by name."""
    return {
        each["name"]: each for each in await _list(cluster, path("configmaps", cluster.namespace))
    }


async def check(cluster: Cluster, new: Sequence[Json], present: Mapping[str, Json]) -> None:
    """`new` are weighed, and not yet stored."""
    jobs = await _list(cluster, cluster.jobs_path())
    kept, wanted = _total([*jobs, *present.values()]), _total(each["metadata"] for each in new)
    if kept + wanted > (limit := await _limit(cluster)):
        raise CliError(
            f"the namespace {cluster.namespace} keeps {kept / 2**20:.1f} MiB of jobs, code and "
            f"logs, this would add {wanted / 2**20:.1f} MiB, and it may keep "
            f"{limit / 2**20:.1f} MiB. Delete jobs that you no longer need, with `paceline delete "
            "NAME` or `paceline delete --sweep NAME`. Or ask an "
            f"administrator to raise the namespace's annotation {storage.LIMIT}"
        )


def _total(metadata: Iterable[Json]) -> int:
    sizes = (each.get("annotations", {}).get(storage.BYTES, "") for each in metadata)
    return sum(int(size) for size in sizes if size.isdecimal() and len(size) < 20)


async def _list(cluster: Cluster, collection: str) -> list[Json]:
    """Whoever may only create them can still submit."""
    try:
        return await cluster.kube.metadata(collection)
    except ApiError as error:
        if error.status != 403:
            raise
        return []


async def _limit(cluster: Cluster) -> int:
    notes = {}
    try:
        namespace = await cluster.kube.get(path("namespaces", None, cluster.namespace))
        notes = namespace["metadata"].get("annotations", {})
    except ApiError as error:
        if error.status not in (403, 404):
            raise
    try:
        return int(parse_quantity(notes.get(storage.LIMIT, storage.DEFAULT_LIMIT)))
    except ValueError as error:
        raise CliError(f"{storage.LIMIT} of the namespace {cluster.namespace}: {error}") from None
