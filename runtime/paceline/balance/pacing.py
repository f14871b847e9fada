"""How many rows each rank is to compute. All ranks feed it the same numbers."""

from collections.abc import Sequence

import numpy as np

from paceline.balance.balancer import Balancer
from paceline.balance.loans import Gain, Loan, loans_for
from paceline.balance.shares import Shares
from paceline.balance.speed import Floats

_IDLING_GAIN = 0.1
_IDLE_STEPS, _TIMED_STEPS = 128, 8
"""A rank with no rows shows no speed, so now and then it gets one again."""


class Pacing:
    def __init__(self, rows: int, limits: Sequence[int], weights: Shares | None = None) -> None:
        """`rows` is a rank's stock batch. None computes more than its limit, or else than that."""
        self._stock = (rows,) * len(limits)
        self._room = self._limits = [max(limit, rows) for limit in limits]
        self._balancer = Balancer(sum(self._stock), limits=self._limits, weights=weights)
        self._idled = 0
        self.gain = Gain()
        self.speeds: Floats = np.ones(len(limits))
        """Stock batches in a second."""

    def loans(self) -> list[Loan]:
        if self.gain.is_resting:
            return []
        shares = self._balancer.shares
        return loans_for(self._without_stragglers(shares) if self._idled < _IDLE_STEPS else shares)

    def rows(self, loans: Sequence[Loan]) -> Shares:
        rows = [*self._stock]
        for lender, borrower, part in loans:
            rows[lender] -= round(part * self._stock[0])
            rows[borrower] += round(part * self._stock[0])
        return tuple(rows)

    def observe(self, loans: Sequence[Loan], seconds: Floats, room: Sequence[int]) -> None:
        """Take in the compute times of a step that had these loans."""
        balancer, rows = self._balancer, self.rows(loans)
        self._room = [*map(min, room, self._limits)]
        if rows == balancer.shares:
            balancer.observe(seconds, room=room)
        if not all(rows) or self._idled >= _IDLE_STEPS:
            self._idled = (self._idled + 1) % (_IDLE_STEPS + _TIMED_STEPS)
        if estimate := balancer.estimate:
            self.speeds = estimate.samples / estimate.seconds / self._stock[0]
        else:
            self.speeds = np.maximum(rows, 1) / seconds / self._stock[0]

    def _without_stragglers(self, shares: Shares) -> Shares:
        """The balancer gives each rank a row. With few rows, one can be too many."""
        estimate, rows = self._balancer.estimate, np.array(shares)
        while estimate:
            seconds = estimate.predict(tuple(rows)) * (rows > 0)
            with_one_more, last = estimate.predict(tuple(rows + 1)), int(seconds.argmax())
            with_one_more[(rows == 0) | (rows >= self._room)] = np.inf
            helper = int(with_one_more.argmin())
            if rows[last] > 1 or with_one_more[helper] > (1 - _IDLING_GAIN) * seconds[last]:
                break
            rows[last], rows[helper] = 0, rows[helper] + 1
        return tuple(rows.tolist())
