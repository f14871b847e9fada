"""Kubeflow's PyTorchJob."""

from paceline_cli.convert import common, identity, leftovers, roles
from paceline_cli.convert.mistake import number, take_number
from paceline_core.pods import Json

_LABELS = "training.kubeflow.org"


def convert(source: common.Source) -> Json:
    spec, warnings = source.spec, source.warnings
    replicas = spec.pop("pytorchReplicaSpecs")
    found = [
        roles.Role(name, take_number(replica, "replicas", 1), replica.pop("template"))
        for name, replica in sorted(replicas.items())
    ]
    present = [role.name for role in found if role.replicas] or ["Worker"]
    keys: dict[str, Json] = {f"{_LABELS}/job-name": {"value": source.name}}
    if len(present) == 1:  # beside a master, the workers count from 0 again
        keys[f"{_LABELS}/replica-index"] = identity.INDEX
        keys[f"{_LABELS}/replica-type"] = {"value": present[0].lower()}
    old = identity.Identity(job=source.name, roles=[name.lower() for name in present], keys=keys)
    elastic = spec.pop("elasticPolicy", None) or {}
    size = sum(role.replicas for role in found)
    least, most = (take_number(elastic, key, size) for key in ("minReplicas", "maxReplicas"))
    ours = roles.merge(found, old, warnings, container="pytorch", resizes={least, most} != {size})
    for name, replica in replicas.items():
        common.warn_of_restarts(replica.pop("restartPolicy", None), warnings)
        leftovers.warn(replica, name, warnings)
    each = spec.pop("nprocPerNode", None) or elastic.pop("nProcPerNode", "auto")
    if each == "cpu":
        warnings.append("nprocPerNode cpu is dropped: set processesPerWorker")
    elif each not in ("auto", "gpu"):
        roles.set_processes(ours, number(each, spec, "nprocPerNode"), "nprocPerNode", warnings)
    if least != most:
        warnings.append(
            f"it starts with the fastest size that fits, from {least} to {most} workers. A change "
            "of size restarts the gang, so the script must resume from a checkpoint"
        )
        ours["minWorkers"] = least
    policy = spec["runPolicy"] = spec.get("runPolicy") or {}
    if "maxRestarts" in elastic and "backoffLimit" not in policy:
        policy["backoffLimit"] = take_number(elastic, "maxRestarts")
    leftovers.warn(elastic, "elasticPolicy", warnings)
    return ours | {"workers": most}
