"""Dealing samples that the ranks have already read, and sending each to its rank."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.balance.shares import Shares
from paceline.job.peers import Peers
from paceline.job.seams import Part
from paceline.sampling.collation import Collator
from paceline.sampling.deal import Deal, Dealer, evenly
from paceline.sampling.indexed import IndexedSource
from paceline.sampling.order import Order, OrderState

Measure = Callable[[Any], float]
"""A sample's cost."""


class Trader:
    def __init__(
        self, loader: DataLoader[Any], peers: Peers, deal: Dealer, measure: Measure | None
    ) -> None:
        self._peers, self._deal, self._measure = peers, deal, measure
        self._collate = Collator(loader)

    def part(
        self, here: dict[int, Any], size: int, stock: Shares | None, origin: Any, *, is_own: bool
    ) -> Part:
        """Collective. `here` is by place in the batch, and `is_own` if as `stock` has it."""
        peers, costs = self._peers, None
        if self._measure:
            known = torch.zeros(size, dtype=torch.float64, device="cpu")
            known[[*here]] = known.new_tensor([float(self._measure(s)) for s in here.values()])
            costs = peers.sum(known).tolist()
        deal = self._deal(size, stock, costs)
        wanted = [deal.samples_of(rank, range(size)) for rank in range(peers.size)]
        parcels = [{place: here[place] for place in places if place in here} for places in wanted]
        if not (deal.is_stock and is_own):
            for parcel in peers.swap(parcels):
                here |= parcel
        pieces = deal.in_pieces([here[place] for place in wanted[peers.rank]])
        return deal.part([self._collate(piece, here.values()) for piece in pieces], origin)


class MeasuredSource:
    """A map-style data set whose samples show their cost. Each is read once, by some rank."""

    def __init__(self, loader: DataLoader[Any], peers: Peers, order: Order, trader: Trader) -> None:
        self._rank, self._ranks, self._trader = peers.rank, peers.size, trader
        self._reading = IndexedSource(loader, peers, self._evenly, order, collates=False)
        self.has_next, self.end = self._reading.has_next, self._reading.end

    def begin(self, saved: OrderState | None = None, skip: int = 0) -> None:
        self._reading.begin(saved, skip)

    def take(self) -> Part:
        read = self._reading.take()
        start = sum(read.shares[: self._rank])
        here = dict(enumerate(read.batch[: read.shares[self._rank]], start))
        return self._trader.part(here, sum(read.shares), None, read.origin, is_own=False)

    def take_later(self, loading: Executor) -> Part:
        raise ValueError("embedding tables read ahead, so give cost as a list by index")

    def state(self, held: Sequence[Part] = ()) -> OrderState:
        return self._reading.state(held)

    def _evenly(self, size: int, *_: Any) -> Deal:
        return Deal(evenly(size, self._ranks), self._rank)
