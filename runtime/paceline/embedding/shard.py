"""The rows that one rank owns, wherever each of them is at the moment.

Training and the cache manager both call it. Training never waits for the manager's copies, except
in `read`.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline.embedding.cache import Admission, Cache
from paceline.embedding.device_rows import CachedRows, DeviceRows, numpy_type
from paceline.embedding.index import ABSENT, Index
from paceline.embedding.keys import Ints, Mask, Rows, first_values
from paceline.embedding.old_rows import OldRows
from paceline.embedding.on_device import MirroredIndex
from paceline.embedding.room import Room
from paceline.embedding.store import Store
from paceline.hardware import devices
from paceline.reporting.progress import TableProgress

_CHUNK_BYTES = 8 << 20
_MIRRORED = 4
"""Keys in a GPU's index for each row of its cache. Each takes 16 bytes."""


@dataclass(frozen=True)
class Rule:
    """What an optimiser keeps in a row, after the weights."""

    name: str = ""
    states: int = 0
    start: float = 0.0


@dataclass(frozen=True)
class Layout:
    dim: int
    seed: int
    std: float
    rule: Rule
    dtype: torch.dtype
    device: torch.device

    @property
    def width(self) -> int:
        return self.dim * (1 + self.rule.states)


@dataclass
class Patience:
    """Whether a batch may wait for earlier ones to leave the cache. `Shard.hurry` ends it."""

    lasts: bool


class NoRoomError(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


class Shard:
    def __init__(self, layout: Layout, room: Room, counts: TableProgress) -> None:
        self.layout, self.capacity, self.counts = layout, room.cache_rows, counts
        self._device = DeviceRows(room.cache_rows, layout.width, layout.dtype, layout.device)
        self.dtype = numpy_type(layout.dtype)
        self._store = Store(layout.width, self.dtype, room.allowance, room.directory)
        self._index, self._cache = Index(), Cache(room.cache_rows)
        if (device := devices.of(layout.device)).is_async:
            self._index = MirroredIndex(device, _MIRRORED * room.cache_rows)
        self.division, self._directory = room.division, room.directory
        self._old: OldRows | None = None
        self._moving = threading.Lock()
        """Held while rows change places."""
        self._pins = threading.Condition()
        """Held briefly, around the cache's bookkeeping."""

    def __len__(self) -> int:
        return len(self._index)

    def admit(self, keys: Ints, patience: Patience) -> Admission:
        """Bring the rows of distinct keys into the cache, made if need be, and pin them."""
        while True:
            with self._moving:
                numbers = self._index.find(keys)
                with self._pins:
                    needed = self._cache.needed(numbers)
                if needed <= self.capacity:
                    return self._bring_in(keys, numbers)
            with self._pins:
                if (needed := self._cache.needed(numbers)) > self.capacity:
                    if not patience.lasts:
                        raise NoRoomError(needed)
                    self._pins.wait()

    def hurry(self, patience: Patience) -> None:
        with self._pins:
            patience.lasts = False
            self._pins.notify_all()

    def release(self, slots: Ints) -> None:
        with self._pins:
            self._cache.release(slots)
            self._pins.notify_all()

    def unshared(self, slots: Ints) -> Mask:
        with self._pins:
            return self._cache.unshared(slots)

    def weights(self, slots: Ints, out: Tensor | None = None) -> Tensor:
        """From training: the weights in pinned slots, on the device."""
        return self._device.weights(slots, self.layout.dim, out)

    def settled_weights(self, slots: Ints) -> Rows:
        """From any thread: the weights in pinned slots that no update is waiting for."""
        return self._device.read(slots, self.layout.dim)

    def update(self, slots: Ints, change: Callable[[CachedRows], None]) -> None:
        """From training: `change` gets the whole rows in distinct pinned slots."""
        if old := self._old:
            old.keep(self._cache.rows_in(slots), lambda some: self._device.read(slots[some]))
        self._device.change(slots, change)

    def keep_old_rows(self) -> OldRows:
        """From training, between two updates."""
        self._old = OldRows(len(self), self.layout.width, self.dtype, self._directory)
        return self._old

    def forget_old_rows(self) -> None:
        self._old = None

    def read(self, keys: Ints) -> Rows:
        """Whole rows as they are now. It makes none, and leaves the cache as it is."""
        rows = np.empty((len(keys), self.layout.width), dtype=self.dtype)
        with self._moving:
            numbers = self._index.find(keys)
            slots = self._cache.slots_of(numbers)
            cached, new = slots != ABSENT, numbers == ABSENT
            stored = ~(cached | new)
            rows[cached] = self._device.read(slots[cached])
            rows[stored] = self._store.read(numbers[stored])
        rows[new] = self._new_rows(keys[new])
        return rows

    def chunks(self, count: int) -> Iterator[tuple[Ints, Rows]]:
        """The first `count` rows with their keys. The manager may be adding later ones."""
        for start in range(0, count, self.chunk_rows):
            with self._moving:
                keys = self._index.keys(start, min(start + self.chunk_rows, count))
            yield keys, self.read(keys)

    @property
    def chunk_rows(self) -> int:
        return max(_CHUNK_BYTES // (self.layout.width * self.dtype.itemsize), 1)

    def insert(self, keys: Ints, rows: Rows) -> None:
        """Add whole rows, or only their weights."""
        with self._moving:
            ordered = np.sort(keys)
            repeated = [ordered[1:][ordered[1:] == ordered[:-1]], keys[self._index.find(keys) >= 0]]
            if len(twice := np.concatenate(repeated)):
                raise ValueError(f"the id {twice[0]} has two rows")
            self._store.reserve(len(self._index) + len(keys))
            self._store.write(self._index.add(keys), self._whole(rows))

    def _bring_in(self, keys: Ints, numbers: Ints) -> Admission:
        new = numbers == ABSENT
        self._store.reserve(len(self._index) + int(new.sum()))
        numbers[new] = self._index.add(keys[new])
        with self._pins:
            admission = self._cache.admit(numbers)
        slots, leaving = admission.slots, admission.evicted != ABSENT
        left = self._device.read(slots[admission.missing][leaving])
        self._store.write(admission.evicted[leaving], left)
        stored = admission.missing & ~new
        self._device.write(slots[stored], self._store.read(numbers[stored]))
        self._device.write(slots[new], self._new_rows(keys[new]))
        misses = len(admission.evicted)
        self.counts.hits += len(keys) - misses
        self.counts.misses += misses
        self.counts.bytes_to_cache += misses * self.layout.width * self.dtype.itemsize
        self.counts.bytes_to_host += left.nbytes
        return admission

    def _new_rows(self, keys: Ints) -> Rows:
        layout = self.layout
        return self._whole(first_values(keys, dim=layout.dim, seed=layout.seed, std=layout.std))

    def _whole(self, rows: Rows) -> Rows:
        if rows.shape[1] == self.layout.width:
            return rows.astype(self.dtype, copy=False)
        whole = np.full((len(rows), self.layout.width), self.layout.rule.start, dtype=self.dtype)
        whole[:, : self.layout.dim] = rows
        return whole
