"""MixCache's bookkeeping: which row is in which slot, and which may leave. It moves no data.

A batch pins its rows from the time that it is planned until its update is done, and a pinned row
never leaves. So a row has one current copy, and no read is stale.
"""

from dataclasses import dataclass

import numpy as np

from paceline.embedding.index import ABSENT, grown
from paceline.embedding.keys import Ints, Mask

_HOTTEST = 3
_LEAST_SWEEP = 4096


@dataclass(frozen=True)
class Admission:
    slots: Ints
    """For each row asked for."""
    missing: Mask
    """Those that must be copied in."""
    evicted: Ints
    """What the slot of each missing row held, or `ABSENT`."""


class Cache:
    """Evicts by a clock with counters, so the work follows the misses and not the capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._rows = np.full(capacity, ABSENT, dtype=np.int32)
        self._pins = np.zeros(capacity, dtype=np.int32)
        self._heat = np.zeros(capacity, dtype=np.uint8)
        self._places = np.zeros(1, dtype=np.int32)
        """For each row, its slot plus one. The last entry stays 0, for `ABSENT` to find."""
        self._pinned = self._hand = 0

    def slots_of(self, rows: Ints) -> Ints:
        """`ABSENT` for a row that is not cached, or is itself `ABSENT`."""
        return self._places[np.minimum(rows, len(self._places) - 1)].astype(np.int64) - 1

    def rows_in(self, slots: Ints) -> Ints:
        return self._rows[slots].astype(np.int64)

    def needed(self, rows: Ints) -> int:
        """The capacity that would hold `rows` beside those that are pinned."""
        slots = self.slots_of(rows)
        return self._pinned + len(rows) - int(np.count_nonzero(self._pins[slots[slots != ABSENT]]))

    def admit(self, rows: Ints) -> Admission:
        """Give distinct rows their slots, and pin them. They must fit."""
        self._places = grown(self._places, int(rows.max(initial=0)) + 2)
        slots = self.slots_of(rows)
        missing = slots == ABSENT
        hits = slots[~missing]
        self._pins[hits] += 1
        self._heat[hits] = np.minimum(self._heat[hits] + 1, _HOTTEST)
        slots[missing] = taken = self._take(len(rows) - len(hits))
        evicted = self.rows_in(taken)
        self._places[evicted] = 0
        self._rows[taken] = rows[missing]
        self._places[rows[missing]] = taken + 1
        self._pinned += int(np.count_nonzero(self.unshared(slots)))
        return Admission(slots, missing, evicted)

    def unshared(self, slots: Ints) -> Mask:
        """Which of a batch's slots no other batch has pinned."""
        alone: Mask = self._pins[slots] == 1
        return alone

    def release(self, slots: Ints) -> None:
        self._pins[slots] -= 1
        self._pinned -= int(np.count_nonzero(self._pins[slots] == 0))

    def _take(self, count: int) -> Ints:
        """Pin the next cold slots, and cool the others that the hand passes."""
        taken = [np.empty(0, dtype=np.int64)]
        while count:
            start = self._hand
            window = slice(start, start + max(2 * count, _LEAST_SWEEP))
            pins, heat = self._pins[window], self._heat[window]
            cold = np.flatnonzero((pins == 0) & (heat == 0))[:count]
            count -= len(cold)
            passed = len(heat) if count else int(cold[-1]) + 1
            heat[:passed] -= heat[:passed] > 0
            pins[cold] = 1
            taken.append(start + cold)
            self._hand = (start + passed) % self.capacity
        return np.concatenate(taken)
