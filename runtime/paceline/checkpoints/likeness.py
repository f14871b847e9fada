"""What a newcomer must have in common with the members, since they cannot give it to it."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from paceline.checkpoints.record import Record
from paceline.training.loop import Loop


def of_run(model: nn.Module, record: Record) -> dict[str, Any]:
    """Numbers by the words for a difference in them."""
    layout = [(n, tuple(p.shape), p.dtype) for n, p in model.named_parameters()]
    return {
        "another command": _numbers_for((record.script, record.arguments)),
        "another model": _numbers_for(layout),
        "other data": record.data,
    }


def of_trainer(model: nn.Module, record: Record) -> dict[str, Any]:
    settings = {f"another {name}": _numbers_for(value) for name, value in record.settings.items()}
    return of_run(model, record) | settings


def of_loop(loop: Loop, items: Mapping[str, Any], record: Record) -> dict[str, Any]:
    assert loop.team is not None
    return of_run(loop.model, record) | {
        "other names in its checkpoint": _numbers_for([*items]),
        "another batch size": _numbers_for(loop.session.progress.global_batch),
        **{f"other values in {name}": [value] for name, value in loop.team.variables.items()},
    }


def difference(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Processors may round differently."""

    def is_alike(one: list[float], other: list[float]) -> bool:
        return len(one) == len(other) and np.allclose(one, other, 1e-5, 0, equal_nan=True)

    return next((n for n in own if n in theirs and not is_alike(own[n], theirs[n])), None)


def _numbers_for(value: object) -> list[int]:
    return [*zlib.crc32(repr(value).encode()).to_bytes(4)]
