"""How many pods an attempt has: all of the job's, or as many as its ResourceQuota holds.

The scheduler waits until a gang has the size that its pods state, and a pod's cannot change. So a
gang that a quota cuts short is made again, smaller. It may gain spares later, one at a time.
"""

from collections.abc import Mapping
from itertools import count

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import Attempt, TrainingJobStatus, Worker
from paceline_core.api.status import ConditionType as Type
from paceline_operator.model import reasons
from paceline_operator.model.pod import Pod
from paceline_operator.model.status_draft import StatusDraft
from paceline_operator.planning.quota import Allowance


def is_whole(spec: TrainingJobSpec, attempt: Attempt, pods: Mapping[int, Pod]) -> bool:
    wanted = range(attempt.size or spec.workers)
    present = all(index in pods and not pods[index].gone_by for index in wanted)
    return present and not outsized(spec, attempt, pods)


def outsized(spec: TrainingJobSpec, attempt: Attempt, pods: Mapping[int, Pod]) -> list[Pod]:
    """Those that were made before the attempt shrank."""
    size = attempt.size or spec.workers
    return [pod for pod in pods.values() if (pod.gang_size or size) > size]


def shrink(
    draft: StatusDraft, spec: TrainingJobSpec, attempt: Attempt, allowed: Allowance
) -> Attempt:
    if not (spec.min_workers or spec.workers) <= allowed.pods < (attempt.size or spec.workers):
        return attempt
    return draft.update_attempt(attempt, size=allowed.pods, quota=allowed.quota)


def record_workers(
    draft: StatusDraft, spec: TrainingJobSpec, attempt: Attempt, pods: Mapping[int, Pod]
) -> Attempt:
    """Those of a gang that has just become whole, and each spare that it gains while it waits."""
    if attempt.workers is not None and (not attempt.quota or attempt.regroups is not None):
        return attempt
    known = attempt.workers or []
    made = min(spec.workers, _first_missing(pods, len(known)))
    message = f"created {made} pods"
    if made < spec.workers:
        message += f", since the quota {attempt.quota} has no room for {spec.workers}"
    if ignored := next((pod.queue for pod in pods.values() if pod.queue and not pod.in_kueue), ""):
        message += (
            f". Kueue did not take them, so the quota of the queue {ignored} does not apply:"
            " check that it runs, with its pod integration enabled for this namespace"
        )
    draft.set(Type.CREATED, True, reasons.PODS_CREATED, message)
    if attempt.release_time:
        return attempt
    added = [Worker(pod=pods[index].name, uid=pods[index].uid) for index in range(len(known), made)]
    return draft.update_attempt(attempt, workers=[*known, *added])


def next_spare(
    status: TrainingJobStatus, spec: TrainingJobSpec, pods: Mapping[int, Pod]
) -> int | None:
    """Only for a gang that could use one: it still waits, or it has saved and can restart."""
    if not (attempt := status.attempt) or not attempt.quota:
        return None
    if attempt.regroups is not None or any(pod.in_kueue for pod in pods.values()):
        return None
    saved = spec.checkpoint and status.progress and status.progress.saved_step
    if attempt.release_time and (not saved or any(pod.exit for pod in pods.values())):
        return None
    index = _first_missing(pods, len(attempt.workers or ()))
    return index if index < spec.workers else None


def _first_missing(pods: Mapping[int, Pod], start: int) -> int:
    return next(index for index in count(start) if index not in pods)
