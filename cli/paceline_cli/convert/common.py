"""What both kinds of job share. Each function takes what it uses out of its input, so that whatever
is left can be reported."""

import copy

from paceline_cli.convert import scalars
from paceline_cli.convert.mistake import take_number
from paceline_core.contract import env, gang
from paceline_core.pods import Json

_QUEUES = ("kueue.x-k8s.io/", "kai.scheduler/", "scheduling.volcano.sh/", "volcano.sh/")
_SAME = ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished")


def metadata(theirs: Json, warnings: list[str]) -> Json:
    """Without what the API server or another queue has put there."""
    ours = {key: theirs[key] for key in ("name", "generateName", "namespace") if theirs.get(key)}
    for kind in ("labels", "annotations"):
        for key, value in (theirs.get(kind) or {}).items():
            if key.startswith(_QUEUES):
                warnings.append(f"{key} is dropped: Paceline has one queue, shared by namespace")
            elif key != "kubectl.kubernetes.io/last-applied-configuration":
                ours.setdefault(kind, {})[key] = value
    return ours


def run_policy(spec: Json, warnings: list[str]) -> Json:
    theirs = spec.pop("runPolicy", None) or {}
    ours: Json = {}
    for holder in (theirs, spec):  # Older versions have these beside the replicas.
        ours |= {key: take_number(holder, key) for key in _SAME if key in holder}
        ours |= {key: holder.pop(key) for key in ("cleanPodPolicy", "suspend") if key in holder}
    if "priorityClass" in (theirs.get("schedulingPolicy") or {}):
        warnings.append("set the priority as priorityClassName in the pod template")
    warnings += [f"runPolicy.{key} has no counterpart, and is dropped" for key in theirs]
    return {"runPolicy": ours} if ours else {}


def template(replica: Json, container: str | None, warnings: list[str]) -> tuple[Json, Json]:
    """A copy of the replica's pod template, and its trainer, which is put first."""
    made = copy.deepcopy(replica["template"])
    scalars.retype(made)
    pod = made["spec"]
    if labelled := metadata(made.pop("metadata", None) or {}, warnings):
        made["metadata"] = {k: v for k, v in labelled.items() if k in ("labels", "annotations")}
    if replica.get("restartPolicy", "Never") != "Never":
        warnings.append(
            f"restartPolicy {replica['restartPolicy']} is dropped: the whole gang restarts, up to "
            "runPolicy.backoffLimit times"
        )
    pod.pop("restartPolicy", None)
    if scheduler := pod.pop("schedulerName", None):
        warnings.append(f"schedulerName {scheduler} is dropped: Paceline places the gang")
    pod["containers"].sort(key=lambda each: each["name"] != container)
    trainer = pod["containers"][0]
    if any(each["name"] == gang.TRAINER for each in pod["containers"][1:]):
        raise ValueError(f"rename the container {gang.TRAINER}, which would be taken to train")
    for key in [key for key, value in trainer.items() if value is None]:
        del trainer[key]
    for variable in list(trainer.get("env", ())):
        if variable["name"] in env.RESERVED:
            trainer["env"].remove(variable)
            warnings.append(f"the variable {variable['name']} is dropped: Paceline sets it")
    return made, trainer
