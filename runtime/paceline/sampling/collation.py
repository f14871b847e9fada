"""Counting the samples that a script's `collate_fn` kept.

A batch's shape need not show that: it may be packed, or have time as its first dimension. So where
the shape leaves a doubt, each sample is collated alone, and counts if that gives anything.
"""

import copy
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from paceline.common.nested import leaves
from paceline.compat.internals import pin_memory
from paceline.hardware import devices
from paceline.sampling import randomness

Collate = Callable[[Any], Any]


class Collated(NamedTuple):
    batch: Any
    dropped: int = 0
    """How many of the samples are not in it. If all, it only stands in, at weight zero."""


def may_drop(collate: Collate) -> bool:
    return collate not in (default_collate, list)


class Counting:
    """A collate function that also says how many samples were dropped."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self._row_a_sample: bool | None = None
        """Whether some tensor of a batch has one row for each sample. None until that is seen."""

    def __call__(self, samples: Any) -> Collated:
        if not may_drop(self._collate) or not isinstance(samples, list):
            return Collated(self._collate(samples))
        given = list(samples)
        try:
            batch = self._collate(samples)
        except Exception:
            if self._kept(given):
                raise
            return Collated(None, len(given))
        if _is_empty(batch):
            return Collated(None, len(given))
        if self._row_a_sample is None:
            self._row_a_sample = self._has_a_row_a_sample(given)
        rows, count = _rows(batch), len(given)
        if self._row_a_sample and count in rows and min(rows) >= count:
            return Collated(batch)
        # Some functions cannot take a single sample, and then this tells nothing.
        return Collated(batch, count - (self._kept(given) or count))

    def stand_in(self, own: list[Any], others: Iterable[Any]) -> Collated:
        """For a share of which nothing is left: the rank must still run, on another's sample.

        Its own go in too, so that an error which one process would have met is still raised.
        """
        for other in others:
            if self._kept([other]):
                return Collated(self._collate([*own, other]), len(own))
        return Collated(self._collate(list(own)), len(own))

    def _kept(self, samples: list[Any]) -> int:
        with randomness.kept(()):
            return sum(not _is_empty(self._alone(sample)) for sample in samples)

    def _has_a_row_a_sample(self, samples: list[Any]) -> bool:
        with randomness.kept(()):
            batches = (batch for batch in map(self._alone, samples) if not _is_empty(batch))
            return all(1 in _rows(batch) for batch in islice(batches, 4))

    def _alone(self, sample: Any) -> Any:
        try:
            return copy.copy(self._collate)([sample])  # It may count its calls.
        except Exception:
            return None


class Collator:
    """Does in this process what a loader does to the samples that it has read."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._counting = Counting(loader.collate_fn)
        self._pins = loader.pin_memory and bool(devices.gpu_count())

    def __call__(self, own: list[Any], others: Iterable[Any]) -> Collated:
        batch, dropped = self._counting(list(own))
        if batch is None and dropped:
            batch, dropped = self._counting.stand_in(own, others)
        return Collated(pin_memory(batch) if self._pins else batch, dropped)


def _rows(batch: Any) -> list[int]:
    return [len(leaf) for leaf in leaves(batch) if _is_array(leaf) and leaf.ndim]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_nested)


def _is_empty(batch: Any) -> bool:
    return all(
        leaf is None or (_is_array(leaf) and leaf.shape[:1] == (0,)) for leaf in leaves(batch)
    )
