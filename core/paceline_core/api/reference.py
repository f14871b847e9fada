"""The reference page of the TrainingJob, from its schema. `make generate` writes it out."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from paceline_core.api.crd import definition

_BOUNDS = {"minimum": "from", "maximum": "up to", "maxItems": "at most", "default": "default"}


def render() -> str:
    (version,) = definition()["spec"]["versions"]
    lines = [
        "<!-- Generated from paceline_core.api by `make generate`. Do not edit. -->",
        "# TrainingJob reference",
        "",
        "[TrainingJob](trainingjob.md) explains how the fields work together.",
    ]
    for name, schema in version["schema"]["openAPIV3Schema"]["properties"].items():
        lines += [
            "",
            f"## {name}",
            "",
            "| Field | Takes | Meaning |",
            "|---|---|---|",
            *_rows(schema),
        ]
    return "\n".join(lines) + "\n"


def _rows(schema: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        takes = [" or ".join(field.get("enum", ())) or field.get("type", "quantity")]
        takes += ["required"] if name in schema.get("required", ()) else []
        for key, words in _BOUNDS.items():
            if field.get(key, {}) != {}:
                above = key == "minimum" and field.get("exclusiveMinimum")
                takes.append(f"{'above' if above else words} {json.dumps(field[key])}")
        yield f"| `{prefix}{name}` | {', '.join(takes)} | {field['description']} |"
        inner, mark = (field["items"], "[]") if "items" in field else (field, "")
        yield from _rows(inner, f"{prefix}{name}{mark}.")


if __name__ == "__main__":
    sys.stdout.write(render())
