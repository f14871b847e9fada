"""The patterns that schedules are made of, stored so that no one lists all ranks' moves.

Among p ranks an algorithm makes p * p moves or more. A phase answers the two questions that
are asked of it without making them: what one rank does, and how much each pair of ranks carries.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Move(NamedTuple):
    """One message: the elements from `start` up to `stop`."""

    src: int
    dst: int
    start: int
    stop: int
    add: bool
    """Whether `dst` adds the elements to its own, or replaces them."""


Stage = list[Move]


class Traffic(NamedTuple):
    """What a phase moves one way, with a row for each of `ranks` and a column for each peer."""

    ranks: Integers
    peers: Integers
    """One row serves for all ranks if they have the same peers."""
    elements: Integers
    """By stage, row and column."""
    messages: Integers
    """By row and column, in all stages."""


class Phase(Protocol):
    """Successive stages that follow one pattern."""

    def moves(self, rank: int) -> list[Stage]:
        """What `rank` sends and receives, in the order that its peers expect."""

    def traffic(self) -> tuple[Traffic, Traffic]:
        """The same messages, by sender and by receiver."""

    def largest_message(self) -> int:
        """In elements."""


@dataclass(frozen=True, eq=False)
class Relay:
    """Stages over the same routes, of which a rank sends on at most one and receives on one."""

    src: Integers
    dst: Integers
    starts: Integers
    """By stage and route, as is `stops`."""
    stops: Integers
    adding: int
    """How many of the stages add. Those that follow replace."""

    def moves(self, rank: int) -> list[Stage]:
        own = (self.src == rank) | (self.dst == rank)
        src, dst = self.src[own].tolist(), self.dst[own].tolist()
        spans = zip(self.starts[:, own].tolist(), self.stops[:, own].tolist(), strict=True)
        return [
            [Move(*move, stage < self.adding) for move in zip(src, dst, *span, strict=True)]
            for stage, span in enumerate(spans)
        ]

    def traffic(self) -> tuple[Traffic, Traffic]:
        elements = (self.stops - self.starts)[..., np.newaxis]
        messages = np.count_nonzero(elements, axis=0)
        return (
            Traffic(self.src, self.dst[:, np.newaxis], elements, messages),
            Traffic(self.dst, self.src[:, np.newaxis], elements, messages),
        )

    def largest_message(self) -> int:
        return int((self.stops - self.starts).max(initial=0))


@dataclass(frozen=True, eq=False)
class Gather:
    """One stage in which the senders send each shard to its owner, in several lanes at once."""

    senders: Integers
    """By lane."""
    owners: Integers
    """By lane and shard, as are `starts` and `stops`."""
    starts: Integers
    stops: Integers
    homes: Integers
    """A label for each rank. Only ranks with the same label send to each other."""

    def moves(self, rank: int) -> list[Stage]:
        lanes = np.flatnonzero((self.senders == rank).any(1) | (self.owners == rank).any(1))
        return [[move for lane in lanes.tolist() for move in self._moves(rank, lane)]]

    def traffic(self) -> tuple[Traffic, Traffic]:
        return self._traffic

    def largest_message(self) -> int:
        sent, _ = self._traffic
        return int((self.stops - self.starts).max()) if sent.messages.any() else 0

    @cached_property
    def _traffic(self) -> tuple[Traffic, Traffic]:
        ranks, shards = np.arange(len(self.homes)), self.stops - self.starts
        elements, messages = self._by_pair(shards), self._by_pair(shards > 0)
        return (
            Traffic(ranks, ranks[np.newaxis], elements[np.newaxis], messages),
            # A copy in the order of rows is summed several times as fast as the view.
            Traffic(ranks, ranks[np.newaxis], elements.T.copy()[np.newaxis], messages.T),
        )

    def _moves(self, rank: int, lane: int) -> Iterator[Move]:
        near = self.homes == self.homes[rank]
        columns = np.stack([self.owners[lane], self.starts[lane], self.stops[lane]], axis=1)
        shards = {owner: span for owner, *span in columns[near[self.owners[lane]]].tolist()}
        senders = self.senders[lane]
        for src in senders[near[senders] if rank in shards else senders == rank].tolist():
            for owner in _starting_after(rank, list(shards)) if src == rank else [rank]:
                start, stop = shards[owner]
                yield Move(src, owner, start, stop, True)

    def _by_pair(self, amounts: NDArray[np.int64 | np.bool_]) -> Integers:
        """Sum the shards' `amounts` over the lanes, for each sender (row) and owner (column)."""
        lanes, size = np.arange(len(self.owners))[:, np.newaxis], len(self.homes)
        owned = np.zeros((len(lanes), size), np.int64)
        owned[lanes, self.owners] = amounts
        sends = np.zeros((size, len(lanes)), np.bool_)
        sends[self.senders, lanes] = True

        @cache
        def total(in_lanes: bytes) -> Integers:
            # Many ranks send in the same lanes, and share this sum.
            return np.asarray(owned[np.frombuffer(in_lanes, np.bool_)].sum(axis=0))

        pairs = np.stack([total(row.tobytes()) for row in sends])
        pairs[self.homes[:, np.newaxis] != self.homes] = 0
        np.fill_diagonal(pairs, 0)
        return pairs


@dataclass(frozen=True)
class Returned:
    """The sums of a phase of one stage go back the way that the summands came."""

    phase: Phase

    def moves(self, rank: int) -> list[Stage]:
        (stage,) = self.phase.moves(rank)
        return [[Move(move.dst, move.src, move.start, move.stop, False) for move in stage]]

    def traffic(self) -> tuple[Traffic, Traffic]:
        sent, received = self.phase.traffic()
        return received, sent

    def largest_message(self) -> int:
        return self.phase.largest_message()


def _starting_after(rank: int, owners: Sequence[int]) -> list[int]:
    """Each sender starts with a different owner, to spread the load."""
    return [*(o for o in owners if o > rank), *(o for o in owners if o < rank)]
