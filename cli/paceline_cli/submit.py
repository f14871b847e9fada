"""A TrainingJob from a local script. The files travel in the pod's annotations, so the job is one
object, and deleting it leaves nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline_cli import jobfile
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.contract import gang
from paceline_core.pods import Json

MAX_BYTES = 200 << 10
"""Kubernetes allows an object 256 KiB of annotations."""
_FOLDER = "/paceline/script"


@dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    image: str
    name: str | None = None
    workers: int = 1
    gpus: int = 0
    cpu: str | None = None
    memory: str | None = None
    checkpoint: str | None = None
    env: Sequence[str] = ()


def manifest(files: Sequence[Path], arguments: Sequence[str], options: SubmitOptions) -> Json:
    """The first file is the script."""
    notes = {f"script.paceline.dev/file-{n}": text for n, text in enumerate(_read(files))}
    items = [
        {"path": file.name, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
        for file, key in zip(files, notes, strict=True)
    ]
    words = ["torchrun" if options.gpus > 1 else "python", f"{_FOLDER}/{files[0].name}", *arguments]
    requests = {"cpu": options.cpu, "memory": options.memory}
    resources = {
        "requests": {name: amount for name, amount in requests.items() if amount},
        "limits": {gang.GPU_RESOURCE: options.gpus} if options.gpus else {},
    }
    trainer = {
        "name": gang.TRAINER,
        "image": options.image,
        "command": [_literal(word) for word in words],
        "env": [_variable(text) for text in ("PYTHONUNBUFFERED=1", *options.env)],
        "resources": {kind: amounts for kind, amounts in resources.items() if amounts},
        "volumeMounts": [{"name": "script", "mountPath": _FOLDER}],
    }
    volumes = [{"name": "script", "downwardAPI": {"items": items}}]
    spec: Json = {
        "workers": options.workers,
        **({"checkpoint": {"claimName": options.checkpoint}} if options.checkpoint else {}),
        "template": {
            "spec": {"containers": [trainer], "volumes": volumes},
            "metadata": {"annotations": notes},
        },
    }
    stem = re.sub(r"[^a-z0-9]+", "-", files[0].stem.lower())[:50].strip("-") or "job"
    metadata = {"name": options.name} if options.name else {"generateName": f"{stem}-"}
    job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    jobfile.check(job, "the job")
    return job


def _read(files: Sequence[Path]) -> list[str]:
    if len({file.name for file in files}) < len(files):
        raise CliError("the files land in one folder, so their names must differ")
    texts, room = [], MAX_BYTES
    for file in files:
        try:
            with file.open("rb") as stream:
                data = stream.read(room + 1)
        except OSError as error:
            raise CliError(f"cannot read {file}: {error.strerror}") from None
        if (room := room - len(data)) < 0:
            raise CliError(
                f"with {file} the files pass {MAX_BYTES >> 10} KiB; put them in the image"
            )
        try:
            texts.append(data.decode())
        except UnicodeDecodeError:
            raise CliError(f"{file} is not UTF-8 text; put it in the image or on a claim") from None
    return texts


def _variable(text: str) -> Json:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise CliError(f"--env takes NAME=VALUE, not {text!r}")
    return {"name": name, "value": _literal(value)}


def _literal(text: str) -> str:
    """Or the kubelet would expand `$(NAME)` in it."""
    return text.replace("$", "$$")
