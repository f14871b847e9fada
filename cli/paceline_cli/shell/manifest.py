"""The TrainingJob that holds a shell's devices."""

import inspect
from dataclasses import replace
from pathlib import Path

from paceline_cli.errors import CliError
from paceline_cli.shell import keeper
from paceline_cli.submit import manifests, project
from paceline_cli.submit.code import Code
from paceline_cli.submit.options import SubmitOptions
from paceline_cli.submit.plan import Plan
from paceline_core.contract import env

_KEPT_SECONDS = 600
_EMPTY = Code(trainer={"volumeMounts": []}, volumes=())


def plan(folder: Path | None, options: SubmitOptions, idle_seconds: float) -> Plan:
    if folder is not None and not folder.is_dir():
        raise CliError(f"--project takes a folder, and {folder} is none")
    if folder is not None and Path.home().resolve().is_relative_to(folder.resolve()):
        raise CliError(
            f"{folder.resolve()} holds your whole home folder. Name a project with --project, or "
            "pass --empty"
        )
    code = replace(
        _EMPTY if folder is None else project.read(folder, options, runs_entry=False),
        title="shell",
        shell=["python", "-I", "-c"],
        target=[inspect.getsource(keeper), str(idle_seconds)],
    )
    # A script that is tried in the shell must not speak for the job, which could then be moved.
    silent = f"{env.METRICS_PORT}=", f"{env.TERMINATION_LOG}="
    own = {"workers": 1, "retries": 0, "balance": False, "env": (*silent, *options.env)}
    own |= dict.fromkeys(("name", "min_workers", "after")) | {"discard_outputs": True}
    job = manifests.job(code, (), options.model_copy(update=own))
    spec = job["spec"]
    spec["runPolicy"]["ttlSecondsAfterFinished"] = _KEPT_SECONDS
    spec["template"]["spec"]["terminationGracePeriodSeconds"] = 5
    if options.gpus:
        spec["devices"] = spec.get("devices", {}) | {"prefer": "slowest"}
    return Plan([job], code.config_maps)
