"""Checks the claim on which a job keeps its files, and makes one for a job that names none."""

from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

from paceline_core.api import outputs
from paceline_core.api.spec import Outputs, TrainingJobSpec
from paceline_core.contract import gang
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_operator.builders import volumes
from paceline_operator.cluster.claims import UnusableError
from paceline_operator.model.job import Job
from paceline_operator.planning import admission

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_OLD_DEFAULT_CLASS = "storageclass.beta.kubernetes.io/is-default-class"
# It gives each pod a group of its namespace's, and refuses any other.
_OPENSHIFT = "/apis/security.openshift.io"


async def prepare(
    kube: Kube, job: Job, spec: TrainingJobSpec, indices: Iterable[int]
) -> volumes.Claims:
    """For the pods of these workers."""
    names = [name for name in _named_in(spec) if not job.place or name != job.place.claim]
    found = [await _find(kube, job, name) for name in names if outputs.may_be_own(name)]
    read = [claim for claim in found if claim and outputs.is_own(claim)]
    if job.place is None:
        return volumes.Claims(read=read)
    claim = await _find(kube, job, job.place.claim)
    wanted = None if spec.checkpoint else spec.outputs
    if wanted and claim is None:
        claim = await _create(kube, job, await _first_claim(kube, job, spec, wanted))
    if wanted and claim and gang.INDEX in claim["metadata"].get("labels", {}):
        per_worker, storage_class = True, claim["spec"]["storageClassName"]
        for index in filter(None, indices):
            if await _find(kube, job, job.place.of_worker(index).claim) is None:
                own = volumes.own_claim(job, wanted, storage_class, "ReadWriteOnce", index)
                await _create(kube, job, own)
    elif obstacle := admission.claim_obstacle(spec, job.place.claim, claim):
        raise UnusableError(obstacle)
    else:
        per_worker = False
    need_group = bool(claim and outputs.is_own(claim) and await kube.find(_OPENSHIFT) is None)
    return volumes.Claims(per_worker, need_group, read)


async def _first_claim(kube: Kube, job: Job, spec: TrainingJobSpec, wanted: Outputs) -> Json:
    classes = (await kube.get(path("storageclasses", group="storage.k8s.io/v1")))["items"]
    # Of several defaults, Kubernetes too takes the newest.
    defaults = sorted(
        filter(_is_default, classes), key=lambda c: c["metadata"]["creationTimestamp"]
    )
    if not defaults:
        raise UnusableError(
            "the cluster has no default StorageClass to keep the outputs on; name a claim in "
            "checkpoint.claimName"
        )
    name, shared = defaults[-1]["metadata"]["name"], outputs.is_shared(defaults[-1])
    index = None if shared or outputs.is_on_one_node(spec.to_json()) else 0
    return volumes.own_claim(
        job, wanted, name, outputs.SHARED if shared else "ReadWriteOnce", index
    )


def _is_default(storage_class: Json) -> bool:
    notes = storage_class["metadata"].get("annotations", {})
    return "true" in (notes.get(_DEFAULT_CLASS), notes.get(_OLD_DEFAULT_CLASS))


async def _create(kube: Kube, job: Job, claim: Json) -> Json:
    try:
        return await kube.create(path("persistentvolumeclaims", job.namespace), claim)
    except ApiError as error:
        if error.passing or error.status == 409:
            raise
        raise UnusableError(f"the claim for the outputs was refused: {error}") from None


async def _find(kube: Kube, job: Job, name: str) -> Json | None:
    return await kube.find(path("persistentvolumeclaims", job.namespace, quote(name, safe="")))


def _named_in(spec: TrainingJobSpec) -> list[str]:
    with suppress(LookupError, TypeError):  # the API server will name the mistake
        listed = spec.template.to_json()["spec"].get("volumes", ())
        key = "persistentVolumeClaim"
        return [str(volume[key]["claimName"]) for volume in listed if key in volume]
    return []
