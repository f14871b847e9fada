"""What follows from a row's 64-bit key alone: its hash, its first values and its virtual id.

`FIELD_STRIDE`, `mix` and `first_values` are part of the stored formats, and must never change.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.floating[Any]]

FIELD_STRIDE = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio, whose multiples stay about as far apart as any can."""
MIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


def of_fields(ids: Ints, fields: Ints) -> Ints:
    """Keys that set the same id apart in each field. `fields` is broadcast against `ids`."""
    return (ids.view(np.uint64) + fields.view(np.uint64) * FIELD_STRIDE).view(np.int64)


def mix(keys: NDArray[np.int64 | np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. It is one-to-one, so equal hashes mean equal keys."""
    hashes = keys.astype(np.uint64)
    for shift, factor in MIX_ROUNDS:
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    return hashes


def first_values(keys: Ints, *, dim: int, seed: int, std: float) -> Rows:
    """Uniform around zero. Only integers and one product go in, so all machines agree."""
    counters = np.arange(1, math.ceil(dim / 4) + 1, dtype=np.uint64) * FIELD_STRIDE
    bits = mix(mix(mix(keys) ^ np.uint64(seed))[:, None] + counters)
    values = bits.astype("<u8", copy=False).view("<i2")[:, :dim].astype(np.float32)
    values += np.float32(0.5)
    values *= np.float32(std * math.sqrt(3) / 2**15)
    return values


@dataclass(frozen=True)
class Virtual:
    """Virtual Sparse Id: the keys as they occurred are `distinct[index]`."""

    distinct: Ints
    """In the order of their hashes."""
    index: Ints
    order: Ints
    """The occurrences of the first distinct key, then those of the second, and so on."""
    starts: Ints
    """Where each key's occurrences start in `order`."""

    @classmethod
    def of(cls, keys: Ints) -> "Virtual":
        return cls._in_order(keys, _ascending(mix(keys)))

    @classmethod
    def of_runs(cls, keys: Ints) -> "Virtual":
        """Quicker for keys that ascend in a few runs. `distinct` then ascends too."""
        return cls._in_order(keys, np.argsort(keys, kind="stable"))

    @classmethod
    def _in_order(cls, keys: Ints, order: Ints) -> "Virtual":
        ordered = keys[order]
        first = np.ones(len(keys), dtype=np.bool_)
        np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
        index, starts = np.empty(len(keys), dtype=np.int64), np.flatnonzero(first)
        index[order] = np.cumsum(first) - 1
        return cls(ordered[starts], index, order, starts)

    def find(self, keys: Ints) -> "Virtual | None":
        """`keys` in terms of the same `distinct`. None if it lacks some."""
        if len(keys) == len(self.index) and np.array_equal(self.distinct[self.index], keys):
            return self
        index = np.searchsorted(mix(self.distinct), mix(keys))
        if (index == len(self.distinct)).any() or (self.distinct[index] != keys).any():
            return None
        counts = np.bincount(index, minlength=len(self.distinct))
        return Virtual(self.distinct, index, np.argsort(index), np.cumsum(counts) - counts)


def _ascending(hashes: NDArray[np.uint64]) -> Ints:
    """`argsort`. A plain sort is much quicker, so each place rides in its hash's low bits."""
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = np.sort(hashes & ~low | np.arange(len(hashes), dtype=np.uint64))
    order = (packed & low).view(np.int64)
    ordered = hashes[order]
    # Hashes that differ only in those bits are rare, but may have come out of order.
    return order if (ordered[1:] >= ordered[:-1]).all() else np.argsort(hashes)
