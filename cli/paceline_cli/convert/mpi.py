"""Kubeflow's MPIJob."""

import re
import shlex

from paceline_cli.convert import common, identity, leftovers, mpirun
from paceline_cli.convert.mistake import take_number
from paceline_core.pods import Json

_SSH = ("sshAuthMountPath", "mpiImplementation", "launcherCreationPolicy")
_ONLY_SSHD = re.compile(r"(\S*sshd\b[-\w/. ]*|-De\b[-\w/. ]*)?")


def convert(source: common.Source) -> Json:
    spec, warnings = source.spec, source.warnings
    replicas = spec.pop("mpiReplicaSpecs")
    launcher, worker = replicas.pop("Launcher"), replicas.pop("Worker")
    template, trainer = common.template(worker.pop("template"), None, warnings)
    common.warn_of_restarts(worker.pop("restartPolicy", None), warnings)
    workers = take_number(worker, "replicas", 1) + bool(spec.pop("runLauncherAsWorker", None))
    slots = take_number(spec, "slotsPerWorker", 1)
    details = _drop_sshd(trainer)
    mpirun.move(launcher["template"]["spec"]["containers"][0], trainer, workers * slots, details)
    lost = [*(key for key in _SSH if spec.pop(key, None)), *_lost_with(launcher, template)]
    warnings.append(
        "there is no launcher pod and no sshd: the Launcher's command runs in the Worker's image, "
        "which needs python3 and mpiexec" + f". Dropped with them: {', '.join(lost)}" * bool(lost)
    )
    warnings += details
    leftovers.warn(worker, "Worker", warnings)
    leftovers.warn(replicas, "mpiReplicaSpecs", warnings)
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


def _drop_sshd(trainer: Json) -> list[str]:
    warnings = []
    command = shlex.join(word for key in ("command", "args") for word in trainer.pop(key, ()))
    if not _ONLY_SSHD.fullmatch(command):
        warnings.append(f"the Worker's own command is dropped: {command}")
    for probe in ("readinessProbe", "livenessProbe", "startupProbe"):
        if trainer.pop(probe, None):
            warnings.append(f"the Worker's {probe} is dropped, as it would wait for sshd")
    return warnings


def _lost_with(launcher: Json, template: Json) -> list[str]:
    """What the Launcher had, and the workers do not."""
    launcher["template"]["spec"]["containers"][0]["name"] = template["spec"]["containers"][0][
        "name"
    ]
    pod = leftovers.differences(launcher.pop("template"), template, "Launcher")
    return [*pod, *leftovers.differences(launcher, {"replicas": 1}, "Launcher")]
