"""The reference page of the resources, from their schemas. `make generate` writes it out."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from paceline_core.api.crd import DEFINITIONS

_BOUNDS = {"minimum": "from", "maximum": "up to", "maxItems": "at most", "default": "default"}


def render() -> str:
    lines = [
        "<!-- Generated from paceline_core.api by `make generate`. Do not edit. -->",
        "# Reference",
        "",
        "[TrainingJob](trainingjob.md) and [Teams](teams.md) explain how the fields work together.",
    ]
    for definition in DEFINITIONS.values():
        spec = definition()["spec"]
        for name, schema in spec["versions"][0]["schema"]["openAPIV3Schema"]["properties"].items():
            heading = f"## {spec['names']['kind']}: {name}"
            lines += [
                "",
                heading,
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
