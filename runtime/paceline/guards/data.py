"""Checking that every rank has the same samples under the same indices, and does not pick its own.

Only rank 0's sampler is followed, and each rank looks up its part of those indices for itself.
"""

import contextlib
import copy
import itertools
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset

from paceline.common.nested import leaves
from paceline.job.peers import Peers
from paceline.job.session import Session
from paceline.sampling import randomness
from paceline.sampling.order import WINDOW, plain_indices
from paceline.sampling.source import length, worker_options

_SAMPLES = 16
_VALUES = 1024
"""Read from each tensor, evenly spaced."""

_TAKING_ALL = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)
# Samplers that drew at random would have had this many indices in common.
_CHANCE_OVERLAP = 7

Summary = list[float]
"""Numbers that stand for a sample. They differ a little if its values do."""


def _checked(session: Session) -> "weakref.WeakSet[DataLoader[Any]]":
    return weakref.WeakSet()


def check_same_data(loader: DataLoader[Any], session: Session) -> None:
    """Collective. For a loader whose batches are those of all ranks together."""
    peers, checked = session.peers, session.part(_checked)
    sizes = peers.gather((length(loader.dataset), loader.batch_size))
    for rank, (samples, batch) in enumerate(sizes):
        if (samples, batch) != sizes[0]:
            raise ValueError(
                f"rank 0 has {sizes[0][0]} samples in batches of {sizes[0][1]}, but rank {rank} "
                f"has {samples} in batches of {batch}. Give every rank the whole data set and the "
                "global batch size: Paceline divides each batch itself."
            )
    # A loader's samples are looked at once, however often it is split.
    if all(peers.gather(loader in checked)):
        return
    check_same_samples(loader, session)
    if _picks_own_samples(loader, peers):
        raise ValueError(
            "each rank's sampler picks other samples, and only rank 0's is followed, so most "
            "would never be seen. Give every rank a sampler over all the samples, and set "
            "batch_size to the batch of all ranks together."
        )
    checked.add(loader)


def check_same_samples(loader: DataLoader[Any], session: Session) -> None:
    """Collective. Any rank must be able to load any other's indices."""
    if session.peers.size == 1 or isinstance(loader.dataset, IterableDataset):
        return
    counts = session.peers.gather(length(loader.dataset))
    if odd := next((rank for rank, count in enumerate(counts) if count != counts[0]), None):
        raise ValueError(
            f"rank 0 has {counts[0]} samples, but rank {odd} has {counts[odd]}. Give every rank "
            "the whole data set, so that samples can move between them."
        )
    if counts[0]:
        with randomness.kept(randomness.generators_of(loader)):
            _check_samples(loader, counts[0], session.peers)


def samplers_differ(loader: DataLoader[Any], peers: Peers) -> bool:
    """Collective. Whether the ranks' samplers would give different batches, as they are seeded."""
    return len(set(peers.gather(hash(tuple(_an_epochs_indices(loader)))))) > 1


def _picks_own_samples(loader: DataLoader[Any], peers: Peers) -> bool:
    """Collective. Whether they divide the samples between them, and do not just draw at random."""
    count = None if isinstance(loader.dataset, IterableDataset) else length(loader.dataset)
    if peers.size == 1 or not count:
        return False
    batches, own = loader.batch_sampler, set[int]()
    if not (type(batches) is data.BatchSampler and type(batches.sampler) in _TAKING_ALL):
        own.update(_an_epochs_indices(loader, seed=0))
    first = peers.from_first(set(itertools.islice(own, 1 << 16)))
    likely = len(first) * len(own) / count >= _CHANCE_OVERLAP or len(own) * peers.size >= count
    return all(peers.gather(bool(first and own) and likely and first.isdisjoint(own))[1:])


def summarise(value: Any) -> Summary:
    found: Summary = []
    for leaf in leaves(value):
        if isinstance(leaf, str | bytes):
            found.append(zlib.crc32(repr(leaf).encode()) % 1000)
        elif isinstance(leaf, torch.Tensor):
            found.append(_weighted_sum(_spread(leaf)))
        elif isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__"):
            array = np.asarray(leaf)
            places = np.linspace(0, array.size - 1, min(array.size, _VALUES), dtype=np.int64)
            found.append(_weighted_sum(array.flat[places]) if array.dtype.kind in "biuf" else 0.0)
        elif hasattr(leaf, "to_dict"):  # A graph.
            found += summarise(leaf.to_dict())
    return found


def _spread(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_complex():
        return np.zeros(0)
    places = torch.arange(0, tensor.numel(), tensor.numel() // _VALUES + 1, device=tensor.device)
    return tensor.detach().reshape(-1)[places].double().cpu().numpy()


def _weighted_sum(values: Any) -> float:
    """By place, so that the same values in another order give another sum."""
    finite = np.nan_to_num(values.astype(np.float64), posinf=0.0, neginf=0.0)
    return float(np.abs(finite) @ np.linspace(1, 2, len(finite)) + finite.sum() / 2)


def _check_samples(loader: DataLoader[Any], count: int, peers: Peers) -> None:
    indices = sorted({n * (count - 1) // (_SAMPLES - 1) for n in range(_SAMPLES)})
    first, again = _load_twice(loader, indices)
    ranks = peers.gather((first, again, _subset_indices(loader.dataset)))
    # What differs between two loads is drawn from the data set's own generator, and says nothing.
    random = {place for first, again, _ in ranks for _, place in _differences(first, again)}
    for rank, (theirs, _, subsets) in enumerate(ranks):
        odd = [indices[n] for n, place in _differences(ranks[0][0], theirs) if place not in random]
        if odd or subsets != ranks[0][2]:
            which = f"under index {odd[0]}" if odd else "in their Subset"
            raise ValueError(
                f"ranks 0 and {rank} hold other samples {which}. Every rank must build the same "
                "data set: set the same seed on all before splitting, shuffling or generating "
                "it, sort lists of files, and do not divide it by rank."
            )


def steady_summaries(loader: DataLoader[Any], count: int) -> list[Summary]:
    """Those of a few samples, without what the data set draws from a generator of its own."""
    first, again = _load_twice(loader, [n * (count - 1) // (_SAMPLES - 1) for n in range(_SAMPLES)])
    random = {place for _, place in _differences(first, again)}
    return [[value for place, value in enumerate(each) if place not in random] for each in first]


def _differences(one: Sequence[Summary], other: Sequence[Summary]) -> Iterator[tuple[int, int]]:
    """Each is a sample's number and a place in it. Processors may round a transform differently."""
    for number, (ours, theirs) in enumerate(zip(one, other, strict=True)):
        for place, (a, b) in enumerate(zip(ours, theirs, strict=False)):
            if abs(a - b) > 1e-5 * max(abs(a), abs(b)):
                yield number, place


def _subset_indices(dataset: Any) -> list[int]:
    found = []
    while isinstance(dataset, Subset):
        found.append(zlib.crc32(repr(plain_indices(dataset.indices)).encode()))
        dataset = dataset.dataset
    return found


class _Summarising:
    """Stands in for a collate function. In a worker it loads the samples there, as it should."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self._dataset, self._indices = dataset, indices

    def __call__(self, _: object = None) -> list[list[Summary]]:
        worker = data.get_worker_info()
        dataset = worker.dataset if worker else self._dataset
        return [[self._load(dataset, index) for index in self._indices] for _ in range(2)]

    def _load(self, dataset: Any, index: int) -> Summary:
        randomness.seed_all(index)
        try:
            return summarise(dataset[index])
        except Exception:  # It may have keys of another kind, or be one that training skips.
            return []


def _load_twice(loader: DataLoader[Any], indices: Sequence[int]) -> list[list[Summary]]:
    load = _Summarising(loader.dataset, indices)
    if not loader.num_workers:
        return load()
    # A data set that opens its files on first use must not do so in the workers' parent.
    options = worker_options(loader)
    options.update(num_workers=1, persistent_workers=False)
    with contextlib.suppress(Exception):
        (found,) = DataLoader(loader.dataset, batch_sampler=[[]], collate_fn=load, **options)
        return list(found)
    return [[[] for _ in indices]] * 2


def _an_epochs_indices(loader: DataLoader[Any], seed: int | None = None) -> list[int]:
    """From a copy, since a sampler may count its epochs."""
    with contextlib.suppress(Exception), randomness.kept(randomness.generators_of(loader)):
        sampler: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        if seed is not None:
            randomness.seed_all(seed)
        indices = itertools.chain.from_iterable(map(plain_indices, sampler))
        most = WINDOW if length(sampler) else 1 << 14
        return [index for index in itertools.islice(indices, most) if isinstance(index, int)]
    return []
