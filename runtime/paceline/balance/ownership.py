"""Which rank keeps the optimiser's state for which parameter. Every rank finds the same answer."""

import math
from collections.abc import Sequence

from paceline.balance.shares import proportional

_UNITS = 1000
_COMFORTABLE = 0.5
"""Of a rank's free memory. The activations, whose size is not yet known, need the rest."""


def targets(nbytes: int, rooms: Sequence[float], speeds: Sequence[float]) -> list[float]:
    """Each rank's part of so much state: by speed as far as memory allows, or else by memory."""
    unit = max(nbytes, 1) / _UNITS
    caps = [math.floor(min(max(_COMFORTABLE * room / unit, 0), _UNITS)) for room in rooms]
    if sum(caps) >= _UNITS:
        return [share / _UNITS for share in proportional(_UNITS, speeds, caps)]
    # All are left with the same room, so the smallest may hold nothing.
    ordered = sorted(rooms, reverse=True)
    level = max((math.fsum(ordered[:n]) - nbytes) / n for n in range(1, len(rooms) + 1))
    return [max(room - level, 0) / max(nbytes, 1) for room in rooms]


class Ownership:
    def __init__(self, parts: Sequence[float]) -> None:
        self._parts, self._held = parts, [0] * len(parts)

    def assign(self, sizes: Sequence[int]) -> list[int]:
        """The owner of each. The largest goes first, to the rank furthest below its part."""
        total, owners = sum(self._held) + sum(sizes), [0] * len(sizes)
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            lacks = [
                part * total - held for part, held in zip(self._parts, self._held, strict=True)
            ]
            owners[number] = lacks.index(max(lacks))
            self._held[owners[number]] += sizes[number]
        return owners
