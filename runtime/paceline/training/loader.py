"""The loaders that scripts hold. Attributes that they lack are those of the script's own loader."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline import sharded
from paceline.balance.shares import UNLIMITED, Shares, proportional
from paceline.sampling.divider import open_source
from paceline.session import Session
from paceline.training.loop import Loop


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

    def __init__(self, session: Session, loader: DataLoader[Any], training: Loop | None) -> None:
        super().__init__(loader)
        self._session, self._training, self._peers = session, training, session.peers
        self._source = open_source(loader, self._peers, self._cut, least=1)

    def __iter__(self) -> Iterator[Any]:
        if self._training:
            self._training.share_buffers()
        self._source.begin()
        while self._source.has_next():
            part = self._source.take()
            if part.shares[self._peers.rank] > part.dropped:
                yield part.batch
            if not all(part.shares):
                sharded.attend(self._session)
        self._source.end()

    def _cut(self, size: int) -> Shares:
        shares = self._training.shares if self._training else ()
        ranks = self._peers.size
        return proportional(size, shares or [1] * ranks, [UNLIMITED] * ranks)


class Loader(_Wrapper):
    """Gives each rank its share of every batch."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop.loader)
        self._loop = loop
        self._evaluation: SplitLoader | None = None

    @property
    def step(self) -> int:
        """Batches handed out for training, the one in hand and those before a resume included."""
        return self._loop.step

    @property
    def shares(self) -> Shares:
        """The samples that each rank is to take from a full batch."""
        return self._loop.shares

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but it starts where a checkpoint left off, and reports progress."""
        return self._loop.epochs(count)

    def __iter__(self) -> Iterator[Any]:
        if torch.is_grad_enabled():
            return self._loop.batches()
        if self._evaluation is None:
            self._evaluation = SplitLoader(self._loop.session, self._original, self._loop)
        return iter(self._evaluation)


def loop_of(loader: Loader) -> Loop:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"pass the loader that paceline.prepare returned, not a {type(loader).__name__}"
        )
    return loader._loop
