"""How one batch is divided: between the ranks, and within a rank into pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

from paceline.balance.assignment import Size
from paceline.balance.shares import Shares
from paceline.job.seams import Part
from paceline.sampling.collation import Collated

T = TypeVar("T")


@dataclass
class Pieces:
    """A rank's share as micro-batches."""

    batches: list[Any]
    samples: list[int]
    """How many count in each. One with none only stands in."""
    sizes: tuple[Size, ...] = ()
    weights: list[float] = field(default_factory=list)
    """What each one's loss is a mean over. The divider fills it in."""


@dataclass(frozen=True)
class Deal:
    shares: Shares
    rank: int
    least: int = 1
    is_stock: bool = False
    """Whether each rank has the samples that a converted script would have given it."""
    pieces: Shares | None = None
    """The sizes into which this rank's share is cut."""
    order: Sequence[int] | None = None
    """The batch's places as the shares take them, if not in turn."""
    sizes: tuple[Size, ...] = ()
    """Of this rank's pieces, if their samples' costs are known."""

    def samples_of(self, rank: int, batch: Sequence[T]) -> list[T]:
        """A rank with no share borrows from the start: it must still run, at weight zero."""
        start = sum(self.shares[:rank])
        places = (self.order or range(len(batch)))[start : start + self.shares[rank]]
        return [batch[place] for place in places] or list(batch[: self.least])

    def in_pieces(self, own: list[T]) -> list[list[T]]:
        """What is to be collated together."""
        if self.pieces is None:
            return [own]
        ends = pairwise(accumulate(self.pieces, initial=0))
        return [own[start:end] or own[: self.least] for start, end in ends]

    def part(self, collated: Sequence[Collated], origin: Any) -> Part:
        batch, dropped = collated[0]
        if self.pieces is not None:
            pairs = list(zip(self.pieces, collated, strict=True))
            kept = [max(size - piece.dropped, 0) for size, piece in pairs]
            batch = Pieces([piece.batch for piece in collated], kept, self.sizes)
            dropped = sum(self.pieces) - sum(kept)
        at_once = max(self.pieces or [self.shares[self.rank]])
        return Part(batch, self.shares, origin, dropped, self.is_stock, at_once, self.sizes)


class Dealer(Protocol):
    def __call__(self, size: int, stock: Shares | None, costs: Sequence[float] | None, /) -> Deal:
        """`stock` is how a converted script's own loaders had divided these samples."""


def evenly(total: int, count: int) -> Shares:
    """The smaller ones come first."""
    return tuple((total + number) // count for number in range(count))
