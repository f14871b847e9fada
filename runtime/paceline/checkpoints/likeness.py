"""What a newcomer must have in common with the members, since they cannot give it to it."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.checkpoints.record import Record
from paceline.training.loop import Loop


def describe(loop: Loop, items: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """Numbers by the words for a difference in them."""
    assert loop.team is not None
    layout = [(n, tuple(p.shape), p.dtype) for n, p in loop.model.named_parameters()]
    return {
        "another command": _numbers_for((record.script, record.arguments)),
        "another model": _numbers_for(layout),
        "other names in its checkpoint": _numbers_for([*items]),
        "other data": record.data,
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
