"""Reads a TrainingJob from a file, and refuses what a cluster would refuse."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, KIND
from paceline_core.api.base import Model, explain
from paceline_core.api.crd import MAX_NAME_LENGTH, NAME_TOO_LONG
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.pods import Json

MAX_BYTES = 3 << 20
"""What the API server takes in one request."""
_MAX_VALUES, _MAX_MISTAKES = 200_000, 10
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


@dataclass(frozen=True)
class JobFile:
    name: str
    spec: TrainingJobSpec


class _Loader(yaml.SafeLoader):
    """As kubectl reads YAML: a date stays text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load(path: Path) -> JobFile:
    """The file may hold other objects too, such as the job's claim."""
    objects = [each for each in documents(path) if isinstance(each, dict)]
    jobs = [each for each in objects if each.get("kind") == KIND]
    if len(jobs) != 1:
        kinds = [each.get("kind") for each in objects]
        found = ", ".join(repr(kind) for kind in kinds[:5] if isinstance(kind, str)) or "none"
        raise CliError(f"{path} must hold one object with `kind: {KIND}`; its kinds are: {found}")
    return check(jobs[0], str(path), lambda mistake: _line_of(mistake, path))


def check(job: Json, source: str, locate: Callable[[str], str] = lambda _: "") -> JobFile:
    if job.get("apiVersion") != API_VERSION:
        raise CliError(f"{source}: apiVersion must be {API_VERSION}")
    name = _name(source, job.get("metadata"))
    try:
        spec = TrainingJobSpec.model_validate(job.get("spec"))
    except ValidationError as error:
        mistakes = explain(error, "spec")
    else:
        if not (mistakes := _unknown_fields(job["spec"], spec, "spec")):
            return JobFile(name, spec)
    raise CliError("\n".join(f"{source}{locate(m)}: {m}" for m in mistakes[:_MAX_MISTAKES]))


def documents(path: Path) -> list[Any]:
    found = _documents(path)
    if _too_large(found):
        raise CliError(f"{path}: its anchors expand to more than {_MAX_VALUES} values")
    return found


def _line_of(mistake: str, path: Path) -> str:
    """Where the field is that a mistake starts with, or else the nearest one around it."""
    try:
        roots = [n for n in yaml.compose_all(path.read_bytes()) if isinstance(n, yaml.MappingNode)]
        node: Any = next(n for n in roots if any(value.value == KIND for _, value in n.value))
    except (yaml.YAMLError, OSError, StopIteration):
        return ""
    line = node.start_mark.line
    for step in re.findall(r"[^.\[\]]+", mistake.partition(": ")[0]):
        if isinstance(node, yaml.SequenceNode):
            children = {str(n): (item, item) for n, item in enumerate(node.value)}
        else:
            pairs = node.value if isinstance(node, yaml.MappingNode) else ()
            children = {str(key.value): (key, value) for key, value in pairs}
        if step not in children:
            break
        key, node = children[step]
        line = key.start_mark.line
    return f", line {line + 1}"


def _documents(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CliError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise CliError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    try:
        return [json.loads(data)]  # JSON may be indented with tabs, which YAML forbids
    except (ValueError, RecursionError):
        pass
    try:
        return list(yaml.load_all(data, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CliError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise CliError(f"{path}: not UTF-8 text, at byte {error.position}") from None
    except (ValueError, RecursionError) as error:
        raise CliError(f"{path}: not valid YAML: {error}") from None


def _too_large(value: Any) -> bool:
    pending = [value]
    for _ in range(_MAX_VALUES):
        if not pending:
            return False
        if isinstance(each := pending.pop(), dict | list):
            pending.extend(each.values() if isinstance(each, dict) else each)
    return True


def _name(path: str, metadata: Any) -> str:
    fields = metadata if isinstance(metadata, dict) else {}
    name = fields.get("name") or str(fields.get("generateName", "")).rstrip("-")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise CliError(f"{path}: metadata.name must be lower-case letters, digits, `-` and `.`")
    if len(name) > MAX_NAME_LENGTH:
        raise CliError(f"{path}: {NAME_TOO_LONG}")
    return name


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
