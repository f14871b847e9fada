"""Reads a TrainingJob from a file, and refuses what a cluster would refuse."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline_cli import documents
from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.api.base import Model, explain
from paceline_core.api.crd import MAX_NAME_LENGTH, NAME_TOO_LONG
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.pods import Json

_MAX_MISTAKES = 10
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


@dataclass(frozen=True)
class JobFile:
    name: str
    spec: TrainingJobSpec


def load(path: Path) -> JobFile:
    """The file may hold other objects too, such as the job's claim."""
    objects, source = documents.read(path), documents.name_of(path)
    jobs = [each for each in objects if each.get("kind") == KIND]
    if len(jobs) != 1:
        kinds = [each.get("kind") for each in objects]
        found = ", ".join(repr(kind) for kind in kinds[:5] if isinstance(kind, str)) or "none"
        raise CliError(f"{source} must hold one object with `kind: {KIND}`; its kinds are: {found}")
    return check(jobs[0], source)


def check(job: Json, source: str) -> JobFile:
    def refusal(*mistakes: str) -> CliError:
        """Each mistake starts with its field."""
        lines = (f"{source}{documents.locate(job, re.split(':? ', m)[0])}: {m}" for m in mistakes)
        return CliError("\n".join(lines))

    if job.get("apiVersion") != API_VERSION:
        raise refusal(f"apiVersion must be {API_VERSION}")
    fields = job["metadata"] if isinstance(job.get("metadata"), dict) else {}
    name = fields.get("name") or str(fields.get("generateName", "")).rstrip("-")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise refusal("metadata.name must be lower-case letters, digits, `-` and `.`")
    if len(name) > MAX_NAME_LENGTH:
        raise refusal(NAME_TOO_LONG)
    try:
        spec = TrainingJobSpec.model_validate(job.get("spec"))
    except ValidationError as error:
        raise refusal(*explain(error, "spec")[:_MAX_MISTAKES]) from None
    if unknown := _unknown_fields(job["spec"], spec, "spec"):
        raise refusal(*unknown[:_MAX_MISTAKES])
    return JobFile(name, spec)


def _unknown_fields(written: Any, model: Model, path: str) -> list[str]:
    """The models ignore these, so that an older operator can read a newer job."""
    if model.model_config.get("extra") == "allow":
        return []
    known = {field.alias: name for name, field in type(model).model_fields.items()}
    found = []
    for key, value in written.items():
        if key not in known:
            found.append(
                f"{path}.{key}: unknown field; expected one of {', '.join(map(str, known))}"
            )
        elif isinstance(inner := getattr(model, known[key]), Model) and value:
            found += _unknown_fields(value, inner, f"{path}.{key}")
    return found
