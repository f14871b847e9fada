"""Where a job's outputs are, and what becomes of them."""

from contextlib import suppress

from paceline_cli import workers
from paceline_cli.cluster import Cluster
from paceline_core.api import outputs
from paceline_core.contract import gang
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json

_OF_ONE_POD = {"configMap", "downwardAPI", "emptyDir", "ephemeral", "image", "projected", "secret"}


async def claims_of(cluster: Cluster, job: Json) -> list[Json]:
    """Its one claim, or each worker's in order. None before it is made."""
    place = outputs.place_of(job)
    if not place or not (first := await cluster.find("PersistentVolumeClaim", place.claim)):
        return []
    if worker_of(first) is None or "checkpoint" in job["spec"]:
        return [first]
    selector = f"{gang.JOB}={job['metadata']['name']},{gang.INDEX},{outputs.LABEL}"
    found = await cluster.items(
        path("persistentvolumeclaims", cluster.namespace), labelSelector=selector
    )
    return sorted((claim for claim in found if workers.is_of(claim, job)), key=workers.index)


def worker_of(claim: Json) -> int | None:
    """Whose it is, if each worker has one."""
    return workers.index(claim) if gang.INDEX in claim["metadata"].get("labels", {}) else None


async def describe(cluster: Cluster, job: Json) -> str | None:
    """None for a job that has a volume of its author's, whose use we do not know."""
    if not (place := outputs.place_of(job)):
        return None if _has_volume(job) else "none are kept: they go with its pods"
    claims: list[Json] = []
    with suppress(ApiError):
        claims = await claims_of(cluster, job)
    if claims and worker_of(claims[0]) is not None:
        where = (
            f"on a claim for each worker, from {place.claim} on, which are deleted with the job. "
            "Nodes cannot share those, so it has no checkpoint folder, and a restart begins afresh"
        )
    elif "checkpoint" not in job["spec"] or any(map(outputs.is_own, claims)):
        where = f"on the claim {place.claim}, which is deleted with the last job that uses it"
    else:
        where = f"in {folders(job)} on the claim {place.claim}"
        where += "" if "outputs" in job["spec"] else ". Its working folder is not kept"
    return f"{where}. `paceline download {job['metadata']['name']} FOLDER` fetches them"


async def can_save(cluster: Cluster, job: Json) -> bool:
    """Whether it has a volume on which its next attempt would find a checkpoint."""
    if "checkpoint" in job["spec"] or _has_volume(job):
        return True
    return any(worker_of(claim) is None for claim in await claims_of(cluster, job))


def _has_volume(job: Json) -> bool:
    listed = job["spec"]["template"]["spec"].get("volumes")
    volumes = listed if isinstance(listed, list) else ()
    return any(isinstance(v, dict) and v.keys() - _OF_ONE_POD - {"name"} for v in volumes)


def folders(job: Json) -> str:
    place = outputs.place_of(job)
    assert place
    return f"{place.outputs_folder} and " * ("outputs" in job["spec"]) + place.folder
