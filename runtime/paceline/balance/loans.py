"""Who lends how many rows to whom, and whether that pays."""

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline.balance.shares import Shares

_STOCK_STEPS, _LENT_STEPS = 4, 8
_FIRST_REST = 16


class Loan(NamedTuple):
    lender: int
    borrower: int
    part: float
    """Of the rows of each of the lender's calls."""


def loans_for(shares: Shares) -> list[Loan]:
    """The loans that turn equal batches into these shares. Large ones pair first, so few result."""
    each = sum(shares) // len(shares)
    wanted = {rank: share - each for rank, share in enumerate(shares)}
    borrowers = deque(sorted((r for r in wanted if wanted[r] > 0), key=lambda r: -wanted[r]))
    loans = []
    for lender in sorted(wanted, key=wanted.__getitem__):
        while wanted[lender] < 0:
            borrower = borrowers[0]
            rows = min(-wanted[lender], wanted[borrower])
            loans.append(Loan(lender, borrower, rows / each))
            wanted[lender] += rows
            wanted[borrower] -= rows
            if not wanted[borrower]:
                borrowers.popleft()
    return loans


def cut(rows: int, parts: Sequence[float], *, least: int, keeps: bool) -> list[int]:
    """The rows that stay, then those of each loan. None is between 0 and `least`."""
    left, lent = rows, []
    for part in parts:
        size = min(round(rows * part), left)
        if (keeps or size < left) and left - size < least:
            size = left - least
        lent.append(size if size >= least else 0)
        left -= lent[-1]
    return [left, *lent]


def cut_by_cost(sizes: Sequence[int], costs: Sequence[int]) -> list[int]:
    """The rows that hold the same parts of the cost as `sizes` do of the rows."""
    sums = [*accumulate(costs, initial=0)]
    goals = (sums[-1] * end / len(costs) for end in accumulate(sizes, initial=0))
    ends = [min(range(len(sums)), key=lambda end: abs(sums[end] - goal)) for goal in goals]
    return [stop - start for start, stop in pairwise(ends)]


class Gain:
    """Compares whole steps with and without loans. After a loss it rests, each time for longer."""

    def __init__(self) -> None:
        self._stock: deque[float] = deque(maxlen=_STOCK_STEPS)
        self._lent: deque[float] = deque(maxlen=_LENT_STEPS)
        self._rest, self._next_rest = 0, _FIRST_REST

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def observe(self, loans: Sequence[Loan], seconds: float) -> None:
        self._rest = max(self._rest - 1, 0)
        if not loans:
            self._lent.clear()
        (self._lent if loans else self._stock).append(seconds)
        if len(self._lent) == _LENT_STEPS and _usual(self._lent) > _usual(self._stock or [seconds]):
            self._rest, self._next_rest = self._next_rest, 2 * self._next_rest


def _usual(seconds: Sequence[float]) -> float:
    """The shorter half, since the others may hold an evaluation or a save."""
    return statistics.fmean(sorted(seconds)[: (len(seconds) + 1) // 2])
