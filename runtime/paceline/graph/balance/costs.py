"""What a snapshot costs on one device: `c0 + c1 * nodes + c2 * edges`, fitted as it trains.

There are two such lines. One is paid by every window that holds the snapshot. The other is paid
once by a worker in a step, for the work that its windows share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.balance.speed import Floats


class Size(NamedTuple):
    nodes: int
    edges: int


Window = tuple[int, ...]
"""Snapshots, by their place in a list of sizes."""

Terms = Sequence[float]
"""Snapshots, nodes and edges over all uses, then over first uses. Also the seconds for each."""

GUESS: Terms = (2e-4, 2e-6, 2e-7) * 2
"""Only its proportions matter, and only until the first steps have been timed."""

_MEMORY = 0.95
_PULL = 1e-3
"""Towards the guess's proportions. It settles what the groups seen so far cannot tell apart."""

_FOLLOW = 0.3
"""The part of a step's surprise that is taken for a change in the device's speed."""

_SHIFT = 1.4
"""Two steps in a row that are both off by this factor are followed at once."""

_HOPE = 0.97
"""A device without work seems this much cheaper each step, so that it is tried again."""


def terms(windows: Sequence[Window], sizes: Sequence[Size], *, sharing: bool) -> list[Terms]:
    """Of each window, for a worker that runs them in this order."""
    seen: set[int] = set()
    found: list[Terms] = []
    for window in windows:
        new = set(window) - seen if sharing else set()
        seen |= new
        found.append((*_totals(window, sizes), *_totals(tuple(new), sizes)))
    return found


def _totals(window: Window, sizes: Sequence[Size]) -> tuple[int, int, int]:
    return len(window), sum(sizes[s].nodes for s in window), sum(sizes[s].edges for s in window)


class CostModel:
    """The proportions are learned slowly and the level quickly, since neighbours change only it."""

    def __init__(self) -> None:
        self._shape: Floats = np.array(GUESS)
        self._level = self._surprise = 1.0
        self._steps = self._idle = 0
        self._products: Floats = np.zeros((len(GUESS), len(GUESS)))
        self._moments: Floats = np.zeros(len(GUESS))

    @property
    def rates(self) -> Terms | None:
        """Seconds for each term. None until a step has been timed."""
        level = self._level * _HOPE ** min(self._idle, 300)
        return tuple((self._shape * level).tolist()) if self._steps else None

    def work(self, groups: Sequence[Terms]) -> float:
        """The groups' cost, in a unit that does not follow the device's speed."""
        return float((np.array(groups) @ self._shape).sum() / (self._shape @ self._typical()))

    def rest(self) -> None:
        self._idle += 1

    def observe(self, groups: Sequence[Terms], seconds: Sequence[float]) -> None:
        """Take in one step."""
        rows, taken = np.array(groups, dtype=np.float64), np.maximum(seconds, 1e-9)
        surprise = float(taken.sum() / (self._level * (rows @ self._shape).sum()))
        self._steps += 1
        follow = max(_FOLLOW, 1 / self._steps, min(self._idle / 10, 1))
        if min(surprise, self._surprise) > _SHIFT or max(surprise, self._surprise) < 1 / _SHIFT:
            follow = max(follow, 0.9)
        self._level *= surprise**follow
        self._idle, self._surprise = 0, surprise
        # A stall says nothing of the proportions, so little of it may reach them.
        rest = surprise ** (1 - follow)
        taken = taken / self._level * (min(max(rest, 1 / 1.5), 1.5) / rest)
        self._products = _MEMORY * self._products + rows.T @ rows
        self._moments = _MEMORY * self._moments + rows.T @ taken
        self._shape = _fit(self._products, self._moments)

    def _typical(self) -> Floats:
        typical: Floats = self._products[0] / self._products[0, 0]
        return typical


def _fit(products: Floats, moments: Floats) -> Floats:
    """Ridge regression, dropping the terms that would cost less than nothing."""
    guess = np.array(GUESS)
    guess *= (guess @ moments) / (guess @ products @ guess)
    norms = np.sqrt(np.diag(products))
    kept = np.flatnonzero(norms)
    while True:
        scale = norms[kept]
        left = products[np.ix_(kept, kept)] / np.outer(scale, scale) + _PULL * np.eye(len(kept))
        solved = np.linalg.solve(left, moments[kept] / scale + _PULL * scale * guess[kept])
        if solved.min() >= 0:
            break
        kept = np.delete(kept, solved.argmin())
    shape = np.zeros(len(guess))
    shape[kept] = solved / scale
    shape[0] = max(shape[0], guess[0] * 1e-3)  # No group is free.
    return shape
