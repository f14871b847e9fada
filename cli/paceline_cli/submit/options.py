"""What the flags of `paceline submit` ask for, over the defaults in a project's file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from paceline_cli.errors import CliError
from paceline_core.api.base import explain
from paceline_core.contract import gang

DEFAULTS_FILE = "paceline.toml"


class SubmitOptions(BaseModel):
    """Each is named as its flag is."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    image: str = ""
    entry: str | None = None
    requirements: str | None = None
    include: tuple[str, ...] = ()
    balance: bool = False
    name: str | None = None
    workers: StrictInt = 1
    min_workers: StrictInt | None = None
    retries: StrictInt | None = None
    time: str | None = None
    gpus: StrictInt = Field(0, ge=0)
    gpu_resource: str = gang.GPU_RESOURCE
    gpu_model: str | None = None
    min_gpu_memory: str | None = None
    min_compute_capability: str | None = None
    mix: Literal["auto", "always", "never"] | None = None
    cpu: str | None = None
    memory: str | None = None
    checkpoint: str | None = None
    discard_outputs: bool = False
    output_size: str | None = None
    after: str | None = None
    env: tuple[str, ...] = ()
    secret: tuple[str, ...] = ()
    volume: tuple[str, ...] = ()
    fs_group: StrictInt | None = Field(None, ge=0)
    tolerate: tuple[str, ...] = ()
    node_selector: tuple[str, ...] = ()
    runtime_class: str | None = None
    pull_secret: str | None = None
    priority: str | None = None
    queue: str | None = None


def with_defaults(source: Path, flags: Mapping[str, Any]) -> SubmitOptions:
    """A flag that is given replaces the file's value, also where that is a list."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    try:
        options = SubmitOptions(**(_defaults(source / DEFAULTS_FILE).model_dump() | given))
    except ValidationError as error:
        raise CliError("\n".join(f"--{line}" for line in explain(error))) from None
    if not options.image:
        raise CliError("say which image to run in, with --image. It needs Python and PyTorch")
    return options


def _defaults(file: Path) -> SubmitOptions:
    if not file.is_file():
        return SubmitOptions()
    try:
        return SubmitOptions.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        lines = "\n".join(f"{file}: {line}" for line in explain(error))
        raise CliError(f"{lines}\nIts keys are the flags of `paceline submit`") from None
    except (OSError, ValueError) as error:
        raise CliError(f"cannot read {file}: {error}") from None
