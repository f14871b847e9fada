"""Volcano's Job."""

from paceline_cli.convert import common, identity, leftovers, roles
from paceline_cli.convert.mistake import RefusalError, take_number
from paceline_core.pods import Json

_PLUGINS = {"pytorch", "env", "svc"}
_GROUP = "scheduling.k8s.io/group-name"


def convert(source: common.Source) -> Json:
    spec, warnings = source.spec, source.warnings
    plugins, tasks = spec.pop("plugins", None) or {}, spec.pop("tasks")
    if others := sorted(plugins.keys() - _PLUGINS):
        way = "Write the job with `launcher: mpi`, which needs no ssh"
        raise RefusalError(
            f"it relies on Volcano's plugin {others[0]}, which has no counterpart. "
            + (way if others[0] in ("mpi", "ssh") else "Paceline runs PyTorch and MPI jobs")
        )
    if f"['{_GROUP}']" in str(tasks):
        warnings.append(f"{_GROUP} becomes the job's name, without the id that set each run apart")
    warnings += [
        f"the {plugin} plugin's {word} is dropped"
        for plugin, words in plugins.items()
        for word in words or ()
        if not word.startswith(("--master=", "--worker="))
    ]
    masters = (word.partition("--master=")[2] for word in plugins.get("pytorch") or ())
    master = next(filter(None, masters), "master")
    found = [_role(task, f"default{n}", warnings) for n, task in enumerate(tasks)]
    found.sort(key=lambda role: role.name != master)
    ours = roles.merge(found, _identity(source.name, found, plugins), warnings)
    if take_number(spec, "minAvailable", ours["workers"]) < ours["workers"]:
        warnings.append(f"minAvailable is dropped: all {ours['workers']} workers start together")
    if "maxRetry" in spec:
        spec["backoffLimit"] = take_number(spec, "maxRetry")
    pod = ours["template"]["spec"]
    priority = spec.pop("priorityClassName", None)
    if priority and pod.setdefault("priorityClassName", priority) != priority:
        warnings.append(f"priorityClassName {priority} is dropped: the pods have their own")
    _add_volumes(pod, spec.pop("volumes", None) or [], warnings)
    common.warn_of_scheduler(spec.pop("schedulerName", None), warnings)
    if spec.pop("policies", None):
        warnings.append("policies are dropped: a failure or an eviction restarts the whole gang")
    return ours


def _role(task: Json, default: str, warnings: list[str]) -> roles.Role:
    name, replicas = task.pop("name", default), take_number(task, "replicas", 0)
    if task.pop("dependsOn", None):
        warnings.append("dependsOn is dropped: all workers start together")
    role = roles.Role(name, replicas, task.pop("template"))
    leftovers.warn(task, f"tasks[{name}]", warnings, {"minAvailable": replicas})
    return role


def _identity(name: str, found: list[roles.Role], plugins: Json) -> identity.Identity:
    keys: dict[str, Json] = {key: {"value": name} for key in ("volcano.sh/job-name", _GROUP)}
    variables: dict[str, Json] = {}
    if len(found) == 1:
        keys["volcano.sh/task-index"] = identity.INDEX
        keys["volcano.sh/task-spec"] = {"value": found[0].name}
        if "env" in plugins:
            variables |= dict.fromkeys(("VC_TASK_INDEX", "VK_TASK_INDEX"), identity.INDEX)
    for role in found if plugins.keys() & {"svc", "pytorch"} else ():  # pytorch turns svc on
        prefix = f"VC_{role.name.upper().replace('-', '_')}"
        variables[f"{prefix}_NUM"] = {"value": str(role.replicas)}
        if role is found[0] and role.replicas == 1:
            variables[f"{prefix}_HOSTS"] = identity.FIRST_HOST
    names = [role.name for role in found]
    return identity.Identity(job=name, roles=names, keys=keys, variables=variables)


def _add_volumes(pod: Json, volumes: list[Json], warnings: list[str]) -> None:
    """Volcano mounts these in every container."""
    names: dict[str, str] = {}
    for volume in volumes:
        if not (claim := volume.get("volumeClaimName")):
            raise RefusalError(
                f"Volcano creates the claim for {volume['mountPath']}. Create it yourself, and "
                "name it in volumeClaimName"
            )
        if claim not in names:
            names[claim] = f"job-volume-{len(names)}"
            source = {"name": names[claim], "persistentVolumeClaim": {"claimName": claim}}
            pod.setdefault("volumes", []).append(source)
        for container in pod["containers"]:
            mount = {"name": names[claim], "mountPath": volume["mountPath"]}
            container.setdefault("volumeMounts", []).append(mount)
        used = {"mountPath": volume["mountPath"], "volumeClaimName": claim}
        leftovers.warn(volume, "volumes", warnings, used)
