"""The claims that hold a job's checkpoints and outputs, and how its pods mount them."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline_core import pods
from paceline_core.api import outputs
from paceline_core.api.spec import Outputs, TrainingJobSpec
from paceline_core.contract import env, gang
from paceline_core.pods import Json
from paceline_operator.model.job import Job

# Any group serves: the kubelet adds it to the containers' own.
_GROUP = 65532


class Claims(NamedTuple):
    """What only the cluster can tell of a job's claims."""

    per_worker: bool = False
    need_group: bool = False
    """Its volume was made for a job, and so belongs to root until a group is given it."""
    read: Sequence[Json] = ()
    """Those that were made for other jobs."""


def own_claim(job: Job, wanted: Outputs, storage_class: str, mode: str, index: int | None) -> Json:
    """For one worker, or with no index for all."""
    assert job.place
    labels = {gang.JOB: job.name, outputs.LABEL: outputs.VERSION}
    metadata = {
        "name": job.place.of_worker(index or 0).claim,
        "labels": labels | ({} if index is None else {gang.INDEX: str(index)}),
        # Not as its controller, since jobs that use it later become owners too.
        "ownerReferences": [job.reference],
    }
    size = {"requests": {"storage": wanted.size or outputs.DEFAULT_SIZE}}
    spec = {"accessModes": [mode], "storageClassName": storage_class, "resources": size}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def add(
    body: Json, job: Job, spec: TrainingJobSpec, attempt: int, index: int, claims: Claims
) -> None:
    if job.place is None:
        return
    place, trainer = job.place.of_worker(index * claims.per_worker), pods.trainer_of(body)
    if claims.need_group:
        _give_group(body, place.claim)
    source = {"claimName": place.claim}
    # A pod that names one claim in two volumes never starts.
    named = (v for v in body["volumes"] if v.get("persistentVolumeClaim") == source)
    volume = next(named, {"name": "paceline-checkpoints", "persistentVolumeClaim": source})
    if volume not in body["volumes"]:
        body["volumes"].append(volume)
    whole = {"name": volume["name"], "mountPath": env.CHECKPOINT_MOUNT}
    trainer["volumeMounts"].append(whole)
    if spec.outputs is None:
        return
    inside = place.outputs_of(attempt) if claims.per_worker else place.outputs_folder
    kept = whole | {"mountPath": spec.outputs.mount_path, "subPath": inside}
    others = (m for m in trainer["volumeMounts"] if m.get("mountPath") != kept["mountPath"])
    trainer["volumeMounts"] = [kept, *others]
    # Without a subPath, which the kubelet would make as root before the job's own user can.
    folder = f"{env.CHECKPOINT_MOUNT}/{inside}".replace("$", "$$")
    for container in body.get("initContainers", ()):
        container.setdefault("volumeMounts", []).append(whole)
        container["env"] = [{"name": env.OUTPUTS_DIR, "value": folder}, *container.get("env", ())]


def variables(job: Job, spec: TrainingJobSpec, claims: Claims) -> dict[str, str]:
    if job.place is None:
        return {}
    if spec.outputs and claims.per_worker:
        return {env.ATTEMPT_DIR: spec.outputs.mount_path}
    handed_on = {env.HANDED_ON: "1"} if spec.checkpoint and spec.checkpoint.path else {}
    return {env.CHECKPOINT_DIR: f"{env.CHECKPOINT_MOUNT}/{job.place.folder}", **handed_on}


def _give_group(body: Json, own: str) -> None:
    """Unless the kubelet would then change the owners of files on the user's other claims."""
    containers = [*body["containers"], *body.get("initContainers", ())]
    mounts = (mount for each in containers for mount in each.get("volumeMounts", ()))
    written = {mount.get("name") for mount in mounts if not mount.get("readOnly")}
    others = {
        volume.get("name"): source
        for volume in body["volumes"]
        if (source := volume.get("persistentVolumeClaim")) and source.get("claimName") != own
    }
    if "fsGroup" in body.get("securityContext", ()) or written & others.keys():
        return
    for source in others.values():
        source["readOnly"] = True
    group = {"fsGroup": _GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    body["securityContext"] = group | body.get("securityContext", {})
