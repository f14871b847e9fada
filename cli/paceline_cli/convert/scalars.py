"""Gives the values in a pod template the types that the API server wants, such as `1000` for a
quoted `runAsUser`. The official client's models say which those are."""

from typing import Any

from kubernetes.aio import client

from paceline_cli.convert.mistake import MistakeError, number

_QUANTITIES = ("limits", "requests", "overhead", "sizeLimit", "divisor")
"""The models call them text, but numbers are as good."""


def retype(holder: Any, kind: str = "V1PodTemplateSpec") -> None:
    """In place. A field that the models lack is left alone: the cluster may be newer."""
    if isinstance(holder, dict) and (model := getattr(client, kind, None)):
        kinds = {model.attribute_map[name]: each for name, each in model.openapi_types.items()}
        for key in [key for key in holder if key in kinds and key not in _QUANTITIES]:
            holder[key] = _as(kinds[key], holder[key], holder, key)


def _as(kind: str, value: Any, holder: Any, key: str) -> Any:
    if value is None:
        return None
    if kind.startswith("List[") and isinstance(value, list):
        return [_as(kind.removeprefix("List[")[:-1], item, holder, key) for item in value]
    if kind == "Dict[str, str]" and isinstance(value, dict):
        return {name: _as("str", item, value, name) for name, item in value.items()}
    if kind == "int" and type(value) is not int:
        return number(value, holder, key)
    if kind == "bool" and not isinstance(value, bool):
        if str(value).lower() not in ("true", "false"):
            raise MistakeError(holder, key, f"must be true or false, not {value!r}")
        return str(value).lower() == "true"
    if kind == "str" and not isinstance(value, str):
        # YAML has already lost how it was spelt, as in 010, 1.10 or `on`.
        raise MistakeError(holder, key, f"must be text; put quotes around what reads as {value!r}")
    retype(value, kind)
    return value
