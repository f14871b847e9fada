"""The loaders that scripts hold. Attributes that they lack are those of the script's own loader."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.balance.shares import UNLIMITED, Shares, proportional
from paceline.common.arguments import check_whole
from paceline.common.lost import PeerLostError
from paceline.job import sharded
from paceline.job.seams import Part, Source
from paceline.job.session import Session
from paceline.sampling.collation import may_drop
from paceline.sampling.deal import Deal, Pieces
from paceline.sampling.reading import Reading, open_source
from paceline.training.assembly import Assembly
from paceline.training.loop import Loop

_SECONDS_TO_MEET = 120.0


class _Wrapper:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._original = loader

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)


class SplitLoader(_Wrapper):
    """Gives each rank a part of every batch, with no sample repeated and no empty part."""

    def __init__(
        self, session: Session, loader: DataLoader[Any], reading: Reading, training: Loop | None
    ) -> None:
        super().__init__(loader)
        self._session, self._training, self._peers = session, training, session.peers
        self._open = functools.partial(open_source, loader, self._peers, self._deal, reading)
        self._source: Source | None = None
        self._generation = -1
        self._may_drop = may_drop(loader.collate_fn) and bool(
            session.part(sharded.idle_rank_servers)
        )

    def __iter__(self) -> Iterator[Any]:
        self._session.obstacles.see_split()
        source = self._source_for_members()
        if self._training:
            self._training.share_buffers()
        source.begin()
        while source.has_next():
            part = source.take()
            short = not all(part.shares) or (self._may_drop and self._any_is_empty(part))
            with sharded.serving_while_idle(self._session) if short else contextlib.nullcontext():
                if part.shares[self._peers.rank] > part.dropped:
                    yield part.batch
        source.end()

    def _source_for_members(self) -> Source:
        """Collective."""
        peers, step = self._peers, self._session.progress.step
        in_doubt = peers.generation and peers.size > 1
        if in_doubt and not peers.all_come(f"split {step}", _SECONDS_TO_MEET):
            raise PeerLostError(
                "the job must restart: workers have come or gone, and only some now evaluate. "
                "Decide when to by loader.step, which is the same on all."
            )
        if not self._source or self._generation != peers.generation:
            self._source, self._generation = self._open(), peers.generation
        return self._source

    def _any_is_empty(self, part: Part) -> bool:
        """Collective. Whether `collate_fn` has dropped all the samples of some rank."""
        return bool(
            self._peers.start_gather([part.shares[self._peers.rank] <= part.dropped])().any()
        )

    def _deal(self, size: int, stock: Shares | None, _: object) -> Deal:
        shares, ranks = self._training.shares if self._training else (), self._peers.size
        cut = stock or proportional(size, shares or [1] * ranks, [UNLIMITED] * ranks)
        return Deal(cut, self._peers.rank, is_stock=cut == stock)


class Loader(_Wrapper):
    """Gives each rank its share of every batch."""

    def __init__(
        self,
        loop: Loop,
        reading: Reading,
        pieced: Sequence[Any] | None = None,
        parts: Assembly | None = None,
    ) -> None:
        """If shares come in pieces, `pieced` are the models that train on them."""
        super().__init__(loop.loader)
        self._loop, self._reading, self._pieced = loop, reading, pieced
        self._parts = parts
        self._evaluation: SplitLoader | None = None

    def __len__(self) -> int:
        return len(self._loop.loader)

    @property
    def step(self) -> int:
        """Batches handed out for training, the one in hand and those before a resume included."""
        return self._loop.step

    @property
    def shares(self) -> Shares:
        """The samples that each rank is to compute of a full batch."""
        return self._loop.computed

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but it starts where a checkpoint left off, and reports progress."""
        return self._loop.epochs(count)

    def steps(self, count: int) -> Iterator[Any]:
        """Batches, over as many epochs as it takes, until `step` is `count`. It resumes too."""
        check_whole("count", count, 0)
        return self._presented(self._loop.steps(count))

    def save(self) -> None:
        """Have a checkpoint saved once this step is over. Call it on every rank."""
        self._loop.ask_to_save()

    def __iter__(self) -> Iterator[Any]:
        if torch.is_grad_enabled():
            return self._presented(self._loop.batches())
        if self._evaluation is None:
            session = self._loop.session
            self._evaluation = SplitLoader(session, self._original, self._reading, self._loop)
        batches = iter(self._evaluation)
        return ([(batch, 1.0)] for batch in batches) if self._pieced else batches

    def _presented(self, batches: Iterator[Any]) -> Iterator[Any]:
        return map(self._pieces, batches) if self._pieced else batches

    def _pieces(self, share: Pieces) -> Iterator[tuple[Any, float]]:
        """Each with its part of this rank's weight. Only the last one's gradients are exchanged."""
        total = math.fsum(share.weights)
        numbers = [number for number, weight in enumerate(share.weights) if weight] or [0]
        for number in numbers:
            with contextlib.ExitStack() as quiet:
                for model in self._pieced or () if number != numbers[-1] else ():
                    quiet.enter_context(model.no_sync())
                self._loop.clock.split(share.sizes[number] if share.sizes else None)
                yield share.batches[number], share.weights[number] / total if total else 1.0
        self._loop.clock.split(None)


def loop_of(loader: Loader) -> Loop:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"pass the loader that paceline.prepare returned, not a {type(loader).__name__}"
        )
    return loader._loop


def parts_of(loader: Loader) -> Assembly:
    """Of a loader that `prepare` returned."""
    assert loader._parts is not None
    return loader._parts
