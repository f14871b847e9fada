"""Names the kind of work that a job does, so that the scheduler can recall its earlier runs."""

import posixpath
import re
from itertools import pairwise

from paceline_core import pods
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.pods import Json
from paceline_operator.model.job import digest

_LAUNCHERS = ("paceline", "torch.distributed.run", "torch.distributed.launch")


def name(spec: TrainingJobSpec) -> str:
    """The same for jobs that run the same code, with the same arguments and resources."""
    if spec.workload and spec.workload.name:
        return spec.workload.name
    trainer, template = spec.template.spec.trainer, spec.template.to_json()
    # Stored under this digest: what is added must leave it unchanged for most jobs.
    what_runs = trainer.model_dump(include={"image", "command", "args", "resources"})
    sources = _sources(template, trainer.words)
    return digest([what_runs, sources] if sources else what_runs)


def script(spec: TrainingJobSpec) -> str | None:
    """The same for jobs that start a script of one name in one image, whatever follows that name.

    None if the user names the workload, or the command shows no script.
    """
    trainer = spec.template.spec.trainer
    words = " ".join(trainer.words).split()
    modules = (word for flag, word in pairwise(words) if flag == "-m" and word not in _LAUNCHERS)
    first = next((word for word in words if word.endswith(".py")), None) or next(modules, None)
    first = first or next(
        (word for word in reversed(trainer.words[:3]) if word.endswith(".sh")), None
    )
    if not first or (spec.workload and spec.workload.name):
        return None
    return digest([trainer.image, trainer.to_json().get("workingDir"), first])


def balances(spec: TrainingJobSpec) -> bool:
    if spec.workload and spec.workload.balances is not None:
        return spec.workload.balances
    return ("-m", "paceline") in pairwise(" ".join(spec.template.spec.trainer.words).split())


def _sources(template: Json, words: list[str]) -> list[object]:
    """What else decides which script the command runs."""
    trainer = pods.trainer_of(template["spec"])
    folder = trainer.get("workingDir", "")
    named = set(re.findall(r"\$[({]?(\w+)", " ".join(words)))
    variables = [each for each in trainer.get("env", ()) if each["name"] in named]
    text = " ".join([*words, *(each.get("value", "") for each in variables)])
    mounts = [each for each in _dicts(trainer.get("volumeMounts")) if _is_used(each, text, folder)]
    volumes = [
        [volume]
        for volume in _dicts(template["spec"].get("volumes"))
        if any(mount.get("name") == volume.get("name") for mount in mounts)
    ]
    return [*filter(None, [folder]), *variables, *mounts, *volumes]


def _is_used(mount: Json, text: str, folder: object) -> bool:
    """Whether the command runs in it, or names a script in it. Data and outputs do not count."""
    root = posixpath.normpath(str(mount.get("mountPath")))
    scripts = re.findall(r"\S+\.(?:py|sh)\b", text)
    return any(f"{path}/".startswith(f"{root}/") for path in (folder, *scripts))


def _dicts(listed: object) -> list[Json]:
    """The schema lets these parts of a template through unchecked."""
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
