"""Creates jobs and the ConfigMaps that they own: all of them, or none."""

from collections.abc import Sequence
from contextlib import suppress

from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.kube import STRATEGIC, ApiError, path
from paceline_core.pods import Json


async def create(cluster: Cluster, jobs: Sequence[Json], parts: Sequence[Json] = ()) -> list[Json]:
    """The jobs come first, suspended, so that no ConfigMap is ever without an owner."""
    await _check_references(cluster, jobs[0])
    if len(jobs) == 1 and not parts:
        return [await _create(cluster, jobs[0])]
    made: list[Json] = []
    try:
        for job in jobs:
            policy = job["spec"].get("runPolicy", {}) | {"suspend": True}
            made.append(await _create(cluster, job | {"spec": job["spec"] | {"runPolicy": policy}}))
        for part in parts:
            await _store(cluster, part, made)
        return [await cluster.set_policy(job["metadata"]["name"], suspend=False) for job in made]
    except BaseException:  # Ctrl-C too
        for job in made:
            with suppress(ApiError):
                metadata = job["metadata"]
                await cluster.kube.delete(cluster.jobs_path(metadata["name"]), metadata["uid"])
        raise


async def _create(cluster: Cluster, job: Json) -> Json:
    try:
        return await cluster.kube.create(cluster.jobs_path(), job)
    except ApiError as error:
        if error.status == 409 and (name := job["metadata"].get("name")):
            raise CliError(
                f"the job {name} already exists in the namespace {cluster.namespace}. Choose "
                f"another --name, or remove it with `kubectl delete trainingjob {name}`"
            ) from None
        raise


async def _store(cluster: Cluster, part: Json, jobs: Sequence[Json]) -> None:
    """An earlier job may have sent the same part, which then gets more owners."""
    owners = [
        {"apiVersion": API_VERSION, "kind": KIND} | {k: job["metadata"][k] for k in ("name", "uid")}
        for job in jobs
    ]
    name, kube = part["metadata"]["name"], cluster.kube
    metadata = {"name": name, "labels": part["metadata"].get("labels"), "ownerReferences": owners}
    try:
        where = path("configmaps", cluster.namespace, name)
        await kube.patch(where, {"metadata": metadata}, STRATEGIC)
    except ApiError as error:
        if error.status != 404:
            raise
        await kube.create(path("configmaps", cluster.namespace), part | {"metadata": metadata})


async def _check_references(cluster: Cluster, job: Json) -> None:
    """Without these the job would queue, get its GPUs, and only then fail to start."""
    pod = job["spec"]["template"]["spec"]
    sources = (each for container in pod["containers"] for each in container.get("envFrom", ()))
    secrets = [each.get("secretRef") for each in sources]
    claims = [each.get("persistentVolumeClaim") for each in pod.get("volumes", ())]
    wanted = [
        *(("Secret", each["name"]) for each in secrets if each and not each.get("optional")),
        *(("PersistentVolumeClaim", each["claimName"]) for each in claims if each),
    ]
    for kind, name in wanted:
        with suppress(ApiError):  # a user may use a Secret that they may not read
            if await cluster.find(kind, name) is None:
                raise CliError(f"there is no {kind} {name} in the namespace {cluster.namespace}")
