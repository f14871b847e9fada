"""What the API's models have in common."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.alias_generators import to_camel


class Model(BaseModel):
    """camelCase on the wire. A field's docstring is what `kubectl explain` shows."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _yes_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads a bare `yes` or `on` as true, which would pass for 1."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("true or false makes no sense here")
        return value

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def rules(*pairs: tuple[str, str]) -> dict[str, Any]:
    """CEL rules and their messages, for the API server to check at `kubectl apply`."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in pairs]}


def explain(error: ValidationError, *root: str) -> list[str]:
    """One line for each mistake, starting with the field's path."""
    lines = []
    for mistake in error.errors():
        parts = (f"[{p}]" if isinstance(p, int) else f".{p}" for p in (*root, *mistake["loc"]))
        path = "".join(parts).lstrip(".")
        lines.append(f"{path}: {mistake['msg'].removeprefix('Value error, ')}")
    return lines
