"""What must be true of a job's checkpoint folder before the job may have pods."""

import posixpath
from collections.abc import Iterable

from paceline_core.api import outputs
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.pods import Json
from paceline_operator.model.job import Job


def rival_writer(job: Job, neighbours: Iterable[Job]) -> str | None:
    """Why a job that is new, or was just resumed, may not write to its folder.

    The folder is that of the unfinished job which has started, or else of the older one.
    `neighbours`, the job among them, come in the order in which they were first seen.
    """
    if job.status.start_time or (folder := _folder(job)) is None:
        return None
    older = True
    for other in sorted(neighbours, key=lambda each: each.created):
        older &= other.uid != job.uid
        # One of the same name is the job's predecessor, whose deletion has not shown yet.
        alive = other.name != job.name and not (other.status.completion_time or other.deleting)
        if alive and (older or other.status.start_time) and _folder(other) == folder:
            return (
                f"the job {other.name} keeps its checkpoints in {folder[1]} of the claim "
                f"{folder[0]}; give this one another checkpoint.path"
            )
    return None


def claim_obstacle(spec: TrainingJobSpec, name: str, claim: Json | None) -> str | None:
    """Why not all workers could write to the claim. Their pods would hold GPUs, and never start."""
    if claim is None or "deletionTimestamp" in claim["metadata"]:
        return f"the checkpoint claim {name} does not exist"
    modes = set(claim.get("status", {}).get("accessModes") or claim["spec"]["accessModes"])
    enough = {"ReadWriteMany"}
    if outputs.is_on_one_node(spec.to_json()):
        enough.add("ReadWriteOnce")
    if spec.workers == 1:
        enough.add("ReadWriteOncePod")
    if modes & enough:
        return None
    return (
        f"the checkpoint claim {name} is {' and '.join(sorted(modes))}, so not all workers could "
        "write to it. Use a ReadWriteMany claim; or a ReadWriteOnce one, with a nodeSelector on "
        "kubernetes.io/hostname"
    )


def _folder(job: Job) -> tuple[str, str] | None:
    if job.spec is None or job.place is None:
        return None
    return job.place.claim, posixpath.normpath(job.place.folder)
