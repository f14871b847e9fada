"""The pod that measures a device: its manifest, and what its status says."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files

from paceline_cli.profile.choice import Candidate
from paceline_core.contract import gang
from paceline_core.pods import Json
from paceline_core.times import parse_time

LABEL = "paceline.dev/profile"
"""Holds a token by which whoever made the pod knows it, since its name is only the node's."""

_BIND_SECONDS = 30
# A run that is alive deletes its pod within seconds of its end.
_ABANDONED_SECONDS = 60
_CANNOT_START = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
}


class SkippedError(Exception):
    """The device turned out not to be free."""


class NotMeasuredError(Exception):
    """The pod gave no figures, and the message says why."""


@dataclass(frozen=True, kw_only=True)
class PodSettings:
    """What all pods of one run have in common."""

    namespace: str
    image: str
    """Empty until it is known, if the user names none."""
    pull_policy: str | None = None
    pull_secrets: tuple[Json, ...] = ()
    runtime_class: str | None = None
    """For GPUs. None follows the agent on the pod's node."""
    timeout_seconds: int


def pod_name(node: str) -> str:
    """The same in every run, so the API server lets only one pod measure on a node at a time."""
    return f"paceline-profile-{hashlib.sha256(node.encode()).hexdigest()[:12]}"


def manifest(target: Candidate, settings: PodSettings, token: str) -> Json:
    on_node = {"key": "metadata.name", "operator": "In", "values": [target.node.name]}
    required = {"nodeSelectorTerms": [{"matchFields": [on_node]}]}
    spec = {
        # Paceline's kube-scheduler never preempts, and keeps out of room promised to a gang.
        "schedulerName": gang.SCHEDULER_NAME,
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "tolerations": _tolerations(target),
        "containers": [_container(target, settings)],
        "imagePullSecrets": list(settings.pull_secrets),
        "restartPolicy": "Never",
        "activeDeadlineSeconds": settings.timeout_seconds,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    chosen = settings.runtime_class
    if target.resource and (name := target.runtime_class if chosen is None else chosen):
        spec["runtimeClassName"] = name
    labels = {LABEL: token, "sidecar.istio.io/inject": "false"}
    return {"metadata": {"name": pod_name(target.node.name), "labels": labels}, "spec": spec}


def _tolerations(target: Candidate) -> list[Json]:
    """A node is chosen only if all its taints may be tolerated."""
    taints = {(taint.key, taint.effect) for taint in target.node.taints}
    if target.resource:
        taints.add((target.resource, "NoSchedule"))
    return [{"key": key, "operator": "Exists", "effect": effect} for key, effect in sorted(taints)]


def _container(target: Candidate, settings: PodSettings) -> Json:
    program = files(__package__).joinpath("measure.py").read_text(encoding="utf-8")
    kind, threads = ("accelerator", 2) if target.resource else ("cpu", max(1, int(target.cores)))
    device = {target.resource: 1} if target.resource else {}
    return {
        "name": "measure",
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "command": ["python3", "-c", program, kind, "--output=/dev/termination-log"],
        "env": [{"name": "OMP_NUM_THREADS", "value": str(threads)}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {
            # With so small a request, the kernel serves the node's other pods first.
            "requests": {"cpu": "100m", "memory": "1Gi"},
            # A CPU limit would be measured in place of the node.
            "limits": {"memory": "4Gi", **device},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def read_figures(pod: Json, waited_seconds: float) -> Json | None:
    """What the pod measured, or None if it still may. Raises if it never will."""
    status, state = pod.get("status", {}), _state(pod)
    if status.get("phase") == "Failed" and "reason" in status:
        raise NotMeasuredError(_because("the kubelet stopped the pod", status))
    if "terminated" in state:
        return _read_report(state["terminated"])
    if state.get("waiting", {}).get("reason") in _CANNOT_START:
        failure = f"cannot start {pod['spec']['containers'][0]['image']} (see --image)"
        raise NotMeasuredError(_because(failure, state["waiting"]))
    if not pod["spec"].get("nodeName") and waited_seconds > _BIND_SECONDS:
        conditions = status.get("conditions", ())
        refusal: Json = next((each for each in conditions if each["type"] == "PodScheduled"), {})
        if refusal.get("reason") == "Unschedulable":
            raise SkippedError(_because("the pod does not fit", refusal))
        failure = "Paceline's scheduler did not place the pod (try `paceline doctor`)"
        raise NotMeasuredError(_because(failure, refusal))
    return None


def is_abandoned(pod: Json, now: float) -> bool:
    """Whether the run that made this pod was killed before it could delete it."""
    deadline = pod["spec"].get("activeDeadlineSeconds", 0)
    end = parse_time(pod["metadata"]["creationTimestamp"]) + deadline
    if finished := _state(pod).get("terminated", {}).get("finishedAt"):
        end = parse_time(finished)
    return bool(now > end + _ABANDONED_SECONDS)


def _state(pod: Json) -> Json:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((each["state"] for each in containers if each["name"] == "measure"), {})


def _read_report(ended: Json) -> Json:
    """The message is the program's report, or else the end of its log."""
    message, report = ended.get("message", "").strip(), {}
    with suppress(ValueError, RecursionError):
        report = parsed if isinstance(parsed := json.loads(message), dict) else {}
    if "skipped" in report:
        raise SkippedError(report["skipped"])
    if "error" in report:
        raise NotMeasuredError(report["error"])
    if ended["exitCode"] or not report:
        last_line = {"reason": ended.get("reason"), "message": message.rpartition("\n")[2]}
        raise NotMeasuredError(_because(f"the pod exited with {ended['exitCode']}", last_line))
    return report


def _because(failure: str, cause: Json) -> str:
    return ": ".join(filter(None, (failure, cause.get("reason"), cause.get("message"))))
