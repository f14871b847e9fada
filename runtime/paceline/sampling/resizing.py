"""Keeping a converted script's global batch when it resumes on another number of processes.

Rank 0 runs the samplers that the earlier ranks had, and Paceline divides their joined batches.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class EarlierRanks:
    """A batch sampler. Each batch holds one of each earlier rank's."""

    def __init__(self, sampler: Any, batch: int, ranks: Callable[[], Sequence[Any]]) -> None:
        """`ranks` gives their batch samplers afresh. Trainers set the epoch on `sampler`."""
        self.sampler, self.batch_size, self._ranks = sampler, batch * len(ranks()), ranks

    def __len__(self) -> int:
        return len(self._ranks()[0])

    def __iter__(self) -> Iterator[list[Any]]:
        for batches in itertools.zip_longest(*self._ranks(), fillvalue=()):
            yield list(itertools.chain.from_iterable(batches))


def has_plain_distributed_sampler(loader: DataLoader[Any]) -> bool:
    batches: Any = loader.batch_sampler
    kinds = type(batches), type(getattr(batches, "sampler", None))
    return kinds == (BatchSampler, DistributedSampler)


def of_distributed_sampler(batches: Any, count: int) -> EarlierRanks:
    def of_rank(rank: int) -> BatchSampler:
        own = batches.sampler
        sampler: Any = DistributedSampler(
            own.dataset, count, rank, own.shuffle, own.seed, own.drop_last
        )
        sampler.set_epoch(own.epoch)
        return BatchSampler(sampler, batches.batch_size, batches.drop_last)

    return EarlierRanks(batches.sampler, batches.batch_size, lambda: [*map(of_rank, range(count))])


def of_shards(batches: Any, count: int, shard: Callable[[Any, int], Any]) -> EarlierRanks:
    """`shard` takes one rank's part of `batches`. All must see the same pass over them."""

    def ranks() -> list[Any]:
        passes = itertools.tee(_lazily(batches), count)
        return [shard(_OnePass(batches, one), rank) for rank, one in enumerate(passes)]

    return EarlierRanks(getattr(batches, "sampler", None), batches.batch_size, ranks)


def with_batch_sampler(loader: DataLoader[Any], batches: EarlierRanks) -> DataLoader[Any]:
    other = copy.copy(loader)
    vars(other)["batch_sampler"] = batches  # DataLoader refuses to have it set.
    return other


def _lazily(batches: Iterable[Any]) -> Iterator[Any]:
    yield from batches


class _OnePass:
    def __init__(self, batches: Any, one: Iterator[Any]) -> None:
        self._batches, self._one = batches, one
        self.batch_size, self.drop_last = batches.batch_size, getattr(batches, "drop_last", False)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        return map(list, self._one)
