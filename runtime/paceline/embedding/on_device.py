"""Deduplicating and looking up a large batch's keys on a GPU, where sorting costs next to nothing.

Each gives the answer of its counterpart on the host. It works in a stream of its own, so it never
waits for what training has queued.
"""

import numpy as np
import torch
from torch import Tensor

from paceline.embedding.index import ABSENT, Index
from paceline.embedding.keys import MIX_ROUNDS, Ints, Virtual
from paceline.hardware.devices import Device

FEWEST_KEYS = 1 << 15
"""For fewer, the host has done before the copies and kernels would have."""


class Deduplicator:
    def __init__(self, device: Device) -> None:
        self.device, self._stream = device, device.new_stream()

    def __call__(self, keys: Ints) -> Virtual:
        if not self.device.is_async or len(keys) < FEWEST_KEYS:
            return Virtual.of(keys)
        with self._stream.current():
            given = self.device.from_host(torch.from_numpy(keys))
            order = _signed_hashes(given).argsort(stable=True)
            distinct, ranks, counts = given[order].unique_consecutive(True, True)
            index = torch.empty_like(order).index_copy_(0, order, ranks)
            parts = distinct, index, order, counts.cumsum(0) - counts
            copies = [self.device.to_host(part) for part in parts]
        self._stream.mark().wait()
        return Virtual(*(copy.numpy() for copy in copies))


class MirroredIndex(Index):
    """Its first keys are also on the device, sorted. Keys that came first are the common ones."""

    def __init__(self, device: Device, most: int) -> None:
        super().__init__()
        self._device, self._stream, self._most = device, device.new_stream(), most
        self._sorted = self._numbers = torch.empty(0)

    def find(self, keys: Ints) -> Ints:
        if min(len(keys), len(self)) < FEWEST_KEYS:
            return super().find(keys)
        with self._stream.current():
            self._catch_up()
            asked = self._device.from_host(torch.from_numpy(keys))
            places = torch.searchsorted(self._sorted, asked).clamp_(max=len(self._sorted) - 1)
            found = self._numbers[places].where(self._sorted[places] == asked, ABSENT)
            numbers: Ints = self._device.read(found).numpy()
        if len(self._sorted) < len(self):
            rest = np.flatnonzero(numbers == ABSENT)
            numbers[rest] = super().find(keys[rest])
        return numbers

    def _catch_up(self) -> None:
        """It is sorted afresh, so only each time that it can grow by an eighth."""
        if 8 * (count := min(len(self), self._most)) > 9 * len(self._sorted):
            keys = self._device.from_host(torch.from_numpy(self.keys(0, count)))
            self._sorted, self._numbers = keys.sort()


def _signed_hashes(keys: Tensor) -> Tensor:
    """`keys.mix` less 2**63, so that they sort alike. torch shifts only signed integers."""
    for shift, factor in MIX_ROUNDS:
        keys = keys ^ (keys >> shift & (1 << 64 - shift) - 1)
        keys *= np.uint64(factor).view(np.int64).item()
    return keys ^ -(2**63)
