"""Which rank owns a key. Each owns one range of hashes, by its speed and its memory."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from paceline.embedding.keys import Ints, mix

_HASHES = 1 << 32
# A brief timing cannot tell less than this from a neighbour's passing load.
_UNEQUAL = 2.5
_LEAST = 1 / 16
"""Of the largest part."""


class Capacity(NamedTuple):
    """What one rank brings to a table."""

    speed: float
    memory_bytes: int
    cache_rows: int
    spare_rows: int
    """How many more its cache could hold unnoticed."""


@dataclass(frozen=True)
class Division:
    starts: tuple[int, ...]
    """Where each rank's range begins, in the upper half of a hash's bits."""

    @classmethod
    def even(cls, ranks: int) -> Self:
        return cls(tuple(-(-_HASHES * rank // ranks) for rank in range(ranks)))

    @classmethod
    def among(cls, ranks: Sequence[Capacity]) -> Self:
        """By speed or by memory, whichever differs. If both do, each rank's lesser part counts."""
        resources = [rank.speed for rank in ranks], [rank.memory_bytes for rank in ranks]
        unequal = [np.divide(each, math.fsum(each)) for each in resources if _is_unequal(each)]
        if not unequal:
            return cls.even(len(ranks))
        weights = np.min(unequal, axis=0).tolist()
        *starts, total = accumulate((max(w, _LEAST * max(weights)) for w in weights), initial=0.0)
        uneven = cls(tuple(int(_HASHES * start / total) for start in starts))
        caches = zip(uneven.cache_rows(ranks), ranks, strict=True)
        fits = all(rows <= rank.cache_rows + rank.spare_rows for rows, rank in caches)
        return uneven if fits else cls.even(len(ranks))

    @property
    def parts(self) -> list[float]:
        return [(stop - start) / _HASHES for start, stop in pairwise((*self.starts, _HASHES))]

    def cache_rows(self, ranks: Sequence[Capacity]) -> list[int]:
        """Scripts size their caches for even ranges. A range gets those of all that it meets,
        so whatever would have fitted still does."""
        even, sizes = self.even(len(ranks)).starts, [rank.cache_rows for rank in ranks]
        return [
            max(own, sum(sizes[bisect_right(even, start) - 1 : bisect_left(even, stop)]))
            for own, (start, stop) in zip(sizes, pairwise((*self.starts, _HASHES)), strict=True)
        ]

    def owners(self, keys: Ints) -> Ints:
        """Keys in the order of their hashes are grouped by owner."""
        return (
            np.searchsorted(self.starts, (mix(keys) >> np.uint64(32)).view(np.int64), "right") - 1
        )

    def counts(self, keys: Ints) -> list[int]:
        counts: list[int] = np.bincount(self.owners(keys), minlength=len(self.starts)).tolist()
        return counts


def _is_unequal(amounts: Sequence[float]) -> bool:
    return max(amounts) > _UNEQUAL * min(amounts)
