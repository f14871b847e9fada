"""Turns the models into CustomResourceDefinitions. `make generate` writes them out."""

import re
import sys
from typing import Any

import yaml
from pydantic import BaseModel

from paceline_core.api import GROUP, KIND, PLURAL, VERSION, team_quota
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
_TEAM_COLUMNS = [
    ("Used", "integer", ".status.used"),
    ("Borrowed", "integer", ".status.borrowed"),
    ("Waiting", "integer", ".status.waiting"),
    ("Valid", "string", f'.status.conditions[?(@.type=="{team_quota.VALID}")].status'),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def training_job() -> dict[str, Any]:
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
    scale = {"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.active"}
    version = _version(schema, _COLUMNS, scale=scale)
    return _definition(KIND, PLURAL, "tj", "Namespaced", version)


def team() -> dict[str, Any]:
    schema = {
        "description": "The GPUs that a team is promised, and the most that it may hold.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": {**_schema(team_quota.TeamQuotaSpec), "description": "What it is promised."},
            "status": {**_schema(team_quota.TeamQuotaStatus), "description": "What it holds."},
        },
    }
    version = _version(schema, _TEAM_COLUMNS)
    return _definition(team_quota.KIND, team_quota.PLURAL, "tq", "Cluster", version)


DEFINITIONS = {PLURAL: training_job, team_quota.PLURAL: team}


def render(plural: str) -> str:
    header = "# Generated from paceline_core.api by `make generate`. Do not edit.\n"
    return header + yaml.safe_dump(DEFINITIONS[plural](), sort_keys=False, width=100)


def _version(
    schema: dict[str, Any], columns: list[tuple[str, str, str]], **subresources: Any
) -> dict[str, Any]:
    return {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in columns
        ],
        "subresources": {"status": {}, **subresources},
        "schema": {"openAPIV3Schema": schema},
    }


def _definition(
    kind: str, plural: str, short: str, scope: str, version: dict[str, Any]
) -> dict[str, Any]:
    names = {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes all of its objects, so `helm uninstall` must leave it.
        "metadata": {
            "name": f"{plural}.{GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {"group": GROUP, "scope": scope, "names": names, "versions": [version]},
    }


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
    sys.stdout.write(render(sys.argv[1]))
