"""Kubeflow Trainer's TrainJob. Its runtime is a JobSet, of which the job overrides a part."""

import copy
import math
import re
from typing import Any

from paceline_cli.convert import common, jobset, leftovers, roles
from paceline_cli.convert.mistake import RefusalError, number
from paceline_core import pods
from paceline_core.pods import Json

_NODE = "node"
# These runtimes give a job nothing but torchrun's variables and a default image.
_PLAIN = re.compile(r"torch-distributed|paceline-torch")


def convert(source: common.Source) -> Json:
    spec, warnings = source.spec, source.warnings
    trainer, runtime = spec.pop("trainer", None) or {}, _runtime(source)
    policy, theirs = runtime.pop("mlPolicy", None) or {}, runtime["template"].pop("spec")
    _check(spec, policy, theirs)
    for patch in spec.pop("runtimePatches", None) or ():
        _merge(theirs, patch.get("trainingRuntimeSpec", {}).get("template", {}).pop("spec", {}))
        names_only = {"manager": patch.get("manager"), "time": patch.get("time")}
        implied: Json = names_only | {"trainingRuntimeSpec": {"template": {}}}
        leftovers.warn(patch, "runtimePatches", warnings, implied)
    job = theirs["replicatedJobs"][0]["template"]["spec"]
    _override_pods(spec, job["template"], warnings)
    container = next(c for c in job["template"]["spec"]["containers"] if c["name"] == _NODE)
    container |= {key: trainer.pop(key) for key in ("image", "command", "args") if key in trainer}
    _merge(container, {"env": trainer.pop("env")} if "env" in trainer else {})
    if "resourcesPerNode" in trainer:
        container["resources"] = trainer.pop("resourcesPerNode")
    if "image" not in container:
        raise RefusalError(f"its image is its runtime's. {_fetch(spec['runtimeRef'])}")
    if [*container.get("command", ())][:2] == ["tune", "run"]:
        raise RefusalError("its runtime writes the torchtune command only as the job starts")
    del spec["runtimeRef"]
    job["parallelism"] = job["completions"] = trainer.pop("numNodes", policy.get("numNodes", 1))
    theirs["replicatedJobs"][0]["replicas"] = 1
    ours = jobset.convert(source._replace(spec=theirs), _NODE)
    torch = policy.get("torch") or {}
    each = trainer.pop("numProcPerNode", torch.pop("numProcPerNode", "auto"))
    if each != "auto" or "processesPerWorker" not in ours:
        roles.set_processes(ours, _processes(each, trainer, container), "numProcPerNode", warnings)
    leftovers.warn(torch, "the runtime's mlPolicy.torch", warnings)
    leftovers.warn(runtime, "the runtime's spec", warnings, {"template": {}})
    leftovers.warn(trainer, "trainer", warnings)
    spec |= theirs | spec
    return ours


def _runtime(source: common.Source) -> Json:
    wanted = source.spec["runtimeRef"]
    kind = wanted.get("kind", "ClusterTrainingRuntime")
    for each in source.neighbours:
        if each.get("kind") == kind and each["metadata"]["name"] == wanted["name"]:
            runtime: Json = copy.deepcopy(each["spec"])
            return runtime
    if not _PLAIN.fullmatch(wanted["name"]):
        raise RefusalError(f"its pods come from the runtime {wanted['name']}. {_fetch(wanted)}")
    source.warnings.append(f"the runtime {wanted['name']} is taken to be as it was published")
    job = {"template": {"spec": {"containers": [{"name": _NODE}]}}}
    return {"template": {"spec": {"replicatedJobs": [{"name": _NODE, "template": {"spec": job}}]}}}


def _fetch(runtime: Json) -> str:
    kind = runtime.get("kind", "ClusterTrainingRuntime").lower()
    return f"Add to the file what `kubectl get {kind} {runtime['name']} -o yaml` prints"


def _check(spec: Json, policy: Json, jobs: Json) -> None:
    names = [each["name"] for each in jobs["replicatedJobs"]]
    if others := policy.keys() - {"numNodes", "torch"}:
        raise RefusalError(f"its runtime is for {', '.join(sorted(others))}, and not for torchrun")
    if spec.get("initializer") or names != [_NODE]:
        raise RefusalError(
            "it runs initializers or other Jobs beside the trainer. Fetch data and models in an "
            "init container or in the script"
        )


def _override_pods(spec: Json, template: Json, warnings: list[str]) -> None:
    for key in ("labels", "annotations"):
        _merge(template, {"metadata": {key: spec.pop(key)}} if key in spec else {})
    for key in ("podSpecOverrides", "podTemplateOverrides"):
        for override in spec.pop(key, None) or ():
            if _NODE in (target["name"] for target in override.pop("targetJobs")):
                _merge(template, {"spec": override} if key == "podSpecOverrides" else override)
            else:
                warnings.append(f"one of {key} is dropped: it is not for the Job {_NODE}")


def _merge(base: Json, patch: Json) -> None:
    """In place, as a strategic merge patch would: items of a list are matched by their name."""
    for key, value in patch.items():
        old: Any = base.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            _merge(old, value)
        elif isinstance(old, list) and all(isinstance(i, dict) and "name" in i for i in value):
            by = "mountPath" if key == "volumeMounts" else "name"
            for item in value:
                same = next((each for each in old if each.get(by) == item[by]), None)
                if same is None:
                    old.append(item)
                elif key in ("env", "volumes"):  # it may have another kind of source
                    old[old.index(same)] = item
                else:
                    _merge(same, item)
        else:
            base[key] = value


def _processes(each: Any, trainer: Json, container: Json) -> int:
    if each not in ("auto", "gpu", "cpu"):
        return number(each, trainer, "numProcPerNode")
    gpus = pods.gpus_of(container) if each != "cpu" else 0
    return gpus or max(1, math.ceil(pods.amount(container, "cpu")))
