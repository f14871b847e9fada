"""What a piece of work costs on one device: a rate for each of its terms, fitted as it trains."""

from collections.abc import Sequence

import numpy as np

from paceline.balance.speed import Floats

Terms = Sequence[float]
"""How much a piece has of each thing that takes time. Also the seconds for each."""

_MEMORY = 0.95
_PULL = 1e-3
"""Towards the guess's proportions. It settles what the pieces seen so far cannot tell apart."""

_FOLLOW = 0.3
"""The part of a step's surprise that is taken for a change in the device's speed."""

_SHIFT = 1.4
"""Two steps in a row that are both off by this factor are followed at once."""

_HOPE = 0.97
"""A device without work seems this much cheaper each step, so that it is tried again."""


class RateFit:
    """The proportions are learned slowly and the level quickly, since neighbours change only it."""

    def __init__(self, guess: Terms) -> None:
        """Only the proportions of `guess` matter, and only until steps have been timed.

        The first term must be in every piece of work.
        """
        self._guess: Floats = np.array(guess)
        self._shape = self._guess
        self._level = self._surprise = 1.0
        self._steps = self._idle = 0
        self._products: Floats = np.zeros((len(guess), len(guess)))
        self._moments: Floats = np.zeros(len(guess))

    @property
    def rates(self) -> Terms | None:
        """Seconds for each term. None until a step has been timed."""
        level = self._level * _HOPE ** min(self._idle, 300)
        return tuple((self._shape * level).tolist()) if self._steps else None

    def work(self, pieces: Sequence[Terms]) -> float:
        """The pieces' cost, in a unit that does not follow the device's speed."""
        return float((np.array(pieces) @ self._shape).sum() / (self._shape @ self._typical()))

    def rest(self) -> None:
        self._idle += 1

    def observe(self, pieces: Sequence[Terms], seconds: Sequence[float]) -> None:
        """Take in one step."""
        rows, taken = np.array(pieces, dtype=np.float64), np.maximum(seconds, 1e-9)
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
        self._shape = _fit(self._products, self._moments, self._guess)

    def _typical(self) -> Floats:
        typical: Floats = self._products[0] / self._products[0, 0]
        return typical


def _fit(products: Floats, moments: Floats, guess: Floats) -> Floats:
    """Ridge regression, dropping the terms that would cost less than nothing."""
    guess = guess * (guess @ moments) / (guess @ products @ guess)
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
    shape[0] = max(shape[0], guess[0] * 1e-3)  # No piece is free.
    return shape
