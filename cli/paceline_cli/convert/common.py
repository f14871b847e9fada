"""What all kinds of job share. Each function takes what it uses out of its input, so that whatever
is left can be reported."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from paceline_cli.convert import leftovers, scalars
from paceline_cli.convert.mistake import take_number
from paceline_core.contract import gang, kueue
from paceline_core.pods import Json

_SAME = ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
_OTHER_SCHEDULERS = (
    *("kueue.x-k8s.io/", "kai.scheduler/", "scheduling.volcano.sh/", "volcano.sh/"),
    "alpha.jobset.sigs.k8s.io/",
)


class Source(NamedTuple):
    """The job that is being converted."""

    name: str
    spec: Json
    neighbours: Sequence[Json]
    """The other objects in its file."""
    warnings: list[str]


def metadata(theirs: Json, warnings: list[str]) -> Json:
    """Without what the API server or another queue has put there."""
    ours = {key: theirs[key] for key in ("name", "generateName", "namespace") if theirs.get(key)}
    ties = {key: theirs[key] for key in ("ownerReferences", "finalizers") if theirs.get(key)}
    leftovers.warn(ties, "metadata", warnings)
    for kind in ("labels", "annotations"):
        for key, value in (theirs.get(kind) or {}).items():
            if key.startswith(_OTHER_SCHEDULERS) and key not in (kueue.QUEUE, kueue.PRIORITY_CLASS):
                warnings.append(f"{key} is dropped: Paceline queues and places the gang")
            elif key != "kubectl.kubernetes.io/last-applied-configuration":
                ours.setdefault(kind, {})[key] = value
    return ours


def run_policy(spec: Json, warnings: list[str]) -> Json:
    theirs = spec.pop("runPolicy", None) or {}
    ours: Json = {}
    for holder in (theirs, spec):  # Older versions have these beside the replicas.
        found = {key: take_number(holder, key) for key in _SAME if key in holder}
        found |= {key: holder.pop(key) for key in ("cleanPodPolicy", "suspend") if key in holder}
        for key in found.keys() & ours.keys():
            if ours[key] != found[key]:
                warnings.append(f"runPolicy.{key} is dropped: the spec sets it to {found[key]} too")
        ours |= found
    if "priorityClass" in (theirs.get("schedulingPolicy") or {}):
        warnings.append("set the priority as priorityClassName in the pod template")
    leftovers.warn(theirs, "runPolicy", warnings)
    return {"runPolicy": ours} if ours else {}


def template(theirs: Json, container: str | None, warnings: list[str]) -> tuple[Json, Json]:
    """A copy of a pod template, and its trainer, which is put first."""
    made = copy.deepcopy(theirs)
    scalars.retype(made)
    pod = made["spec"]
    if labelled := metadata(made.pop("metadata", None) or {}, warnings):
        made["metadata"] = {k: v for k, v in labelled.items() if k in ("labels", "annotations")}
    warn_of_restarts(pod.pop("restartPolicy", None), warnings)
    warn_of_scheduler(pod.pop("schedulerName", None), warnings)
    if gates := pod.pop("schedulingGates", None):
        pod["schedulingGates"] = [gate for gate in gates if gate["name"] != gang.GATE]
    pod["containers"].sort(key=lambda each: each["name"] != container)
    trainer = pod["containers"][0]
    if any(each["name"] == gang.TRAINER for each in pod["containers"][1:]):
        raise ValueError(f"rename the container {gang.TRAINER}, which would be taken to train")
    for key in [key for key, value in trainer.items() if value is None]:
        del trainer[key]
    return made, trainer


def warn_of_scheduler(name: str | None, warnings: list[str]) -> None:
    if name not in (None, gang.SCHEDULER_NAME):
        warnings.append(f"schedulerName {name} is dropped: Paceline places the gang")


def warn_of_restarts(policy: str | None, warnings: list[str]) -> None:
    if policy not in (None, "Never"):
        warnings.append(
            f"restartPolicy {policy} is dropped: the whole gang restarts, up to "
            "runPolicy.backoffLimit times"
        )
