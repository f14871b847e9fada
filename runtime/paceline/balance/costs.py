"""Every rank's rates. Each fits its own from the pieces that it computes, and hears the others'."""

import math
from collections.abc import Sequence

import numpy as np

from paceline.balance.assignment import Rates, Size, terms
from paceline.balance.rates import RateFit
from paceline.balance.speed import Floats

FIGURES = len(Rates._fields) + 2
"""What a rank tells of each step: its rates, and the rows and tokens that it computed."""

_ALIKE = 0.05
"""Ranks whose speeds are this near to the middle one differ by noise, and share their rates."""

_MEMORY = 0.8


class Costs:
    def __init__(self, ranks: int) -> None:
        self._rates: list[Rates] = []
        self._fit: RateFit | None = None
        self._steps = 0
        self._between = self._rows = self._tokens = 0.0
        self._recent: Floats = np.zeros(ranks)
        self.is_known = False
        """Whether all ranks have timed some pieces."""
        self.speeds: Floats = np.ones(ranks)
        """Samples of the run's mean width in a second, so a long batch makes no rank look slow."""

    @property
    def parts(self) -> list[float]:
        """Of the recent steps' tokens."""
        return ((self._recent + 1e-9) / math.fsum(self._recent + 1e-9)).tolist()  # type: ignore[no-any-return]

    def rates(self, widths: Sequence[float]) -> list[Rates]:
        """Until steps have been timed they are a guess, in the scale of the first widths given."""
        if self._fit is None:
            width = math.fsum(widths) / len(widths)
            guess = Rates(piece=width / 4, row=width / 100, token=1.0, square=0.05 / width)
            self._fit, self._rates = RateFit(guess[:-1]), [guess] * len(self._recent)
        return self._rates

    def own_rates(self, widths: Sequence[float]) -> Rates:
        """For a choice that this rank makes alone."""
        guess = self.rates(widths)[0]
        return Rates(*fitted) if self._fit and (fitted := self._fit.rates) else guess

    def learn(self, pieces: Sequence[tuple[Size, float]], seconds: float) -> list[float]:
        """Take in one step of this rank's, of which the pieces took a part. Return its figures."""
        sizes = [terms(max(rows, 1), width) for (rows, width), _ in pieces]
        taken = [each for _, each in pieces]
        self._steps += 1
        if self._fit and pieces and self._steps > 1:  # The first pays for setting things up.
            self._fit.observe(sizes, taken)
            rest = max(seconds - math.fsum(taken), 0.0)
            self._between += (rest - self._between) * max(1 - _MEMORY, 1 / (self._steps - 1))
        rates = self._fit and self._fit.rates
        counts = [math.fsum(size[term] for size in sizes) for term in (1, 2)]
        return [*(rates or (0.0,) * 4), self._between, *counts]

    def hear(self, figures: Floats) -> None:
        """Take in what `learn` gave on each rank."""
        rates, (rows, tokens) = figures[:, :-2], figures[:, -2:].T
        self._recent = _MEMORY * self._recent + tokens
        self._rows, self._tokens = self._rows + math.fsum(rows), self._tokens + math.fsum(tokens)
        if not (rates[:, 0].all() and rows.any()):
            return
        rates = rates.copy()  # A noisy fit may leave a row no cost, and plans divide by that.
        rates[:, 1] = np.maximum(rates[:, 1], 1e-6 * rates[:, 0])
        share, width = math.fsum(rows) / len(rows), self._tokens / self._rows
        seconds = np.array([Rates(*own).of_piece(share, width) for own in rates.tolist()])
        alike = np.abs(seconds / np.median(seconds) - 1) <= _ALIKE
        common = [math.fsum(column) / max(alike.sum(), 1) for column in rates[alike].T]
        self._rates = [Rates(*own) for own in np.where(alike[:, None], common, rates).tolist()]
        self.speeds, self.is_known = share / seconds, True
