"""Three ways for owners to hand out rows and get their gradients back, and choosing between them.

A route is made by the cache manager, on its own channel. Training then follows it, on another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.race import Race
from paceline.embedding.channel import Channel
from paceline.embedding.device_rows import put_rows, sum_rows, to_device
from paceline.embedding.keys import Ints, Mask, Virtual
from paceline.embedding.shard import Shard

Method = Literal["alltoall", "early", "allreduce"]

_STEPS_BETWEEN_RACES = 2000


@dataclass(frozen=True)
class Demand:
    """Who wants which rows, as one rank sees it."""

    shard: Shard
    slots: Ints
    """This rank's rows that any rank wants, each once."""
    asked: Virtual
    """Their keys: those that rank 0 wants, then those of rank 1, and so on."""
    wanted_from: list[int]
    asked_by: list[int]

    def note_sent(self, rows: float) -> None:
        layout = self.shard.layout
        self.shard.counts.bytes_sent += rows * layout.dim * layout.dtype.itemsize


class Route(Protocol):
    demand: Demand

    def hand_out(self, channel: Channel) -> Tensor:
        """The weights of the rows that this rank wants."""

    def collect(self, channel: Channel, gradient: Tensor) -> Tensor:
        """From this rank's gradient for those, the sum of all ranks' for `demand.slots`."""


class AllToAll:
    """Each row goes only to the ranks that want it."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand

    def hand_out(self, channel: Channel) -> Tensor:
        demand = self.demand
        demand.note_sent(channel.to_others(demand.asked_by))
        weights = demand.shard.weights(demand.slots[demand.asked.index])
        return channel.swap(weights, demand.asked_by, demand.wanted_from)

    def collect(self, channel: Channel, gradient: Tensor) -> Tensor:
        demand = self.demand
        demand.note_sent(channel.to_others(demand.wanted_from))
        parts = channel.swap(gradient, demand.wanted_from, demand.asked_by)
        return sum_rows(parts, demand.asked)


class Early(AllToAll):
    """The same, but training waits only for the rows that neighbouring batches share.

    The others come while the batch before computes, and their gradients go while the next does.
    """

    def __init__(self, demand: Demand, channel: Channel) -> None:
        super().__init__(demand)
        going = demand.shard.unshared(demand.slots)[demand.asked.index]
        asked_here, self._own = (
            _part(n, channel.rank) for n in (demand.asked_by, demand.wanted_from)
        )
        going[asked_here] = False
        coming = channel.swap_flags(going, demand.asked_by, demand.wanted_from)
        sends, receives = _counts(going, demand.asked_by), _counts(coming, demand.wanted_from)
        weights = demand.shard.settled_weights(demand.slots[demand.asked.index[going]])
        # Each row is put in its final place once, and most of them before training asks.
        self._rows = np.empty((len(coming), weights.shape[1]), weights.dtype)
        self._rows[coming] = channel.swap(torch.from_numpy(weights), sends, receives).numpy()
        demand.note_sent(sum(sends))
        going[asked_here] = coming[self._own] = True
        self._own_slots = demand.slots[demand.asked.index[asked_here]]
        self._late, self._places = demand.slots[demand.asked.index[~going]], np.flatnonzero(~coming)
        self._sends = _counts(~going, demand.asked_by)
        self._receives = _counts(~coming, demand.wanted_from)

    def hand_out(self, channel: Channel) -> Tensor:
        self.demand.note_sent(channel.to_others(self._sends))
        shard = self.demand.shard
        late = channel.start_swap(shard.weights(self._late), self._sends, self._receives)
        rows = to_device(self._rows, shard.layout.device)
        shard.weights(self._own_slots, out=rows[self._own])
        return put_rows(rows, self._places, late())

    def divide(
        self, channel: Channel, host: Channel, gradient: Tensor, can_wait: Mask
    ) -> "tuple[Delivery, Delivery]":
        """In place of `collect`: the urgent gradients, and those for the slots that `can_wait`."""
        demand = self.demand
        coming = can_wait[demand.asked.index]
        going = host.swap_flags(coming, demand.asked_by, demand.wanted_from)
        urgent = Delivery(demand, channel, gradient, ~going, ~coming)
        return urgent, Delivery(demand, channel, gradient, going, coming)


class Delivery:
    """The gradients of some of a batch's rows, on their way to the owners."""

    def __init__(
        self, demand: Demand, channel: Channel, gradient: Tensor, going: Mask, coming: Mask
    ) -> None:
        self._demand, self._channel, self._gradient = demand, channel, gradient
        self._going, self._coming = going, coming
        self._finish: Callable[[], Tensor] | None = None

    @property
    def started(self) -> bool:
        return self._finish is not None

    def start(self) -> Callable[[], Tensor]:
        """Collective, the first time."""
        if self._finish is None:
            demand, gradient = self._demand, self._gradient
            sends = _counts(self._going, demand.wanted_from)
            demand.note_sent(self._channel.to_others(sends))
            part = gradient.index_select(0, to_device(np.flatnonzero(self._going), gradient.device))
            receives = _counts(self._coming, demand.asked_by)
            self._finish = self._channel.start_swap(part, sends, receives)
        return self._finish

    def arrive(self) -> tuple[Ints, Tensor]:
        """The slots, and the sum of all ranks' gradients for each."""
        finish, places = self.start(), Virtual.of_runs(self._demand.asked.index[self._coming])
        return self._demand.slots[places.distinct], sum_rows(finish(), places)


class AllReduce:
    """The paper's way: ranks sum one buffer of all the distinct rows, zero but for their own."""

    def __init__(self, demand: Demand, channel: Channel, totals: Sequence[int]) -> None:
        self.demand, self._total = demand, sum(totals)
        self._own = _part(totals, channel.rank)
        self._places = channel.swap_ints(
            demand.asked.index + self._own.start, demand.asked_by, demand.wanted_from
        )

    def hand_out(self, channel: Channel) -> Tensor:
        own = self.demand.shard.weights(self.demand.slots)
        rows = own.new_zeros((self._total, own.shape[1]))
        rows[self._own] = own
        return self._summed(channel, rows).index_select(0, to_device(self._places, own.device))

    def collect(self, channel: Channel, gradient: Tensor) -> Tensor:
        rows = gradient.new_zeros((self._total, gradient.shape[1]))
        rows.index_add_(0, to_device(self._places, rows.device), gradient)
        return self._summed(channel, rows)[self._own]

    def _summed(self, channel: Channel, rows: Tensor) -> Tensor:
        self.demand.note_sent(2 * len(rows) * (channel.size - 1) / channel.size)  # As in a ring.
        channel.all_reduce(rows)
        return rows


def _part(lengths: Sequence[int], rank: int) -> slice:
    return slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))


def _counts(flags: Mask, lengths: Sequence[int]) -> list[int]:
    return [int(part.sum()) for part in np.split(flags, np.cumsum(lengths)[:-1])]


class Chooser:
    """Races the methods on real batches, now and then. Ranks that record alike choose alike.

    A method is picked some batches before its time is known, so any recent time counts.
    """

    def __init__(self, methods: Sequence[Method]) -> None:
        self._methods = methods
        self._race = Race(methods)
        self._warm: set[Method] = set()
        self._seconds: dict[Method, float] = {}
        self._picks = self._rested = 0

    @property
    def racing(self) -> bool:
        return not self._race.finished

    @property
    def leader(self) -> Method:
        return self._race.leader

    def pick(self) -> Method:
        if self.racing:
            self._picks += 1
            running = [method for method in self._methods if method in self._race.lineup]
            return running[self._picks % len(running)]
        leader, self._rested = self.leader, self._rested + 1
        if self._rested >= _STEPS_BETWEEN_RACES:  # Links and the skew of ids change.
            others = [method for method in self._methods if method != leader]
            self._race, self._rested = Race([leader, *others]), 0
        return leader

    def record(self, method: Method, seconds: float) -> None:
        if method not in self._warm:  # A first call pays for connections and for measuring links.
            self._warm.add(method)
            return
        self._seconds[method] = seconds
        if self.racing and self._seconds.keys() >= set(self._race.lineup):
            self._race.score([self._seconds[entrant] for entrant in self._race.lineup])
            self._seconds.clear()
