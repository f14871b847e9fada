"""Numbering keys in the order in which they arrive: a hash table that probes for many at once.

NumPy is enough: compiled kernels save at most a twentieth of a step, and Numba weighs 200 MB.
"""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from paceline.embedding.keys import Ints, mix

Item = TypeVar("Item", bound=np.generic)

ABSENT = -1
MOST_ROWS = 2**31 - 1
_FULLEST = 0.7
_REHASH_ROWS = 1 << 18


class Index:
    """Open addressing with triangular steps, which reach every cell. Keys are never removed."""

    def __init__(self) -> None:
        self._cells = np.full(1 << 10, ABSENT, dtype=np.int32)
        self._keys = np.zeros(1, dtype=np.int64)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def keys(self, start: int, stop: int) -> Ints:
        return self._keys[start : min(stop, self._count)].copy()

    def find(self, keys: Ints) -> Ints:
        """Each key's number, or `ABSENT`."""
        numbers = np.full(len(keys), ABSENT, dtype=np.int64)
        asking, cells, step = np.arange(len(keys)), self._home(keys), 0
        while len(asking):
            found = self._cells[cells]
            taken = found != ABSENT
            right = taken & (self._keys[found] == keys)
            numbers[asking[right]] = found[right]
            on, step = np.flatnonzero(taken ^ right), step + 1
            asking, keys, cells = asking[on], keys[on], (cells[on] + step) & self._mask
        return numbers

    def add(self, keys: Ints) -> Ints:
        """Number keys that are distinct and absent."""
        start, stop = self._count, self._count + len(keys)
        if stop > MOST_ROWS:
            raise OverflowError(f"a rank holds at most {MOST_ROWS:,} rows; use more ranks")
        self._keys = grown(self._keys, stop)
        self._keys[start:stop] = keys
        self._count = stop
        if stop <= _FULLEST * len(self._cells):
            self._place(start, stop)
        else:
            self._rehash()
        return np.arange(start, stop)

    @property
    def _mask(self) -> int:
        return len(self._cells) - 1

    def _home(self, keys: Ints) -> Ints:
        # The low bits: the high ones chose the owner, so they are alike here.
        return mix(keys).view(np.int64) & self._mask

    def _place(self, start: int, stop: int) -> None:
        numbers = np.arange(start, stop, dtype=np.int32)
        cells, step = self._home(self._keys[start:stop]), 0
        while len(numbers):
            free = self._cells[cells] == ABSENT
            self._cells[cells[free]] = numbers[free]  # Of several that want one cell, one wins.
            on, step = np.flatnonzero(self._cells[cells] != numbers), step + 1
            numbers, cells = numbers[on], (cells[on] + step) & self._mask

    def _rehash(self) -> None:
        self._cells = np.empty(1 << int(self._count / _FULLEST).bit_length(), dtype=np.int32)
        self._cells.fill(ABSENT)  # Only now, so the old cells and the new never both take memory.
        for start in range(0, self._count, _REHASH_ROWS):
            self._place(start, min(start + _REHASH_ROWS, self._count))


def grown(array: NDArray[Item], length: int) -> NDArray[Item]:
    """`array`, or a longer copy whose end is zeros that take no memory until they are written."""
    if length <= len(array):
        return array
    longer = np.zeros(max(length, 2 * len(array)), dtype=array.dtype)
    longer[: len(array)] = array
    return longer
