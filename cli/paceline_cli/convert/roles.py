"""Makes one gang of a job's roles, such as a master and workers, which must do the same work."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paceline_cli.convert import common, identity, launch, leftovers
from paceline_cli.convert.identity import Identity
from paceline_cli.convert.mistake import RefusalError
from paceline_core.pods import Json

_WHAT_RUNS = ("image", "command", "args", "workingDir")


class Role(NamedTuple):
    name: str
    replicas: int
    template: Json


def merge(
    roles: Sequence[Role],
    old: Identity,
    warnings: list[str],
    *,
    container: str | None = None,
    resizes: bool = False,
) -> Json:
    """`workers` and `template`, which is the last role's. The first role holds the first worker."""
    if not (roles := [role for role in roles if role.replicas]):
        raise RefusalError("it has no replicas")
    workers, last = sum(role.replicas for role in roles), roles[-1]
    template, flags = _adapt(last, old, container, workers, warnings)
    for role in roles[:-1]:
        other, _ = _adapt(role, old, container, workers, warnings)
        if what := _difference(other["spec"], template["spec"]):
            raise RefusalError(
                f"{role.name} and {last.name} differ in {what}, and all workers of a TrainingJob "
                "are alike. Give them one template, and let the script tell them apart by RANK"
            )
        if other != template:
            lost = ", ".join(leftovers.differences(other, template, role.name))
            warnings.append(
                f"{role.name}'s template differs, and all pods get {last.name}'s"
                + f". Dropped: {lost}" * bool(lost)
            )
    _check_shape(flags, template["spec"]["containers"][0], workers, resizes=resizes)
    each = flags.values.get("--nproc-per-node", "")
    processes = {"processesPerWorker": int(each)} if each.isdecimal() else {}
    return {"workers": workers, **processes, "template": template}


def set_processes(ours: Json, count: int, setting: str, warnings: list[str]) -> None:
    if ours.setdefault("processesPerWorker", count) != count:
        warnings.append(f"{setting} is dropped: torchrun's own --nproc-per-node overrides it")


def _adapt(
    role: Role, old: Identity, container: str | None, workers: int, warnings: list[str]
) -> tuple[Json, launch.Flags]:
    template, trainer = common.template(role.template, container, warnings)
    flags = launch.strip(trainer)
    identity.drop_reserved(trainer, workers, warnings)
    warnings += [
        f"torchrun's {flag} is dropped: Paceline sets up the rendezvous" for flag in flags.dropped
    ]
    identity.carry_over(template, trainer, old)
    return template, flags


def _difference(pod: Json, kept: Json) -> str | None:
    """What `pod` does or has that would be lost."""
    trainer, ours = pod["containers"][0], kept["containers"][0]
    if keys := [key for key in _WHAT_RUNS if (trainer.get(key) or None) != (ours.get(key) or None)]:
        return f"their {' and '.join(keys)}"
    for key, what in (
        ("env", "variable"),
        ("volumeMounts", "volume mount"),
        ("envFrom", "envFrom"),
    ):
        if lost := [each for each in trainer.get(key, ()) if each not in ours.get(key, ())]:
            return f"the {what} {lost[0].get('name', '')}".strip()
    if lost := [each for each in pod.get("volumes") or () if each not in kept.get("volumes", ())]:
        return f"the volume {lost[0]['name']}"
    return None


def _check_shape(flags: launch.Flags, trainer: Json, workers: int, *, resizes: bool) -> None:
    if workers > 1 and ("--standalone" in flags.values or flags.values.get("--nnodes") == "1"):
        raise RefusalError(
            f"torchrun is told that there is one node, so each of the {workers} pods trains alone. "
            "Take that flag out to train together, or make a job of each pod"
        )
    text = identity.text_of(trainer) if flags.hidden else ""
    for found in re.finditer(r"--(?:nnodes|num[-_]machines|num[-_]nodes)[=\s]+([\d:]+)", text):
        if resizes or found[1] != str(workers):
            size = "a size that may change" if resizes else f"{workers} workers"
            raise RefusalError(
                f"its command has {' '.join(found[0].split())}, and the job has {size}. Take the "
                "flag out, or give it $(WORLD_SIZE)"
            )
