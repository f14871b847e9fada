"""What the loop and checkpoints know of tables that are divided between the ranks.

`paceline.embedding` implements it. Nothing here costs a model that has no such table anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import nn

from paceline.clock import Clock
from paceline.seams import BatchInHand, DataSource, Source
from paceline.session import Session


class Sharded(ABC):
    """State of which each rank holds a part."""

    kept = False
    """Whether something saves its rows, which `state_dict` does not."""

    @classmethod
    @abstractmethod
    def supply(
        cls,
        tables: Mapping[str, Self],
        source: DataSource,
        batch: BatchInHand,
        clock: Clock,
    ) -> Source:
        """A source whose batches come with their rows."""

    @abstractmethod
    def settle(self) -> None:
        """Collective. Finish the updates that are under way."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain data that is the same on all ranks."""

    @abstractmethod
    def write_shard(self, stem: Path) -> dict[str, str]:
        """Write files whose names start so, and return the checksum of each by its name."""

    @abstractmethod
    def read_shards(self, description: dict[str, Any], stems: Sequence[Path]) -> None:
        """Replace this rank's shard with its part of what any number of ranks wrote."""


class ShardedModule(nn.Module, ABC):
    """A layer whose values are not among its parameters."""

    @property
    @abstractmethod
    def sharded(self) -> Sharded: ...


def within(model: nn.Module) -> dict[str, Sharded]:
    return {name: m.sharded for name, m in model.named_modules() if isinstance(m, ShardedModule)}


def supplied(model: nn.Module, source: DataSource, batch: BatchInHand, clock: Clock) -> Source:
    tables = within(model)
    return next(iter(tables.values())).supply(tables, source, batch, clock) if tables else source


def attendants(session: Session) -> list[Callable[[], None]]:
    """A part of the session. Each answers the other ranks' lookups until all have called it."""
    return []


def attend(session: Session) -> None:
    """After a batch in which some rank had no samples, and so made no lookups of its own."""
    for attendant in session.part(attendants):
        attendant()
