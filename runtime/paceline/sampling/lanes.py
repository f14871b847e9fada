"""Streams that are read once by all ranks together.

A lane is a stream that one rank reads. A step's batch is some samples of each lane, in the lanes'
order.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from paceline.balance.shares import Shares
from paceline.job.peers import Peers
from paceline.job.seams import Part, Scattered
from paceline.sampling import randomness, shards
from paceline.sampling.deal import evenly
from paceline.sampling.reader import Item, Place, Reader
from paceline.sampling.source import batches_of
from paceline.sampling.stream import check_alike
from paceline.sampling.trading import Trader

_Held = dict[int, list[Any]]
"""This rank's samples of the next batch, by lane."""


class _Lanes(ABC):
    def __init__(self, loader: DataLoader[Any], peers: Peers, trader: Trader) -> None:
        self._loader, self._peers, self._trader = loader, peers, trader
        self._generators = randomness.generators_of(loader)
        self._readers: dict[int, Reader] = {}
        self._own_lanes = False
        """Whether the next batch has samples of every lane, each read by the rank of its number."""
        self._next: tuple[_Held, Shares] | None = None
        self._places = Scattered(lanes={})

    def begin(self, saved: Scattered | None = None, skip: int = 0) -> None:
        self.end()
        self._open(saved or {})
        for _ in range(skip):
            if not any(self._read()[1]):
                break
        self._places = self._places_now()

    def has_next(self) -> bool:
        self._next = self._next or self._read()
        return any(self._next[1])

    def take(self) -> Part:
        assert self._next is not None
        (held, sizes), self._next = self._next, None
        origin, self._places = self._places, self._places_now()
        starts = [0, *itertools.accumulate(sizes)]
        here = {starts[lane] + n: sample for lane in held for n, sample in enumerate(held[lane])}
        stock = self._stock(sizes)
        return self._trader.part(here, starts[-1], stock, origin, is_own=self._own_lanes)

    def take_later(self, loading: Executor) -> Part:
        raise ValueError("embedding tables need a stream that is the same on every rank")

    def end(self) -> None:
        self._next, self._places = None, Scattered(lanes={})
        for reader in self._readers.values():
            reader.end()

    def state(self, held: Sequence[Part] = ()) -> Scattered:
        return held[0].origin if held else self._places

    @abstractmethod
    def _open(self, saved: dict[str, Any]) -> None: ...

    @abstractmethod
    def _read(self) -> tuple[_Held, Shares]:
        """Collective. The next batch, and how many samples it has from each lane."""

    def _stock(self, sizes: Shares) -> Shares | None:
        return None

    def _places_now(self) -> Scattered:
        return Scattered(lanes={lane: reader.place() for lane, reader in self._readers.items()})

    def _tell(self, counts: dict[int, int], size: int) -> NDArray[np.int64]:
        """Collective. All ranks' counts by their numbers, of which no two ranks give the same."""
        row = np.zeros(size)
        row[list(counts)] = list(counts.values())
        return np.asarray(self._peers.start_gather(row)().sum(axis=0), np.int64)


class ShardedStream(_Lanes):
    """Its shards are divided into lanes. Those that are left make up for one that has ended."""

    def __init__(self, loader: DataLoader[Any], peers: Peers, trader: Trader) -> None:
        super().__init__(loader, peers, trader)
        self._count = min(shards.most_parts(loader.dataset), peers.first_size)
        self._batch: int = loader.batch_size or 1
        self._living = np.zeros(0, np.int64)
        self._checked = False

    def _open(self, saved: dict[str, Any]) -> None:
        places: dict[int, Place] = saved.get("lanes", {})
        if saved and not places:  # From when every rank read all of it, a batch at a time.
            places = {0: Place(start=saved["start"], taken=saved["taken"] * self._batch, next=None)}
        # The order depends on the number of lanes, so a job that is resized keeps it.
        self._count = len(places) or self._count
        if self._count > 1 and not self._checked:
            self._check_alike()
        self._readers = {}
        for lane in range(self._peers.rank, self._count, self._peers.size):
            stream = shards.part(self._loader.dataset, self._count, lane)
            self._readers[lane] = reader = Reader(self._loader, stream, self._samples)
            reader.begin(randomness.capture(self._generators), places.get(lane))
        self._count_held({})

    def _read(self) -> tuple[_Held, Shares]:
        held: _Held = {lane: [] for lane in self._readers}
        sizes: Shares = (0,) * self._count
        while (missing := self._batch - sum(sizes)) and len(self._living):
            quotas = evenly(missing, len(self._living))
            for lane, quota in zip(self._living.tolist(), quotas, strict=True):
                if quota and lane in held:
                    held[lane] += [sample for (sample,) in self._readers[lane].take(quota)]
            sizes = self._count_held(held)
        return ({}, ()) if missing and self._loader.drop_last else (held, sizes)

    def _count_held(self, held: _Held) -> Shares:
        """Collective. It also finds which lanes have more."""
        more = {self._count + lane: int(bool(r.peek())) for lane, r in self._readers.items()}
        told = self._tell({lane: len(held[lane]) for lane in held} | more, 2 * self._count)
        self._living = np.flatnonzero(told[self._count :])
        return tuple(told[: self._count].tolist())

    def _samples(self, stream: Any) -> Iterator[Item]:
        # Without workers nothing may be read ahead, or the stream's own state would be ahead too.
        size = -(-self._batch // self._count) if self._loader.num_workers else 1
        batches = batches_of(self._loader, stream, batch_size=size, drop_last=False)
        return ([sample] for batch in batches for sample in batch)

    def _check_alike(self) -> None:
        """No two ranks will read the same shard again, so they compare one sample now."""
        with randomness.kept(self._generators):
            randomness.seed_all(0)
            first = next(self._samples(shards.part(self._loader.dataset, 1, 0)), [])
        check_alike(self._peers, first, "the first batch")
        self._checked = True


class OwnStreams(_Lanes):
    """A converted script's streams, read just as they would be without Paceline."""

    def __init__(
        self,
        loader: DataLoader[Any],
        peers: Peers,
        trader: Trader,
        accumulated: int,
        dispatched_to: int,
    ) -> None:
        super().__init__(loader, peers, trader)
        self._accumulated, self._dispatched = accumulated, bool(dispatched_to)
        self._count = dispatched_to or peers.size
        self._from_the_start = True
        if not (dispatched_to and peers.rank):
            self._readers[peers.rank] = Reader(loader, loader.dataset, self._steps)
        self._unread = shards.part(loader.dataset, 1, 0) if dispatched_to else None

    def _open(self, saved: dict[str, Any]) -> None:
        places = saved.get("lanes", {})
        if places and len(places) != (1 if self._dispatched else self._count):
            raise ValueError(
                f"the checkpoint is from the middle of an epoch in which {len(places)} ranks each "
                f"read a stream of their own, so it cannot go on with {self._count}"
            )
        self._from_the_start = not places
        for lane, reader in self._readers.items():
            reader.begin(randomness.capture(self._generators), places.get(lane))

    def _read(self) -> tuple[_Held, Shares]:
        held: _Held = {}
        for first, reader in self._readers.items():
            held = dict(enumerate(itertools.chain(*reader.take()), start=first))
        sizes = self._tell({lane: len(samples) for lane, samples in held.items()}, self._count)
        self._own_lanes = not self._dispatched and bool(sizes.all())
        return held, tuple(sizes.tolist())

    def _stock(self, sizes: Shares) -> Shares | None:
        return sizes

    def _steps(self, stream: Any) -> Iterator[Item]:
        """Each item is a list of samples for each lane that this rank reads."""
        batches = batches_of(self._loader, stream)
        rounds = self._dispatch(batches) if self._dispatched else ([batch] for batch in batches)
        while step := list(itertools.islice(rounds, self._accumulated)):
            yield [list(itertools.chain(*lane)) for lane in zip(*step, strict=True)]

    def _dispatch(self, batches: Iterator[Item]) -> Iterator[list[Item]]:
        """As Accelerate does: the last samples are dropped, or padded with the stream's first."""
        count, first = self._count, None
        while taken := list(itertools.islice(batches, count)):
            if len(taken) < count and self._loader.drop_last:
                return
            samples = list(itertools.chain(*taken))
            first = first or (samples[:count] if self._from_the_start else None)
            size = -(-len(samples) // count)
            if len(samples) % count:
                samples += first or self._first_samples()
            yield [samples[lane * size : (lane + 1) * size] for lane in range(count)]

    def _first_samples(self) -> Item:
        samples = itertools.chain.from_iterable(batches_of(self._loader, self._unread))
        return list(itertools.islice(samples, self._count))
