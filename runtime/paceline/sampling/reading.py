"""What a loader's batches are to a step, and the source that reads them so."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.job.peers import Peers
from paceline.job.seams import DataSource
from paceline.sampling import shards
from paceline.sampling.by_cost import Cost
from paceline.sampling.deal import Dealer
from paceline.sampling.indexed import IndexedSource
from paceline.sampling.lanes import OwnStreams, ShardedStream
from paceline.sampling.order import Order
from paceline.sampling.source import length
from paceline.sampling.stream import StreamSource
from paceline.sampling.trading import MeasuredSource, Trader


@dataclass(frozen=True)
class Reading:
    """By default each batch of the loader is a step's, for all ranks together."""

    per_rank: bool = False
    """Each rank's loader gives that rank's batch, as under DDP. A step takes them all."""
    dispatched_to: int = 0
    """Rank 0 alone reads a stream, and takes a batch for each of so many ranks in turn."""
    accumulated: int = 1
    """A step takes so many batches in a row."""
    as_stock: bool = field(default=False, compare=False)
    """Each rank draws the random numbers that it would have. Not so if samples are dealt."""
    preloads: bool = field(default=False, compare=False)
    """A batch is loaded before the one before it is trained on, as Accelerate does."""
    has_begun: bool = field(default=False, compare=False)
    """Whether the script's loader would have had a pass already."""
    cost: Cost | None = field(default=None, compare=False)
    """Of each sample, if the script has given it."""

    def full_batch(self, loader: DataLoader[Any], ranks: int) -> int | None:
        """The samples in a step, if the loader says."""
        size = getattr(loader.batch_sampler, "batch_size", None)
        if not isinstance(size, int):
            return None
        samples = length(getattr(loader.batch_sampler, "sampler", None))
        loaders = self.dispatched_to or (ranks if self.per_rank else 1)
        return min(size * self.accumulated, samples or size * self.accumulated) * loaders


def open_source(
    loader: DataLoader[Any], peers: Peers, deal: Dealer, reading: Reading, *, ahead: bool = False
) -> DataSource:
    """Collective. `ahead` asks for one that can be drawn from ahead of training."""
    measure = reading.cost if callable(reading.cost) else None
    trader = Trader(loader, peers, deal, measure)
    if not isinstance(loader.dataset, IterableDataset):
        as_stock = reading.as_stock and reading.per_rank
        order = Order(
            loader,
            peers,
            per_rank=reading.per_rank,
            accumulated=reading.accumulated,
            as_stock=as_stock,
            has_begun=reading.has_begun,
        )
        if callable(reading.cost):
            return MeasuredSource(loader, peers, order, trader)
        preloads = as_stock and reading.preloads
        return IndexedSource(loader, peers, deal, order, preloads=preloads, costs=reading.cost)
    if reading != Reading():
        return OwnStreams(loader, peers, trader, reading.accumulated, reading.dispatched_to)
    if shards.is_sharded(loader.dataset) and not ahead:
        return ShardedStream(loader, peers, trader)
    return StreamSource(loader, peers, deal, measure)
