"""Batches of indices in a few arrays, as a checkpoint stores them.

An epoch has millions. As lists, each save and each change of members would spend a second on them.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from paceline.balance.shares import Shares

Indices = list[Any]


class Joined(list[Any]):
    """Every rank's own batch of indices, one after another."""

    def __init__(self, batches: Iterable[Indices]) -> None:
        batches = list(batches)
        super().__init__(itertools.chain.from_iterable(batches))
        self.shares = tuple(map(len, batches))


def stock_shares(indices: Indices) -> Shares | None:
    return indices.shares if isinstance(indices, Joined) else None


class Packed:
    """A queue of batches."""

    def __init__(self, indices: Tensor | Indices, sizes: Tensor, stock: Tensor | None) -> None:
        """`indices` is a list only if some are not whole numbers. `stock` has a row a batch."""
        self.indices, self.sizes, self.stock = indices, sizes, stock
        self._taken = self._start = 0

    @classmethod
    def of(cls, batches: Sequence[Indices]) -> Self:
        flat = list(itertools.chain.from_iterable(batches))
        whole = set(map(type, flat)) == {int}
        shares = [*map(stock_shares, batches)]
        return cls(
            torch.from_numpy(np.array(flat, dtype=np.int64)) if whole else flat,
            torch.from_numpy(np.array([*map(len, batches)], dtype=np.int64)),
            torch.from_numpy(np.array(shares, dtype=np.int64)) if shares and all(shares) else None,
        )

    def __len__(self) -> int:
        return len(self.sizes) - self._taken

    def take(self) -> Indices:
        number, start = self._taken, self._start
        self._taken, self._start = number + 1, start + int(self.sizes[number])
        batch = _listed(self.indices[start : self._start])
        if self.stock is None:
            return batch
        flat = iter(batch)
        return Joined([*itertools.islice(flat, share)] for share in self.stock[number].tolist())

    def after(self, held: Sequence[Indices]) -> "Packed":
        """What is left, behind these batches."""
        front, rest = Packed.of(held), self.indices[self._start :]
        if not len(self):
            return front
        indices: Tensor | Indices
        if isinstance(rest, Tensor) and (isinstance(front.indices, Tensor) or not held):
            indices = torch.cat([front.indices, rest]) if held else rest.clone()  # type: ignore[list-item]
        else:
            indices = _listed(front.indices) + _listed(rest)
        stock = None if self.stock is None else self.stock[self._taken :].clone()
        if held and stock is not None:
            stock = None if front.stock is None else torch.cat([front.stock, stock])
        return Packed(indices, torch.cat([front.sizes, self.sizes[self._taken :]]), stock)


def _listed(indices: Tensor | Indices) -> Indices:
    return indices.tolist() if isinstance(indices, Tensor) else indices
