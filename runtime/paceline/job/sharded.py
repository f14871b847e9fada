"""What the loop and checkpoints know of state that is divided between the ranks.

`paceline.embedding` and `paceline.sharding` implement it. It costs other models nothing.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.hardware.clock import Clock
from paceline.job.peers import Peers
from paceline.job.seams import DataSource, DrawnBatch, Source
from paceline.job.session import Session

_OWNERS = "_paceline_owners"


class FrozenShard(Protocol):
    """A rank's part as it was at one moment. Any thread may use it while training goes on."""

    def write(self, stem: Path) -> dict[str, str]:
        """Write files whose names start so, and return the checksum of each by its name."""

    def close(self) -> None: ...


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
        batch: DrawnBatch,
        clock: Clock,
    ) -> Source:
        """A source whose batches come with their rows."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain data that is the same on all ranks."""

    @abstractmethod
    def freeze(self) -> FrozenShard:
        """Collective. Only once the last one is closed."""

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


def supplied(model: nn.Module, source: DataSource, batch: DrawnBatch, clock: Clock) -> Source:
    tables = within(model)
    return next(iter(tables.values())).supply(tables, source, batch, clock) if tables else source


class OwnedState(ABC):
    """That of an optimiser whose every parameter has its state on one rank."""

    def __init__(self, optimiser: Optimizer) -> None:
        vars(optimiser)[_OWNERS] = self

    @abstractmethod
    def own_state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def divided_state_dict(self) -> dict[str, Any]:
        """Collective. With every rank's entries, as a sharded model's optimiser has them."""

    @abstractmethod
    def own_among(self, parameters: Sequence[Tensor]) -> list[bool]:
        """Every rank must ask of the same ones."""


def owners_of(item: object) -> OwnedState | None:
    return vars(item).get(_OWNERS) if isinstance(item, Optimizer) else None


class IdleService:
    """Lets a rank with no samples give its part of whatever the others gather."""

    def __init__(self, peers: Peers, serve: Callable[[Any], None]) -> None:
        """`serve` makes the collective calls that a request stands for."""
        self._peers, self._serve = peers, serve
        self.is_announcing = False

    def announce(self, request: Any) -> None:
        if self.is_announcing:
            self._peers.gather(request)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        self.is_announcing = True
        try:
            yield
        finally:
            self.is_announcing = False
        while asked := [each for each in self._peers.gather(None) if each is not None]:
            self._serve(asked[0])


IdleRankServer = Callable[[], contextlib.AbstractContextManager[None]]
"""On leaving, it answers what the other ranks ask of this one's part, until all have left."""


def idle_rank_servers(session: Session) -> list[Callable[[], IdleRankServer | None]]:
    """A part of the session. It holds them weakly."""
    return []


@contextlib.contextmanager
def serving_while_idle(session: Session) -> Iterator[None]:
    """Collective. Around a batch in which some rank has no samples, and so runs no model."""
    servers = [reference() for reference in session.part(idle_rank_servers)]
    # A model that the script has dropped may have been collected on some ranks only.
    dropped = session.peers.start_any([not server for server in servers])() if servers else ()
    with contextlib.ExitStack() as stack:
        for server, is_dropped in zip(servers, dropped, strict=True):
            if server and not is_dropped:
                stack.enter_context(server())
        yield
