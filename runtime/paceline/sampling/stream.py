"""An iterable data set: every rank reads the whole stream, and collates only its own samples.

That is exact only if all ranks read the same stream, so they compare every batch.
"""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

from torch.utils.data import DataLoader

from paceline.job.peers import Peers
from paceline.job.seams import Part
from paceline.sampling import randomness
from paceline.sampling.collation import Collator
from paceline.sampling.deal import Deal, Dealer
from paceline.sampling.reader import Item, Place, Reader, fingerprint
from paceline.sampling.source import batches_of
from paceline.sampling.trading import Measure


class StreamSource:
    def __init__(
        self, loader: DataLoader[Any], peers: Peers, deal: Dealer, measure: Measure | None
    ) -> None:
        self._measure = measure
        self._peers, self._deal, self._collate = peers, deal, Collator(loader)
        self._generators = randomness.generators_of(loader)
        self._reader = Reader(loader, loader.dataset, functools.partial(batches_of, loader))
        self._reading: Future[Item] | None = None

    def begin(self, saved: Place | None = None, skip: int = 0) -> None:
        self.end()
        start = self._peers.from_first(randomness.capture(self._generators))
        # All open the stream from rank 0's random state, but only rank 0 keeps what that leaves.
        with randomness.kept(self._generators) if self._peers.rank else contextlib.nullcontext():
            self._reader.begin(start, saved)
            for _ in range(skip):
                self._reader.take()

    def has_next(self) -> bool:
        place = self.state()
        check_alike(self._peers, self._reader.peek(), f"batch {place['taken']}")
        return bool(self._reader.peek())

    def take(self) -> Part:
        return self._load(*self._divide())

    def take_later(self, loading: Executor) -> Part:
        samples, deal, place = self._divide()
        batch = loading.submit(self._load, samples, deal, place)
        self._reading = loading.submit(self._reader.peek)
        return Part(batch, deal.shares, place, sizes=deal.sizes)

    def end(self) -> None:
        self._reading = None
        self._reader.end()

    def state(self, held: Sequence[Part] = ()) -> Place:
        if held:
            place: Place = held[0].origin
            return place
        if self._reading:
            self._reading.result()
        return self._reader.place()

    def _divide(self) -> tuple[Item, Deal, Place]:
        place, (samples,) = self._reader.place(), self._reader.take()
        costs = [*map(float, map(self._measure, samples))] if self._measure else None
        return samples, self._deal(len(samples), None, costs), place

    def _load(self, samples: Item, deal: Deal, place: Place) -> Part:
        pieces = deal.in_pieces(deal.samples_of(self._peers.rank, samples))
        return deal.part([self._collate(piece, samples) for piece in pieces], place)


def check_alike(peers: Peers, samples: Item, where: str) -> None:
    """Collective."""
    table = peers.start_gather([fingerprint(samples)])()
    if (table != table[0]).any():
        raise RuntimeError(
            f"ranks 0 and {(table != table[0]).argmax()} read different samples in {where} of "
            "the IterableDataset. Paceline divides each batch itself, so every rank must read "
            "the same stream: do not shard it by rank, give it its own generator with the same "
            "seed everywhere, and use the same num_workers."
        )
