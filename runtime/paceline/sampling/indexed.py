"""A map-style data set: each rank loads only its own samples of each batch.

Loader workers fetch several batches ahead. So a batch's shares are fixed when it is planned, as far
ahead as the deepest rank prefetches, and stay with it until it is trained on.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.balance.shares import Shares
from paceline.peers import Peers
from paceline.sampling import randomness
from paceline.sampling.collation import Collated, Counting
from paceline.sampling.order import Indices, Order, OrderState
from paceline.sampling.source import Cut, own_samples, worker_options
from paceline.seams import Part


class _Feed:
    """The batch sampler of the loader that does the work."""

    def __init__(self) -> None:
        self.queue: deque[Indices] = deque()

    def __iter__(self) -> Iterator[Indices]:
        while self.queue:
            yield self.queue.popleft()


class IndexedSource:
    def __init__(self, loader: DataLoader[Any], peers: Peers, cut: Cut, *, least: int) -> None:
        self._rank, self._cut, self._least = peers.rank, cut, least
        self._order = Order(loader, peers)
        self._depth = max(peers.gather(loader.num_workers * (loader.prefetch_factor or 0)))
        self._planned: deque[tuple[Indices, Shares]] = deque()
        self._feed = _Feed()
        self._collate = Counting(loader.collate_fn)
        self._seeds = torch.Generator()
        self._loader = DataLoader(
            loader.dataset,
            batch_sampler=self._feed,
            collate_fn=self._collate,
            pin_memory=loader.pin_memory,
            generator=self._seeds,
            **worker_options(loader),
        )
        self._loaded: Iterator[Any] | None = None

    def begin(self, saved: OrderState | None = None) -> None:
        self.end()
        self._order.begin(saved)
        # Workers of different ranks must not draw the same augmentations.
        self._seeds.manual_seed(randomness.derive_seed(self._order.seed, self._rank, bool(saved)))

    def has_next(self) -> bool:
        while len(self._planned) <= self._depth and (indices := self._order.next()):
            shares = self._cut(len(indices))
            self._planned.append((indices, shares))
            self._feed.queue.append(own_samples(indices, shares, self._rank, self._least))
        return bool(self._planned)

    def take(self) -> Part:
        return self._load(self._batches(), *self._planned.popleft())

    def take_later(self, loading: Executor) -> Part:
        indices, shares = self._planned.popleft()
        return Part(loading.submit(self._load, self._batches(), indices, shares), shares, indices)

    def end(self) -> None:
        self._loaded = None
        self._planned.clear()
        self._feed.queue.clear()

    def state(self, held: Sequence[Part] = ()) -> OrderState:
        planned = [indices for indices, _ in self._planned]
        return self._order.state([part.origin for part in held] + planned)

    def _load(self, batches: Iterator[Collated], indices: Indices, shares: Shares) -> Part:
        collated, own = next(batches), own_samples(indices, shares, self._rank, self._least)
        if collated.batch is None and collated.dropped:
            dataset = self._loader.dataset
            others = (dataset[index] for index in indices)
            collated = self._collate.stand_in([dataset[index] for index in own], others)
        return Part(collated.batch, shares, dropped=collated.dropped)

    def _batches(self) -> Iterator[Any]:
        if self._loaded is None:
            self._loaded = iter(self._loader)
        return self._loaded
