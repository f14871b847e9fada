"""Dealing samples of unequal length, so that all ranks finish together and little is padded.

Every rank runs this on the same numbers and must get the same answer on any processor, so it uses
only correctly rounded arithmetic in a fixed order, and breaks ties by rank.
"""

import heapq
import itertools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.balance.shares import UNLIMITED, Shares

_PRECISION = 0.01
"""Of the search for the time at which all ranks can have finished."""


class Rates(NamedTuple):
    """One rank's seconds."""

    piece: float
    row: float
    token: float
    """Padding counts."""
    square: float
    """For each row's width squared, as attention costs."""
    step: float = 0.0
    """Spent before its first piece."""

    def of_row(self, width: float) -> float:
        return self.row + (self.token + self.square * width) * width

    def of_piece(self, rows: float, width: float) -> float:
        return self.piece + rows * self.of_row(width)


class Size(NamedTuple):
    """Of a piece."""

    rows: int
    width: float

    @property
    def tokens(self) -> float:
        return self.rows * self.width


def terms(rows: int, width: float) -> tuple[float, ...]:
    """What a piece has of each thing for which there is a rate."""
    return 1, rows, rows * width, rows * width * width


class Budget(NamedTuple):
    """The most that one of a rank's pieces holds. One sample is always allowed."""

    tokens: int = UNLIMITED
    rows: int = UNLIMITED

    def rows_of(self, width: float) -> int:
        return max(int(min(self.tokens / width, self.rows)), 1)


class Piece(NamedTuple):
    """Samples that are computed together."""

    places: list[int]
    """In the batch."""
    width: float

    @property
    def size(self) -> Size:
        return Size(len(self.places), self.width)


@dataclass(frozen=True)
class Assignment:
    pieces: list[list[Piece]]
    """By rank, from the widest."""
    seconds: list[float]
    """When each rank is expected to finish."""

    @property
    def shares(self) -> Shares:
        return tuple(sum(len(piece.places) for piece in own) for own in self.pieces)

    @property
    def tokens(self) -> float:
        return math.fsum(piece.size.tokens for own in self.pieces for piece in own)


def rounded(length: int, widest: int) -> int:
    """Widths are multiples of 8, and at most 16 to each doubling, so that shapes stay few."""
    unit = 1 << max(length.bit_length() - 5, 3)
    return min(-(-max(length, 1) // unit) * unit, widest)


def assign(
    widths: Sequence[float], rates: Sequence[Rates], budgets: Sequence[Budget]
) -> Assignment:
    """In any number of pieces. The widths are the samples' lengths, and are positive."""
    batch = _Batch(widths, rates, budgets)
    speeds, fastest = batch.speeds, batch.fastest
    groups = _groups(batch.widths, fastest, Budget(*map(max, zip(*budgets, strict=True))))
    work = math.fsum(fastest.of_piece(stop - start, batch.widths[start]) for start, stop in groups)
    plans, seconds = [], [own.step + own.piece for own in rates]
    for extra in work, 0.0:  # The first plan shows what cutting the groups adds or saves.
        together = (extra + math.fsum(map(operator.mul, speeds, seconds))) / math.fsum(speeds)
        plans.append(_Filling(batch, together).fill(groups))
        seconds = plans[-1].seconds
    best = min(plans, key=lambda plan: max(plan.seconds))
    # Where a piece costs much, as on a fast GPU, one for each rank may be better still.
    runs = _Runs(batch, 1).within(max(best.seconds))
    return runs if runs and max(runs.seconds) < max(best.seconds) else best


def assign_runs(
    widths: Sequence[float], rates: Sequence[Rates], budgets: Sequence[Budget], passes: int = 1
) -> Assignment | None:
    """In so many pieces for each rank, which take equally long. None if they cannot hold it."""
    longest = max(own.step + own.of_piece(len(widths) + 1, max(widths)) for own in rates)
    return _Runs(_Batch(widths, rates, budgets), passes).within(longest)


def cut(widths: Sequence[float], rates: Rates) -> list[int]:
    """The rows of the pieces in which one rank computes these soonest. They ascend."""
    return [stop - start for start, stop in reversed(_groups(widths[::-1], rates, Budget()))]


def kept_at_home(
    plan: Assignment, widths: Sequence[int], owners: Sequence[int]
) -> list[list[list[int]]]:
    """The places in each rank's pieces. Of samples of one width, as few as possible travel."""
    at_home: defaultdict[tuple[int, int], deque[int]] = defaultdict(deque)
    for place, key in enumerate(zip(widths, owners, strict=True)):
        at_home[key].append(place)
    pieces: list[list[list[int]]] = [[[] for _ in own] for own in plan.pieces]
    wanted: list[tuple[list[int], int]] = []
    for rank, own in enumerate(plan.pieces):
        for places, piece in zip(pieces[rank], own, strict=True):
            for width in map(widths.__getitem__, piece.places):
                if here := at_home.get((width, rank)):
                    places.append(here.popleft())
                else:
                    wanted.append((places, width))
    spare: defaultdict[int, deque[int]] = defaultdict(deque)
    for (width, _), left in at_home.items():
        spare[width] += left
    for places, width in wanted:
        places.append(spare[width].popleft())
    return pieces


def _seconds_of(pieces: Sequence[Piece], rates: Rates) -> float:
    return rates.step + math.fsum(rates.of_piece(*piece.size) for piece in pieces)


class _Batch:
    """The samples from the longest to the shortest, and the ranks that are to compute them."""

    def __init__(
        self, widths: Sequence[float], rates: Sequence[Rates], budgets: Sequence[Budget]
    ) -> None:
        self.rates, self.budgets = rates, budgets
        self.places = sorted(range(len(widths)), key=widths.__getitem__, reverse=True)
        self.widths = sorted(widths, reverse=True)
        seconds = [own.of_row(self.widths[len(widths) // 2]) for own in rates]
        self.speeds = [*map(min(seconds).__truediv__, seconds)]
        """On a middling sample. The fastest rank's is 1."""
        self.fastest = rates[self.speeds.index(1.0)]

    def piece(self, start: int, stop: int) -> Piece:
        return Piece(self.places[start:stop], self.widths[start])

    def rows_in(self, seconds: float, rank: int, start: int) -> int:
        """How many a piece that starts at this sample can hold, if it may take so long."""
        own, width, (tokens, rows) = self.rates[rank], self.widths[start], self.budgets[rank]
        return int(min((seconds - own.piece) / own.of_row(width), max(tokens / width, 1), rows))


class _Runs:
    """Cuts the batch into one run for each pass of each rank. The fastest take the longest."""

    def __init__(self, batch: _Batch, passes: int) -> None:
        self._batch, self._passes = batch, passes
        ranks = sorted(range(len(batch.speeds)), key=batch.speeds.__getitem__, reverse=True)
        self._turns = [rank for rank in ranks for _ in range(passes)]

    def within(self, seconds: float) -> Assignment | None:
        batch, high, size = self._batch, seconds, len(self._batch.widths)
        if (ends := self._ends(high))[-1] < size:
            return None
        low = batch.fastest.of_piece(size, math.fsum(batch.widths) / size) / math.fsum(batch.speeds)
        while high > (1 + _PRECISION) * low:
            middle = min(math.sqrt(low * high), 1.25 * low)
            if (tried := self._ends(middle))[-1] < size:
                low = middle
            else:
                high, ends = middle, tried
        pieces: list[list[Piece]] = [[] for _ in batch.rates]
        for rank, span in zip(self._turns, itertools.pairwise(ends), strict=False):
            pieces[rank].append(batch.piece(*span))
        return Assignment(pieces, [*map(_seconds_of, pieces, batch.rates)])

    def _ends(self, seconds: float) -> list[int]:
        batch, ends, size = self._batch, [0], len(self._batch.widths)
        for later, rank in zip(range(len(self._turns) - 1, -1, -1), self._turns, strict=True):
            if (start := ends[-1]) < size:
                fits = batch.rows_in((seconds - batch.rates[rank].step) / self._passes, rank, start)
                ends.append(start + max(min(fits, size - start - later), 1))
        return ends


def _groups(widths: Sequence[float], rates: Rates, budget: Budget) -> list[tuple[int, int]]:
    """The runs in which one rank would compute it all soonest. Equal widths stay together."""
    starts = [n for n in range(len(widths)) if not n or widths[n] != widths[n - 1]]
    stops = [*starts[1:], len(widths)]
    places, tops = np.array(starts), [widths[start] for start in starts]
    each, most = np.array([*map(rates.of_row, tops)]), np.array([*map(budget.rows_of, tops)])
    best, before = np.zeros(len(starts) + 1), []
    for count, stop in enumerate(stops, start=1):
        rows = stop - places[:count]
        seconds = best[:count] + rows * each[:count] - (-rows // most[:count]) * rates.piece
        before.append(int(seconds.argmin()))
        best[count] = seconds[before[-1]]
    groups, count = [], len(stops)
    while count:
        groups.append((starts[before[count - 1]], stops[count - 1]))
        count = before[count - 1]
    return groups[::-1]


class _Filling:
    """Gives each group to the rank with the most room, so the shortest samples fill the gaps."""

    def __init__(self, batch: _Batch, deadline: float) -> None:
        self._batch, self._deadline = batch, deadline
        self._rates, self._budgets = batch.rates, batch.budgets
        self._pieces: list[list[Piece]] = [[] for _ in batch.rates]
        self._seconds = [own.step for own in batch.rates]

    def fill(self, groups: Sequence[tuple[int, int]]) -> Assignment:
        batch, seconds, size = self._batch, self._seconds, len(self._batch.widths)

        def room(rank: int) -> tuple[float, int]:
            return (seconds[rank] - self._deadline) * batch.speeds[rank], rank

        queue, left = sorted(map(room, range(len(seconds)))), []
        idle = dict.fromkeys(rank for _, rank in queue)
        for start, stop in groups:
            while start < stop:
                # A rank with no sample would run one all the same, so the last are kept for those.
                is_kept = size - start <= len(idle)
                rank = next(iter(idle)) if is_kept else queue[0][1]
                rows = batch.rows_in(self._deadline - seconds[rank], rank, start)
                if rows < 1 and not is_kept:
                    left.append(start)
                    start += 1
                    continue
                idle.pop(rank, None)
                rows = max(min(rows, stop - start, size - start - len(idle)), 1)
                self._pieces[rank].append(batch.piece(start, start + rows))
                seconds[rank] += self._rates[rank].of_piece(rows, batch.widths[start])
                heapq.heapreplace(queue, room(queue[0][1]))
                start += rows
        self._squeeze_in(left)
        return Assignment(self._pieces, seconds)

    def _squeeze_in(self, samples: Sequence[int]) -> None:
        """Each goes to the rank that would finish it first. The widest of them sets the order."""
        if not samples:
            return
        widest = self._batch.widths[samples[0]]
        queue = sorted(
            (self._seconds[rank] + self._adding(rank, widest)[0], rank)
            for rank in range(len(self._rates))
        )
        for sample in samples:
            rank, piece = queue[0][1], self._batch.piece(sample, sample + 1)
            seconds, joined = self._adding(rank, piece.width)
            if joined:
                joined.places.extend(piece.places)
            else:
                self._pieces[rank].append(piece)
            self._seconds[rank] += seconds
            following = self._seconds[rank] + self._adding(rank, piece.width)[0]
            heapq.heapreplace(queue, (following, rank))

    def _adding(self, rank: int, width: float) -> tuple[float, Piece | None]:
        """What one more sample costs, and the piece that it joins if that is cheaper."""
        own = self._rates[rank]
        alone = own.of_piece(1, width)
        for piece in reversed(self._pieces[rank]):
            has_room = len(piece.places) < self._budgets[rank].rows_of(piece.width)
            if piece.width >= width and has_room and own.of_row(piece.width) < alone:
                return own.of_row(piece.width), piece
        return alone, None
