"""Which rank keeps the state of which parameter. Every rank finds the same answer."""

import math
from collections.abc import Sequence

from paceline.balance.shares import proportional

_UNITS = 1000

_MOST_ACTIVATIONS = 2.0
"""Their size is not known yet. Beyond so many times the state, its place matters little to them."""

_OF_SPARE = 0.9
"""So much of the memory that the state leaves is set aside for them."""


def targets(
    nbytes: int, rooms: Sequence[float], speeds: Sequence[float], links: Sequence[float]
) -> list[float]:
    """Each rank's part of so much state.

    Memory comes first: every rank keeps room for activations, and a fast one more. Within that,
    an owner has to update and to send, so parts follow the worse of its speed and its link.
    """
    rooms, unit = [max(room, 0.0) for room in rooms], max(nbytes, 1) / _UNITS
    if not (total := math.fsum(rooms)):
        return [1 / len(rooms)] * len(rooms)
    if total <= nbytes:
        return [room / total for room in rooms]
    spare = min(_OF_SPARE * (total - nbytes), _MOST_ACTIVATIONS * nbytes)
    needs = [(1 / len(speeds) + speed / math.fsum(speeds)) / 2 for speed in speeds]
    left = (max(room - spare * need, 0) for room, need in zip(rooms, needs, strict=True))
    caps = [math.ceil(min(each / unit, _UNITS)) for each in left]
    weights = [min(s / max(speeds), r / max(links)) for s, r in zip(speeds, links, strict=True)]
    return [share / _UNITS for share in proportional(_UNITS, weights, caps)]


class Ownership:
    def __init__(self, parts: Sequence[float]) -> None:
        self.parts, self.held = parts, [0] * len(parts)

    def assign(self, sizes: Sequence[int]) -> list[int]:
        """The owner of each, from the largest down.

        Those of one size go round the ranks that still have room, so every layer loads all links.
        """
        held, owners = self.held, [0] * len(sizes)
        ranks, so_far, total = range(len(held)), sum(held), sum(held) + sum(sizes)
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            so_far += (size := sizes[number])
            fitting = [rank for rank in ranks if held[rank] + size <= self.parts[rank] * total]
            goal = so_far if fitting else total
            lacks = {rank: self.parts[rank] * goal - held[rank] for rank in fitting or ranks}
            owners[number] = max(lacks, key=lacks.__getitem__)
            held[owners[number]] += size
        return owners
