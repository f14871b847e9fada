"""Reads the objects in a YAML or JSON file, and remembers the line of each field."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from paceline_cli.errors import CliError

STANDARD_INPUT = Path("-")
MAX_BYTES = 3 << 20
"""What the API server takes in one request."""
_MAX_VALUES = 200_000


class Fields(dict[str, Any]):
    """A mapping as it was written. Its deep copies know their lines too."""

    line = 0
    lines: dict[str, int]


class _Loader(yaml.SafeLoader):
    """As kubectl reads YAML: a date stays text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read(path: Path) -> list[Any]:
    """A `List`, as `kubectl get` prints one, gives its items."""
    name = name_of(path)
    parsed = _parse(name, _bytes_of(path))
    if _too_large([value for value, _ in parsed]):
        raise CliError(f"{name}: its anchors expand to more than {_MAX_VALUES} values")
    try:
        found = [_with_lines(value, node) for value, node in parsed]
    except RecursionError:
        raise CliError(f"{name}: its fields are nested too deeply") from None
    objects: list[Any] = []
    for each in filter(lambda each: isinstance(each, dict), found):
        listed = str(each.get("kind")).endswith("List") and isinstance(each.get("items"), list)
        objects += each["items"] if listed else [each]
    return [each for each in objects if isinstance(each, dict)]


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def locate(root: Any, field: str) -> str:
    """`, line N` for a field such as `spec.a[0].b`, or for the nearest one around it."""
    line = getattr(root, "line", 0)
    for step in re.findall(r"[^.\[\]]+", field):
        if isinstance(root, list) and step.isdecimal() and int(step) < len(root):
            root = root[int(step)]
            line = getattr(root, "line", line)
        elif isinstance(root, dict):
            line = getattr(root, "lines", {}).get(step, line)
            root = root.get(step)
    return f", line {line}" if line else ""


def _bytes_of(path: Path) -> bytes:
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CliError(f"cannot read {name_of(path)}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise CliError(f"{name_of(path)} is larger than {MAX_BYTES >> 20} MiB")
    return data


def _parse(name: str, data: bytes) -> list[tuple[Any, yaml.Node | None]]:
    with suppress(ValueError, RecursionError):
        value, node = json.loads(data), None
        with suppress(yaml.YAMLError):  # only for the lines; YAML forbids JSON's tabs
            node = yaml.compose(data.replace(b"\t", b" "), _Loader)
        return [(value, node)]
    try:
        nodes = yaml.compose_all(data, _Loader)
        return [(_Loader("").construct_document(node), node) for node in nodes]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CliError(f"{name}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise CliError(f"{name}: not UTF-8 text, at byte {error.position}") from None
    except (ValueError, RecursionError) as error:
        raise CliError(f"{name}: not valid YAML: {error}") from None


def _too_large(value: Any) -> bool:
    pending = [value]
    for _ in range(_MAX_VALUES):
        if not pending:
            return False
        if isinstance(each := pending.pop(), dict | list):
            pending.extend(each.values() if isinstance(each, dict) else each)
    return True


def _with_lines(value: Any, node: yaml.Node | None) -> Any:
    """A copy, so that a change to one use of an anchor leaves the others alone."""
    if isinstance(value, list):
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [None] * len(value)
        return [_with_lines(*pair) for pair in zip(value, nodes, strict=True)]
    if not isinstance(value, dict):
        return value
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    below = {str(key.value): child for key, child in pairs}
    fields = Fields({key: _with_lines(item, below.get(str(key))) for key, item in value.items()})
    fields.line = node.start_mark.line + 1 if node else 0
    fields.lines = {str(key.value): key.start_mark.line + 1 for key, _ in pairs}
    return fields
