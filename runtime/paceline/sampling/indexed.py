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

from paceline.balance.speed import Floats
from paceline.job.peers import Peers
from paceline.job.seams import Part
from paceline.sampling import randomness
from paceline.sampling.collation import Collated, Counting
from paceline.sampling.deal import Deal, Dealer
from paceline.sampling.order import Order, OrderState
from paceline.sampling.packed import Indices, stock_shares
from paceline.sampling.source import worker_options


class _Feed:
    """The batch sampler of the loader that does the work."""

    def __init__(self) -> None:
        self.queue: deque[Indices] = deque()

    def __iter__(self) -> Iterator[Indices]:
        while self.queue:
            yield self.queue.popleft()


class IndexedSource:
    def __init__(
        self,
        loader: DataLoader[Any],
        peers: Peers,
        deal: Dealer,
        order: Order,
        *,
        preloads: bool = False,
        collates: bool = True,
        costs: Floats | None = None,
    ) -> None:
        self._costs = costs
        self._rank, self._deal, self._order = peers.rank, deal, order
        self._depth = max(peers.gather(loader.num_workers * (loader.prefetch_factor or 0)))
        self._preloads = preloads and not self._depth  # Workers draw from their own generators.
        self._depth += self._preloads
        self._preloaded: Part | None = None
        self.preloaded_from: randomness.State | None = None
        """The random state in which the next batch was loaded, or is to be after a resume."""
        self._planned: deque[tuple[Indices, Deal]] = deque()
        self._feed = _Feed()
        self._collate = Counting(loader.collate_fn if collates else list)
        self._seeds = torch.Generator()
        self._loader = DataLoader(
            loader.dataset,
            batch_sampler=self._feed,
            collate_fn=self._collate,
            pin_memory=loader.pin_memory and collates,
            generator=self._seeds,
            **worker_options(loader),
        )
        self._loaded: Iterator[Any] | None = None

    def begin(self, saved: OrderState | None = None, skip: int = 0) -> None:
        self.end()
        self._order.begin(saved, skip)
        # Workers of different ranks must not draw the same augmentations.
        resumed = bool(saved or skip)
        self._seeds.manual_seed(randomness.derive_seed(self._order.seed, self._rank, resumed))
        if self._order.seed_source is not None and not resumed:
            self._seeds.set_state(self._order.seed_source)

    def has_next(self) -> bool:
        while len(self._planned) <= self._depth and (indices := self._order.next()):
            costs = None if self._costs is None else self._costs[indices].tolist()
            deal = self._deal(len(indices), stock_shares(indices), costs)
            self._planned.append((indices, deal))
            self._feed.queue += self._own_pieces(indices, deal)
        return bool(self._planned)

    def take(self) -> Part:
        planned = self._planned.popleft()
        part = self._preloaded or self._load_as_before(*planned)
        self._preloaded = self.preloaded_from = None
        if self._preloads and self._planned:
            self.preloaded_from = randomness.capture(())
            self._preloaded = self._load(self._batches(), *self._planned[0])
        return part

    def take_later(self, loading: Executor) -> Part:
        indices, deal = self._planned.popleft()
        batch = loading.submit(self._load, self._batches(), indices, deal)
        return Part(batch, deal.shares, indices, sizes=deal.sizes)

    def end(self) -> None:
        self._loaded = self._preloaded = self.preloaded_from = None
        self._planned.clear()
        self._feed.queue.clear()

    def state(self, held: Sequence[Part] = ()) -> OrderState:
        planned = [indices for indices, _ in self._planned]
        return self._order.state([part.origin for part in held] + planned)

    def _load_as_before(self, indices: Indices, deal: Deal) -> Part:
        if self.preloaded_from is None:
            return self._load(self._batches(), indices, deal)
        with randomness.kept(()):
            randomness.restore(self.preloaded_from, ())
            return self._load(self._batches(), indices, deal)

    def _own_pieces(self, indices: Indices, deal: Deal) -> list[Indices]:
        return deal.in_pieces(deal.samples_of(self._rank, indices))

    def _load(self, batches: Iterator[Collated], indices: Indices, deal: Deal) -> Part:
        pieces, dataset = [], self._loader.dataset
        for own in self._own_pieces(indices, deal):
            collated = next(batches)
            if collated.batch is None and collated.dropped:
                others = (dataset[index] for index in indices)
                collated = self._collate.stand_in([dataset[index] for index in own], others)
            pieces.append(collated)
        return deal.part(pieces, indices)

    def _batches(self) -> Iterator[Any]:
        if self._loaded is None:
            self._loaded = iter(self._loader)
        return self._loaded
