"""An epoch's batches of indices. Rank 0 runs the script's own sampler, and tells the others.

Samplers that ran on every rank would disagree as soon as dropout had drawn different amounts of
random numbers on each. In a converted script they must, since each picks its own rank's samples. A
step's batch is then all of theirs, joined in the ranks' order.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline.common.log import logger
from paceline.job.peers import Peers
from paceline.sampling import randomness
from paceline.sampling.packed import Indices, Joined, Packed
from paceline.sampling.source import draw_seed, length

WINDOW = 1 << 21
"""The most indices drawn ahead. Most epochs fit whole, and so are stored whole in a checkpoint."""

ENDLESS_WINDOW = 1 << 14
"""The same for a sampler that has no length."""


_GATHERED = 4096
"""The batches of all ranks together that travel in one message."""


class OrderState(TypedDict):
    """The rest of an epoch, as a checkpoint stores it."""

    ahead: dict[str, Any]
    exhausted: bool
    """Whether `ahead` is all of the rest. If not, the fields below find the sampler's place."""
    seed: int
    start: dict[str, Any]
    drawn: int
    last_drawn: int
    stock: NotRequired[torch.Tensor]
    """In a converted script, each rank's own number of samples in each batch of `ahead`."""


class Order:
    def __init__(
        self,
        loader: DataLoader[Any],
        peers: Peers,
        *,
        per_rank: bool = False,
        accumulated: int = 1,
        as_stock: bool = False,
        has_begun: bool = False,
    ) -> None:
        """Collective. A batch is `accumulated` of the sampler's in a row."""
        self._loader, self._peers = loader, peers
        self._per_rank, self._accumulated = per_rank, accumulated
        self._draws = per_rank or peers.rank == 0
        self._seeded_alike = _seeded_alike(peers) if per_rank and not as_stock else []
        self._generators = randomness.generators_of(loader)
        self._ahead, self._must_replay = Packed.of([]), False
        self._exhausted = True
        self._begun = has_begun
        self.seed = 0
        """The seed that the script's loader would have given its workers."""
        self.seed_source: torch.Tensor | None = None
        """In a stock run's fresh epoch, the state of the generator that gave that seed."""
        self._as_stock = as_stock
        self._batches: Iterator[Indices] = iter(())
        """Only of a rank that draws."""
        self._start: dict[str, Any] = {}
        self._drawn = 0
        self._last_drawn = 0

    def begin(self, saved: OrderState | None, skip: int = 0) -> None:
        self._ahead, self._must_replay = Packed.of([]), False
        self._exhausted = False
        if saved:
            self._take_up(saved)
        elif self._draws:
            self._draw_alike()
            again = self._begun and self._loader.persistent_workers
            self._start = {"random": randomness.capture(self._generators), "again": again}
            self._open()
        self._begun = True
        if not saved:
            self._refill()
        for _ in range(skip):
            self.next()

    def next(self) -> Indices | None:
        if not self._ahead and not self._exhausted:
            self._refill()
        return self._ahead.take() if self._ahead else None

    def state(self, held: Iterable[Indices]) -> OrderState:
        """`held` are batches that were taken from here but not yet trained on."""
        left = self._ahead.after([*held])
        state: OrderState = {
            "ahead": {"indices": left.indices, "sizes": left.sizes},
            "exhausted": self._exhausted,
            "seed": self.seed,
            "start": self._start,
            "drawn": self._drawn,
            "last_drawn": self._last_drawn,
        }
        if left.stock is not None:
            state["stock"] = left.stock
        return state

    def _open(self) -> None:
        """Draw random numbers exactly as a DataLoader does, so that the order is the same."""
        loader = self._loader
        assert loader.batch_sampler is not None
        self._drawn = 0
        self._batches = iter(loader.batch_sampler)
        if not self._start["again"]:
            if self._as_stock:
                self.seed_source = (loader.generator or torch.default_generator).get_state()
            self.seed = draw_seed(loader.generator)
            if loader.num_workers:
                self._batches = iter(loader.batch_sampler)
        self._batches = _in_runs(self._batches, self._accumulated)
        if self._per_rank:
            self._batches = _gathered(self._batches, self._peers)

    def _draw_alike(self) -> None:
        """Had no samples been dealt, generators that were seeded alike would have stayed so."""
        if self._seeded_alike:
            own = randomness.capture(())
            first = self._peers.from_first({name: own[name] for name in self._seeded_alike})
            randomness.restore(own | first, ())

    def _refill(self) -> None:
        if self._must_replay:
            self._replay()
        self._draw_alike()
        drawn, self._exhausted = self._draw() if self._draws else ([], True)
        self._ahead = Packed.of(drawn)
        if not self._per_rank:
            # Only a sampler with more to give is ever replayed, and its state is slow to send.
            start = {} if self._exhausted else self._start
            own = self._exhausted, self.seed, start, self._drawn, self._last_drawn
            self._ahead, told = self._peers.from_first((self._ahead, own))
            self._exhausted, self.seed, self._start, self._drawn, self._last_drawn = told

    def _draw(self) -> tuple[list[Indices], bool]:
        room = ENDLESS_WINDOW if length(self._loader) is None else WINDOW
        batches = []
        for indices in self._batches:
            self._drawn += 1
            if indices:
                batches.append(indices)
            room -= max(len(indices), 1)
            if room <= 0:
                self._last_drawn = _fingerprint(indices)
                return batches, False
        return batches, True

    def _take_up(self, saved: OrderState) -> None:
        self._ahead = Packed(saved["ahead"]["indices"], saved["ahead"]["sizes"], saved.get("stock"))
        self._exhausted, self.seed, self._start = saved["exhausted"], saved["seed"], saved["start"]
        self._drawn, self._last_drawn = saved["drawn"], saved["last_drawn"]
        self._must_replay = self._draws

    def _replay(self) -> None:
        """Bring the sampler to where it was, by running it again from the epoch's random state."""
        seed, drawn, self._must_replay = self.seed, self._drawn, False
        with randomness.kept(self._generators):
            randomness.restore(self._start["random"], self._generators)
            self._open()
            last: Any = next(itertools.islice(self._batches, drawn - 1, None), [])
        self.seed, self._drawn = seed, drawn
        if _fingerprint(last) != self._last_drawn and self._peers.rank == 0:
            logger.warning(
                "the sampler gave another order than before the resume, so this epoch may repeat "
                "or skip samples. Let it draw from torch's, NumPy's or Python's global generator, "
                "or seed it from the epoch number."
            )


def _seeded_alike(peers: Peers) -> list[str]:
    ranks = zip(*peers.gather(randomness.fingerprints()), strict=True)
    return [name for name, of in zip(randomness.GLOBAL, ranks, strict=True) if len(set(of)) == 1]


def _in_runs(batches: Iterator[Any], count: int) -> Iterator[Indices]:
    plain = map(plain_indices, batches)
    while run := list(itertools.islice(plain, count)):
        yield list(itertools.chain.from_iterable(run))


def _gathered(own: Iterator[Indices], peers: Peers) -> Iterator[Joined]:
    """Collective, as it is read."""
    while any(ranks := peers.gather(list(itertools.islice(own, -(-_GATHERED // peers.size))))):
        yield from map(Joined, itertools.zip_longest(*ranks, fillvalue=[]))


def plain_indices(batch: Any) -> Indices:
    if isinstance(batch, torch.Tensor | np.ndarray):
        return list(batch.tolist())
    scalars = (torch.Tensor, np.generic)
    return [i if type(i) is int or not isinstance(i, scalars) else i.tolist() for i in batch]


def _fingerprint(indices: Indices) -> int:
    return zlib.crc32(repr(indices).encode())
