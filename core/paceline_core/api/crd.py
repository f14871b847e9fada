"""Turns the models into a CustomResourceDefinition. `make generate` writes it out."""

import re
import sys
from typing import Any

import yaml
from pydantic import BaseModel

from paceline_core.api import GROUP, KIND, PLURAL, VERSION
from paceline_core.api.base import rules
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.api.status import TrainingJobStatus

MAX_NAME_LENGTH = 63
NAME_TOO_LONG = f"metadata.name must have at most {MAX_NAME_LENGTH} characters: it labels the pods"
_COLUMNS = [
    ("State", "string", ".status.state"),
    ("Workers", "integer", ".spec.workers"),
    ("Active", "integer", ".status.active"),
    ("Progress", "string", ".status.progress.done"),
    ("Attempt", "integer", ".status.attempt.number"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def definition() -> dict[str, Any]:
    schema = {
        "description": "A gang of pods that train one model together.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": {**_schema(TrainingJobSpec), "description": "What to run."},
            "status": {**_schema(TrainingJobStatus), "description": "How it is going."},
        },
        **rules((f"size(self.metadata.name) <= {MAX_NAME_LENGTH}", NAME_TOO_LONG)),
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS
        ],
        "subresources": {
            "status": {},
            "scale": {"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.active"},
        },
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes every job, so `helm uninstall` must leave it.
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": KIND,
                "plural": PLURAL,
                "singular": KIND.lower(),
                "shortNames": ["tj"],
            },
            "versions": [version],
        },
    }


def render() -> str:
    header = "# Generated from paceline_core.api by `make generate`. Do not edit.\n"
    return header + yaml.safe_dump(definition(), sort_keys=False, width=100)


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs"))


def _structural(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Kubernetes takes a subset of OpenAPI 3.0: no references, no unions, no null type."""
    schema = dict(schema)
    if "anyOf" in schema:
        (only,) = (option for option in schema.pop("anyOf") if option != {"type": "null"})
        schema = {**only, **schema}
    if "$ref" in schema:
        schema = {**definitions[schema.pop("$ref").rpartition("/")[2]], **schema}
    schema.pop("title", None)
    if schema.get("default", "") is None:
        del schema["default"]
    elif isinstance(schema.get("default"), dict):
        schema["default"] = {}  # the API server then fills in each field's own
    if "description" in schema:
        schema["description"] = re.sub(r"\s+", " ", schema["description"])
    if "exclusiveMinimum" in schema:
        schema.update(minimum=schema["exclusiveMinimum"], exclusiveMinimum=True)
    if schema.get("additionalProperties") is True:
        schema["x-kubernetes-preserve-unknown-fields"] = schema.pop("additionalProperties")
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        fields = schema["properties"].items()
        schema["properties"] = {name: _structural(field, definitions) for name, field in fields}
    return schema


if __name__ == "__main__":
    sys.stdout.write(render())
