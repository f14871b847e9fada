"""Small messages between the ranks, on a CPU group of their own that never queues behind gradients.

Every rank must make the same calls in the same order.
"""

import functools
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from paceline import world
from paceline.balance.speed import Floats

T = TypeVar("T")


class Gathering:
    """One row of numbers from each rank, on its way."""

    def __init__(self, table: torch.Tensor, work: dist.Work | None) -> None:
        self._table, self._work = table, work

    def wait(self) -> Floats:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self._table.numpy()


class Peers:
    def __init__(self, place: world.World) -> None:
        self.rank, self.size = place.rank, place.size
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=place.timeout)

    def start_gather(self, row: Floats | list[float]) -> Gathering:
        mine = torch.from_numpy(np.array(row, dtype=np.float64))
        if self.size == 1:
            return Gathering(mine[None], None)
        table = mine.new_empty((self.size, len(mine)))
        # One hop. Gloo's all_gather sends as many messages, but one after another round a ring.
        copies = mine.repeat(self.size, 1)
        work = dist.all_to_all_single(table, copies, group=self._group, async_op=True)
        return Gathering(table, work)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]


@functools.cache
def peers() -> Peers:
    return Peers(world.init())
