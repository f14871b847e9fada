"""Kubernetes' JobSet."""

from paceline_cli.convert import common, identity, leftovers, roles
from paceline_cli.convert.mistake import RefusalError, take_number
from paceline_core.contract import gang
from paceline_core.pods import Json

_LABELS = "jobset.sigs.k8s.io"
_ATTEMPT = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{gang.ATTEMPT}']"}}}
# The gang starts, restarts and ends as a whole, and its pods have names in DNS.
_IMPLIED = {
    "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
    "startupPolicy": {"startupPolicyOrder": "AnyOrder"},
    "successPolicy": {"operator": "All"},
}
_IMPLIED_OF_JOBS = {
    "groupName": "default",
    "template": {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"backoffLimit": 0, "completionMode": "Indexed"},
    },
}


def convert(source: common.Source, container: str | None = None) -> Json:
    spec, warnings = source.spec, source.warnings
    replicated = spec.pop("replicatedJobs")
    shapes = [_shape(each) for each in replicated]
    found = [
        roles.Role(each["name"], jobs * pods, each["template"]["spec"].pop("template"))
        for each, (jobs, pods) in zip(replicated, shapes, strict=True)
    ]
    keys = _keys(source.name, found, shapes)
    index = keys.get(identity.COMPLETION_INDEX)
    old = identity.Identity(
        job=source.name,
        roles=[role.name for role in found],
        first="0-0",
        keys=keys,
        variables={"JOB_COMPLETION_INDEX": index} if index else {},
    )
    ours = roles.merge(found, old, warnings, container=container)
    trainer = ours["template"]["spec"]["containers"][0]
    if not index and "JOB_COMPLETION_INDEX" in identity.text_of(trainer):
        raise RefusalError(
            "it reads JOB_COMPLETION_INDEX, which counts within each of several Jobs. Use RANK, "
            "which counts all workers"
        )
    failures, job = spec.pop("failurePolicy", None) or {}, replicated[-1]["template"]["spec"]
    if "maxRestarts" in failures:
        spec["backoffLimit"] = take_number(failures, "maxRestarts")
    if "activeDeadlineSeconds" in job:
        spec.setdefault("activeDeadlineSeconds", take_number(job, "activeDeadlineSeconds"))
    leftovers.warn(failures, "failurePolicy", warnings, {"restartStrategy": "Recreate"})
    for each in replicated:
        leftovers.warn(each, f"replicatedJobs[{each.pop('name')}]", warnings, _IMPLIED_OF_JOBS)
    first = {"replicatedJob": found[0].name, "jobIndex": 0, "podIndex": 0}
    implied = _IMPLIED | {"coordinator": first}
    leftovers.warn({k: spec.pop(k) for k in implied if k in spec}, "spec", warnings, implied)
    return ours


def _shape(replicated: Json) -> tuple[int, int]:
    """How many Jobs, and how many pods in each."""
    name, job = replicated["name"], replicated["template"]["spec"]
    pods = take_number(job, "parallelism", 1)
    if take_number(job, "completions", pods) != pods:
        raise RefusalError(f"the pods of {name} run in waves, and a gang's run all at once")
    if any(each.get("status") == "Complete" for each in replicated.get("dependsOn") or ()):
        raise RefusalError(f"{name} waits for another Job to end. Make that one an init container")
    return take_number(replicated, "replicas", 1), pods


def _keys(name: str, found: list[roles.Role], shapes: list[tuple[int, int]]) -> dict[str, Json]:
    keys: dict[str, Json] = {
        f"{_LABELS}/jobset-name": {"value": name},
        f"{_LABELS}/restart-attempt": _ATTEMPT,
        f"{_LABELS}/coordinator": identity.FIRST_HOST,
    }
    zero = {"value": "0"}
    if all(pods == 1 for _, pods in shapes):
        keys |= {identity.COMPLETION_INDEX: zero, f"{_LABELS}/job-global-index": identity.INDEX}
    if len(found) == 1:
        jobs, pods = shapes[0]
        keys[f"{_LABELS}/replicatedjob-name"] = {"value": found[0].name}
        keys[f"{_LABELS}/replicatedjob-replicas"] = {"value": str(jobs)}
        if jobs == 1:
            keys |= {identity.COMPLETION_INDEX: identity.INDEX, f"{_LABELS}/job-index": zero}
        elif pods == 1:
            keys[f"{_LABELS}/job-index"] = identity.INDEX
    return keys
