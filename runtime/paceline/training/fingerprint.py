"""A few numbers by which a later process knows a data set again."""

import zlib
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.guards.data import steady_summaries
from paceline.sampling import randomness
from paceline.sampling.order import plain_indices
from paceline.sampling.source import length, samplers_of


def fingerprint(loader: DataLoader[Any]) -> list[float]:
    """Not collective. A stream gives none, since reading it would use it up."""
    count = None if isinstance(loader.dataset, IterableDataset) else length(loader.dataset)
    if not count:
        return []
    subsets = (getattr(sampler, "indices", None) for sampler in samplers_of(loader))
    folds = [sorted(plain_indices(s)) for s in subsets if hasattr(s, "__len__")]
    with randomness.kept(randomness.generators_of(loader)):
        samples = steady_summaries(loader, count)
    return [*divmod(count, 1000), zlib.crc32(repr(folds).encode()) % 1000, *map(sum, samples)]
