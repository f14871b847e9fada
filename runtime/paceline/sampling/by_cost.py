"""Dealing a batch by the costs that the script has given for its samples."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from paceline.balance.assignment import Budget, Rates, Size, assign, assign_runs, rounded
from paceline.balance.costs import Costs
from paceline.balance.shares import UNLIMITED
from paceline.balance.speed import Floats
from paceline.job.session import Session
from paceline.sampling.deal import Deal
from paceline.sampling.source import length

Cost = Floats | Callable[[Any], float]

_MEAN_WIDTH = 256
"""Costs come in any unit, and are restated as tokens of which a sample has about so many."""


def checked(cost: Any, loader: DataLoader[Any]) -> Cost | None:
    if cost is None or callable(cost):
        return cost  # type: ignore[no-any-return]
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError("a stream has no indices, so cost must be a function of a sample")
    try:
        costs: Floats = np.asarray(cost, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError("cost must be a number for each index, or a function of a sample") from None
    if costs.ndim != 1 or length(loader.dataset) not in (None, len(costs)):
        raise ValueError(
            f"cost has the shape {costs.shape}, but the data set has {length(loader.dataset)} "
            "samples. Give one number for each."
        )
    _check_values(costs)
    return costs


def _check_values(costs: Floats) -> None:
    if len(odd := costs[~((costs >= 0) & (costs < math.inf))]):
        raise ValueError(f"a sample's cost must be finite and not negative, but is {odd[0]}")


class CostDealer:
    """Constructing it is collective."""

    def __init__(
        self, session: Session, costs: Costs, rows: int, *, in_pieces: bool, follow_speed: bool
    ) -> None:
        """This rank computes at most so many `rows` together."""
        self._rank, self._progress, self._costs = session.peers.rank, session.progress, costs
        self._rows = session.peers.gather(rows)
        self._in_pieces, self._follow_speed = in_pieces, follow_speed
        self.room: Sequence[int] = [UNLIMITED] * len(self._rows)
        """The padded tokens that each rank's memory holds."""
        self._scale = 0.0

    def deal(self, costs: Sequence[float]) -> Deal:
        widths = self._widths(np.array(costs))
        rates = self._costs.rates(widths)
        if not self._follow_speed:
            rates = [Rates(*map(math.fsum, zip(*rates, strict=True)))] * len(rates)
        budgets = [*map(Budget, self.room, self._rows)]
        if self._in_pieces:
            plan = assign(widths, rates, budgets)
        elif not (
            # The room errs low, and the script may know better.
            plan := assign_runs(widths, rates, budgets)  # type: ignore[assignment]
            or assign_runs(widths, rates, [Budget(rows=rows) for rows in self._rows])
        ):
            raise ValueError(
                f"a batch of {len(widths)} samples does not fit: the ranks hold at most "
                f"{sum(self._rows)} in all. Raise max_samples, add workers, or pass pieces=True."
            )
        self._progress.count_tokens(len(widths) * max(widths), plan.tokens)
        order = [*itertools.chain(*(piece.places for own in plan.pieces for piece in own))]
        sizes = tuple(piece.size for piece in plan.pieces[self._rank]) or (Size(0, widths[0]),)
        pieces = tuple(size.rows for size in sizes) if self._in_pieces else None
        return Deal(plan.shares, self._rank, pieces=pieces, order=order, sizes=sizes)

    def _widths(self, costs: Floats) -> list[int]:
        _check_values(costs)
        if not self._scale and costs.any():
            self._scale = _MEAN_WIDTH * len(costs) / math.fsum(costs)
        distinct, which = np.unique(np.ceil(costs * self._scale), return_inverse=True)
        widths = np.array([rounded(int(each), UNLIMITED) for each in distinct])
        return widths[which].tolist()  # type: ignore[no-any-return]
