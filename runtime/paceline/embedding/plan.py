"""The cache manager's work for one batch: tell the owners, fill their caches, arrange the exchange.

It either succeeds on all ranks, or fails on all and leaves no row pinned.
"""

import threading
from collections.abc import Callable
from dataclasses import astuple, dataclass, field

import numpy as np
from torch import Tensor

from paceline.collectives.transports.base import Stopwatch
from paceline.embedding.cache import Admission
from paceline.embedding.channel import Call, Channel
from paceline.embedding.exchange import AllReduce, AllToAll, Demand, Early, Method, Route
from paceline.embedding.keys import Ints, Virtual
from paceline.embedding.shard import NoRoomError, Patience, Shard
from paceline.reporting.progress import TableProgress


@dataclass(frozen=True)
class PlanChoices:
    """What training decides of a plan, alike on all ranks."""

    table: int
    name: str
    shard: Shard
    method: Method
    patience: Patience
    may_send: threading.Event = field(default_factory=threading.Event)
    """Set once rows sent early would not share the links with those that training waits for."""


@dataclass
class BatchPlan:
    """One batch's hold on its rows, from the cache manager's work until the update."""

    order: PlanChoices
    wanted: Virtual
    slots: Ints
    """This rank's rows that any rank wants."""
    route: Route
    counts: tuple[TableProgress, ...]
    """Every rank's. They travel with the plan, so any pod can serve them as metrics."""
    rows: Tensor | None = None
    gradient: Tensor | None = None
    timings: list[Stopwatch] = field(default_factory=list)

    def final_gradient(self) -> Tensor:
        """Zeros if only other ranks have one."""
        assert self.rows is not None
        return self.rows.new_zeros(self.rows.shape) if self.gradient is None else self.gradient

    def release(self, slots: Ints | None = None) -> None:
        """If `slots` are given, releasing the others falls to the caller."""
        self.rows = self.gradient = None
        self.order.shard.release(self.slots if slots is None else slots)


def make(channel: Channel, order: PlanChoices, want: Callable[[], Virtual]) -> BatchPlan:
    """Collective. `want` gives this rank's keys, and may fail."""
    try:
        wanted = want()
    except Exception as error:
        channel.announce(Call.TRAIN, order.table, error=error)
        raise
    sends = order.shard.division.counts(wanted.distinct)
    receives = channel.announce(Call.TRAIN, order.table, sends)[2][:, channel.rank].tolist()
    asked = Virtual.of(channel.swap_ints(wanted.distinct, sends, receives))
    order.shard.counts.bytes_sent += channel.to_others(sends) * wanted.distinct.itemsize
    admission, totals, counts = _admit(channel, order, asked.distinct)
    demand = Demand(order.shard, admission.slots, asked, sends, receives)
    route: Route
    if order.method == "allreduce":
        route = AllReduce(demand, channel, totals)
    elif order.method == "early":
        order.may_send.wait()
        route = Early(demand, channel)
    else:
        route = AllToAll(demand)
    return BatchPlan(order, wanted, admission.slots, route, counts)


def _admit(
    channel: Channel, order: PlanChoices, keys: Ints
) -> tuple[Admission, list[int], tuple[TableProgress, ...]]:
    """Also gives, for every rank, how many rows it admitted and its counts."""
    shard, admission, needed, failure = order.shard, None, 0, None
    try:
        admission = shard.admit(keys, order.patience)
    except NoRoomError as error:
        needed = error.needed
    except Exception as error:
        failure = error
    shard.counts.rows = len(shard)
    try:
        table = channel.agree([len(keys), needed, shard.capacity, *astuple(shard.counts)], failure)
        totals, needs, capacities = table[:, :3].astype(np.int64).T.tolist()
        if any(needs):
            rank = needs.index(max(needs))
            raise _too_small(order.name, rank, capacities[rank], needs[rank], totals[rank])
    except Exception:
        if admission:
            shard.release(admission.slots)
        raise
    assert admission is not None
    return admission, totals, tuple(TableProgress(*row) for row in table[:, 3:].tolist())


def _too_small(name: str, rank: int, capacity: int, needed: int, batch: int) -> ValueError:
    cause = "this batch needs"
    if needed > batch:
        cause = "this batch and the lookups that still wait for the optimiser's step need"
    return ValueError(
        f"the cache of {name} holds {capacity} rows on rank {rank}, but {cause} {needed}. Set "
        f"cache_rows to at least {needed}. Batches differ, and loading rows ahead takes room for "
        f"three, so {4 * needed} or more is better."
    )
