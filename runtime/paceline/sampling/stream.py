"""An iterable data set: every rank reads the whole stream, and collates only its own samples.

That is exact only if all ranks read the same stream, so they compare every batch.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline import devices
from paceline._compat import pin_memory
from paceline.balance.shares import Shares
from paceline.peers import Peers
from paceline.reporting.log import logger
from paceline.sampling import randomness
from paceline.sampling.collation import Counting
from paceline.sampling.source import Cut, own_samples, worker_options
from paceline.seams import Part


class StreamState(TypedDict):
    """A place in a stream, as a checkpoint stores it."""

    start: randomness.State
    taken: int
    next: int
    """The fingerprint of the batch that follows."""


class StreamSource:
    def __init__(self, loader: DataLoader[Any], peers: Peers, cut: Cut, *, least: int) -> None:
        self._original, self._peers, self._cut, self._least = loader, peers, cut, least
        self._counting = Counting(loader.collate_fn)
        self._generators = randomness.generators_of(loader)
        self._loader = DataLoader(
            loader.dataset,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=list,
            generator=loader.generator,
            **worker_options(loader),
        )
        self._batches: Iterator[list[Any]] = iter(())
        self._samples: list[Any] = []
        self._reading: Future[list[Any]] | None = None
        self._start: randomness.State = {}
        self._taken = 0

    def begin(self, saved: StreamState | None = None) -> None:
        self.end()
        self._taken = saved["taken"] if saved else 0
        here = randomness.capture(self._generators)
        self._start = saved["start"] if saved else self._peers.from_first(here)
        with self._drawing_as_rank_0(keep=self._peers.rank == 0):
            self._batches = iter(self._loader)
            self._samples = next(itertools.islice(self._batches, self._taken, None), [])
        if saved and saved["next"] != _fingerprint(self._samples) and self._peers.rank == 0:
            logger.warning(
                "the data set gave another stream than before the resume, so this epoch may "
                "repeat or skip samples. Seed it from the epoch number."
            )

    def has_next(self) -> bool:
        if self._reading:
            self._samples, self._reading = self._reading.result(), None
        self._samples = self._samples or next(self._batches, [])
        table = self._peers.start_gather([_fingerprint(self._samples)])()
        if (table != table[0]).any():
            raise RuntimeError(
                f"ranks 0 and {(table != table[0]).argmax()} read different samples in batch "
                f"{self._taken} of the IterableDataset. Paceline divides each batch itself, so "
                "every rank must read the same stream: do not shard it by rank, give it its own "
                "generator with the same seed everywhere, and use the same num_workers."
            )
        return bool(self._samples)

    def take(self) -> Part:
        return self._collate(*self._divide())

    def take_later(self, loading: Executor) -> Part:
        origin = _fingerprint(self._samples)
        samples, shares = self._divide()
        batch, batches = loading.submit(self._collate, samples, shares), self._batches
        self._reading = loading.submit(lambda: next(batches, []))
        return Part(batch, shares, origin)

    def end(self) -> None:
        self._batches, self._samples, self._reading = iter(()), [], None

    def state(self, held: Sequence[Part] = ()) -> StreamState:
        following = held[0].origin if held else _fingerprint(self._samples)
        return {"start": self._start, "taken": self._taken - len(held), "next": following}

    def _divide(self) -> tuple[list[Any], Shares]:
        samples, self._samples = self._samples, []
        self._taken += 1
        return samples, self._cut(len(samples))

    def _collate(self, samples: list[Any], shares: Shares) -> Part:
        collate = self._counting
        own = own_samples(samples, shares, self._peers.rank, self._least)
        batch, dropped = collate(list(own))
        if batch is None and dropped:
            batch, dropped = collate.stand_in(own, samples)
        if self._original.pin_memory and devices.gpu_count():
            batch = pin_memory(batch)
        return Part(batch, shares, dropped=dropped)

    @contextlib.contextmanager
    def _drawing_as_rank_0(self, *, keep: bool) -> Iterator[None]:
        """Open the stream from one random state, so that its shuffles and workers' seeds agree."""
        own = randomness.capture(self._generators)
        randomness.restore(self._start, self._generators)
        yield
        if not keep:
            randomness.restore(own, self._generators)


def _fingerprint(samples: list[Any]) -> int:
    return _digest([len(samples), samples[:1], samples[-1:]], 0)


def _digest(value: Any, crc: int) -> int:
    """A checksum of a spread of the values inside. Objects of other kinds add nothing."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().reshape(-1)[:: max(1, value.numel() // 256)].cpu()
        return _digest((flat.float() if flat.is_floating_point() else flat).numpy(), crc)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        flat_values = value.reshape(-1)[:: max(1, value.size // 256)]
        return zlib.crc32(flat_values.tobytes(), crc)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value[:256]:
            crc = _digest(item, crc)
        return crc
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), crc)
    return crc
