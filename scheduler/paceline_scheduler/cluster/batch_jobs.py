"""Sizes the gangs whose pods leave that to the Job that owns them."""

from dataclasses import replace
from typing import NamedTuple

from paceline_core.contract import gang
from paceline_core.pods import Json
from paceline_scheduler.cluster.objects import WatchedPod


class BatchJob(NamedTuple):
    uid: str
    size: int


def read_job(body: Json) -> BatchJob | None:
    """None unless its pods take their gang from it."""
    spec = body["spec"]
    notes = spec["template"].get("metadata", {}).get("annotations", {})
    if notes.get(gang.SIZE) != gang.SIZE_OF_JOB:
        return None
    parallelism = spec.get("parallelism", 1)
    return BatchJob(body["metadata"]["uid"], min(parallelism, spec.get("completions", parallelism)))


def with_size(pod: WatchedPod, job: BatchJob | None) -> WatchedPod:
    if (member := pod.member) is None or not member.owning_job:
        return pod
    if job is None:
        annotations = replace(member.annotations, mistake="its Job has not been read yet")
    elif not 1 <= job.size <= gang.MAX_SIZE:
        mistake = f"its Job's parallelism is not between 1 and {gang.MAX_SIZE}"
        annotations = replace(member.annotations, mistake=mistake)
    else:
        annotations = replace(member.annotations, size=job.size, min_size=job.size)
    return replace(pod, member=replace(member, annotations=annotations))
