"""Kubeflow's MPIJob."""

from paceline_cli.convert import common, identity, scalars
from paceline_cli.convert.mistake import MistakeError, take_number
from paceline_core.pods import Json

# How many values follow each of mpiexec's flags, where that is not one.
_ARITY = {"mca": 2, "gmca": 2, "prtemca": 2, "genv": 2, "env": 2} | dict.fromkeys(
    [
        *("allow-run-as-root", "oversubscribe", "tag-output", "display-map", "report-bindings"),
        *("verbose", "v", "q", "l", "prepend-rank", "genvall", "envall", "use-hwthread-cpus"),
    ],
    0,
)
_AS_PACELINE_DOES = {("allow-run-as-root",), ("bind-to", "none"), ("map-by", "slot")}
_SSH = ("sshAuthMountPath", "mpiImplementation", "launcherCreationPolicy", "runLauncherAsWorker")


def convert(source: common.Source) -> Json:
    spec, warnings = source.spec, source.warnings
    replicas = spec.pop("mpiReplicaSpecs")
    launcher = replicas["Launcher"]["template"]["spec"]["containers"][0]
    template, trainer = common.template(replicas["Worker"]["template"], None, warnings)
    common.warn_of_restarts(replicas["Worker"].get("restartPolicy"), warnings)
    workers = take_number(replicas["Worker"], "replicas", 1)
    workers += bool(spec.get("runLauncherAsWorker"))
    slots = take_number(spec, "slotsPerWorker", 1)
    for key in _SSH:
        spec.pop(key, None)
    warnings.append(
        "there is no launcher pod and no sshd: the Launcher's command runs in the Worker's image, "
        "which needs python3 and mpiexec. The rest of the Launcher is dropped"
    )
    trainer.pop("args", None)
    for probe in ("readinessProbe", "livenessProbe", "startupProbe"):
        if trainer.pop(probe, None):
            warnings.append(f"the Worker's {probe} is dropped, as it would wait for sshd")
    _move_command(launcher, trainer, workers * slots, warnings)
    identity.drop_reserved(trainer, workers, warnings)
    keys = {"training.kubeflow.org/job-name": {"value": source.name}}
    old = identity.Identity(job=source.name, roles=["worker"], keys=keys)
    identity.carry_over(template, trainer, old)
    return {
        "workers": workers,
        "launcher": "mpi",
        "processesPerWorker": slots,
        "template": template,
    }


def _move_command(launcher: Json, trainer: Json, ranks: int, warnings: list[str]) -> None:
    """What followed mpirun becomes the trainer's command, and its flags variables."""
    scalars.retype(launcher, "V1Container")
    words = [word for key in ("command", "args") for word in launcher.get(key) or ()]
    if not words or words.pop(0).rpartition("/")[2] not in ("mpirun", "mpiexec"):
        raise MistakeError(launcher, "command", "of the Launcher must start with mpirun or mpiexec")
    variables = {each["name"]: each for each in trainer.get("env", ())}
    passed = {each["name"]: each for each in launcher.get("env") or ()}
    while words[0].startswith("-"):
        flag = words.pop(0).lstrip("-")
        values = [words.pop(0) for _ in range(_ARITY.get(flag, 1))]
        if variable := _variable(flag, values):
            variables[variable["name"]] = variable
        elif flag == "x":
            variables |= {name: passed[name] for name in values if name in passed}
        elif flag in ("n", "np"):
            if values != [str(ranks)]:
                warnings.append(f"-{flag} {values[0]} is dropped: all {ranks} slots run")
        elif (flag, *values) not in _AS_PACELINE_DOES:
            warnings.append(f"mpiexec's -{' '.join([flag, *values])} is dropped")
    warnings += [f"the Launcher's variable {n} is dropped" for n in passed if n not in variables]
    trainer["command"] = words
    if variables:
        trainer["env"] = list(variables.values())


def _variable(flag: str, values: list[str]) -> Json | None:
    if flag in ("mca", "gmca"):
        return {"name": f"OMPI_MCA_{values[0]}", "value": values[1]}
    if flag in ("genv", "env"):
        return {"name": values[0], "value": values[1]}
    if flag == "x" and "=" in values[0]:
        return dict(zip(("name", "value"), values[0].split("=", 1), strict=True))
    return None
