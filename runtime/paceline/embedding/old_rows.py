"""Copy on write, so that training can go on while a shard is saved.

A shard may be larger than memory, so only the rows that change meanwhile are copied.
"""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from paceline.embedding.index import ABSENT, Index
from paceline.embedding.keys import Ints, Mask, Rows
from paceline.embedding.store import Allowance, Store

_MEMORY_BYTES = 64 << 20


class OldRows:
    """What a shard's first `count` rows held as a save began, for those that have changed since."""

    def __init__(self, count: int, width: int, dtype: DTypeLike, directory: Path | None) -> None:
        self.count = count
        self._index, self._store = Index(), Store(width, dtype, Allowance(_MEMORY_BYTES), directory)
        self._lock = threading.Lock()
        self._failure: OSError | None = None

    def keep(self, numbers: Ints, read: Callable[[Mask], Rows]) -> None:
        """Before distinct rows change. A full disk costs the save, and not the training."""
        with self._lock:
            first = (numbers < self.count) & (self._index.find(numbers) == ABSENT)
            if self._failure or not first.any():
                return
            try:
                self._store.reserve(len(self._index) + int(first.sum()))
            except OSError as error:
                # With no number, so that no older checkpoint is removed for a retry that must fail.
                self._failure = OSError(f"no room for the rows that changed meanwhile: {error}")
            else:
                self._store.write(self._index.add(numbers[first]), read(first))

    def put_back(self, start: int, rows: Rows) -> None:
        """Into rows that have just been read, and are numbered from `start`."""
        with self._lock:
            if self._failure:
                raise self._failure
            places = self._index.find(np.arange(start, start + len(rows)))
            rows[places != ABSENT] = self._store.read(places[places != ABSENT])
