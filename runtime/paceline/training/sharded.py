"""What the loop and checkpoints know of tables that are divided between the ranks.

`paceline.embedding` implements it. Nothing here costs a model that has no such table anything.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import nn

from paceline.training.clock import Clock
from paceline.training.source import DataSource, Source


class Sharded(ABC):
    """A module holds one in its attribute `_table`."""

    kept = False
    """Whether something saves its rows, which `state_dict` does not."""

    @classmethod
    @abstractmethod
    def supply(
        cls,
        tables: Mapping[str, Self],
        source: DataSource,
        weight: Callable[[], float],
        clock: Clock,
    ) -> Source:
        """A source whose batches come with their rows. `weight` is that of the batch in hand."""

    @classmethod
    @abstractmethod
    def attend(cls) -> None:
        """Answer the other ranks' lookups until all have called this."""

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


def within(model: nn.Module) -> dict[str, Sharded]:
    held = ((name, vars(module).get("_table")) for name, module in model.named_modules())
    return {name: table for name, table in held if isinstance(table, Sharded)}


def supplied(
    model: nn.Module, source: DataSource, weight: Callable[[], float], clock: Clock
) -> Source:
    tables = within(model)
    return next(iter(tables.values())).supply(tables, source, weight, clock) if tables else source


def attend() -> None:
    """After a batch in which some rank had no samples, and so made no lookups of its own."""
    for kind in Sharded.__subclasses__():
        kind.attend()
