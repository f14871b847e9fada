"""How a job gets the user's code."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline_core.pods import Json


@dataclass(frozen=True, kw_only=True)
class Code:
    """The script to run, and what a pod needs in order to have it."""

    title: str = ""
    """What a job's default name is made from."""
    target: Sequence[str] = ()
    """What follows `python`: a path, or `-m` and a module."""
    shell: Sequence[str] = ()
    """For a shell script, what takes the place of `python`."""
    activator: str | None = None
    """The program that runs a command among the project's own packages, if it has any."""
    trainer: Json
    """Fields of the trainer container."""
    volumes: Sequence[Json]
    unpacker: Json | None = None
    """Fields of an init container."""
    config_maps: Sequence[Json] = ()


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in commands and variables, unless the sign is doubled."""
    return text.replace("$", "$$")
