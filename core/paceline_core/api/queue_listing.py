"""A namespace's part of the queue, as the scheduler publishes it in a ConfigMap there.

Places change whenever a gang starts. This costs one write for each namespace, where annotations
would cost one for each gang, and whoever may read the namespace sees nothing of the others.
"""

from typing import Any

from pydantic import ValidationError

from paceline_core.api.base import Model

CONFIG_MAP = "paceline-queue"
KEY = "queue.v1.json"
"""Fields may be added. Any other change needs a new key beside this one."""


class QueuedGang(Model):
    name: str
    """Its TrainingJob's, or else its own."""
    place: int | None = None
    """In the whole cluster's queue, from 1. None while nothing that ends would let it start."""
    team: str | None = None
    gpus: int = 0
    waits_for: str
    expected_start: str | None = None
    """RFC 3339."""


class QueueListing(Model):
    gangs: list[QueuedGang]


def text_of(config_map: dict[str, Any] | None) -> str:
    return str(((config_map or {}).get("data") or {}).get(KEY, ""))


def read(config_map: dict[str, Any] | None) -> list[QueuedGang]:
    """One that is missing or damaged lists nothing. The scheduler writes it again."""
    try:
        return QueueListing.model_validate_json(text_of(config_map)).gangs
    except ValidationError:
        return []
