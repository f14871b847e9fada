"""Dealing a step's samples again by their cost, once each rank has loaded its stock batches.

So the data set is read once, by the loader's own workers, and a collator draws what it would have.
"""

import itertools
import math
import time
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from paceline.balance.assignment import (
    Assignment,
    Budget,
    Rates,
    assign,
    assign_runs,
    kept_at_home,
    terms,
)
from paceline.balance.costs import Costs
from paceline.balance.speed import Floats
from paceline.job.session import Session
from paceline.trainers.splitting import Objection
from paceline.trainers.units import Units, Work

_LEAST_GAIN = 0.03
"""Of a step. For less, the micro-batches stay as they came."""

_FADING = 0.95
"""Of the time that the last parcels took, in each step without any. So they are tried again."""


class _Column(IntEnum):
    OBJECTION = 0
    KIND = auto()
    LARGEST = auto()
    TRAVEL = auto()
    GROWTH = auto()
    PIECES = auto()
    ROWS = auto()
    TOKENS = auto()
    SQUARES = auto()
    LENGTHS = auto()


class Dealt(NamedTuple):
    work: Work
    owners: list[int]
    """The rank from which each of its units came."""


class Redealer:
    def __init__(self, session: Session, costs: Costs) -> None:
        self._peers, self._progress, self._costs = session.peers, session.progress, costs
        self._largest = self._travel = 0.0
        self._table: Floats = np.zeros(0)

    def agree(self, units: Units | Objection, most: int, growth: float) -> Objection:
        """Collective. No rank has over `most` samples in this step.

        This one has memory for `growth` times the largest micro-batch.
        """
        row = np.zeros(_Column.LENGTHS + most)
        if isinstance(units, Objection) or len(units.lengths) > most:
            row[_Column.OBJECTION] = units if isinstance(units, Objection) else Objection.FOR_GOOD
        else:
            sizes = np.array([terms(*size) for size in units.sizes] or [(0,) * 4])
            head = [Objection.NONE, units.kind, sizes[:, 2].max(), self._travel, growth]
            head += [*sizes.sum(0)]
            row[: len(head) + len(units.lengths)] = *head, *units.lengths
        self._table = table = self._peers.start_gather(row)()
        differ = len(set(table[:, _Column.KIND])) > 1
        return Objection(max(int(table[:, _Column.OBJECTION].max()), differ))

    def deal(self, units: Units, passes: int | None, *, apart: bool) -> list[Dealt] | None:
        """Collective, once all agree. None if that gains nothing.

        FSDP needs so many `passes`. Otherwise this rank can keep other ranks' units `apart`.
        """
        table, lengths = self._table, self._table[:, _Column.LENGTHS :]
        owners = lengths.nonzero()[0].tolist()
        distinct, which = np.unique(lengths[lengths > 0].astype(np.int64), return_inverse=True)
        widths = np.array([*map(units.width, distinct.tolist())])[which].tolist()
        plan = self._plan(widths, units.most_in_a_piece, passes)
        stock = math.fsum(table[:, _Column.TOKENS])
        self._progress.count_tokens(stock, plan.tokens if plan else stock)
        self._travel *= _FADING
        if not plan:
            return None
        pieces, rank = kept_at_home(plan, widths, owners), self._peers.rank
        if apart and not passes:
            runs = (itertools.groupby(sorted(each), owners.__getitem__) for each in pieces[rank])
            pieces[rank] = [[*places] for _, places in itertools.chain(*runs)]
        return self._carry_out(units, pieces, owners)

    def growth_of(self, dealt: list[Dealt] | None) -> float:
        tokens = (work.size.tokens for work, _ in dealt or () if work.size)
        return max(max(tokens, default=0) / (self._largest or 1), 1.0)

    def _plan(self, widths: list[int], rows: int, passes: int | None) -> Assignment | None:
        table = self._table
        # The ranks have just met, so none can make up for what another spent before.
        rates = [Rates(*own[:-1]) for own in self._costs.rates(widths)]
        # In the stock run any rank might have got the largest batch that any has had.
        self._largest = max(self._largest, table[:, _Column.LARGEST].max())
        if passes:  # A rank can then take more only in larger pieces.
            growths = table[:, _Column.GROWTH].clip(1, len(rates)).tolist()
            budgets = [Budget(int(self._largest * growth), rows) for growth in growths]
            plan = assign_runs(widths, rates, budgets, passes)
        else:
            plan = assign(widths, rates, [Budget(int(self._largest), rows)] * len(rates))
        costs = table[:, _Column.PIECES : _Column.LENGTHS] * np.array(rates)[:, :-1]
        stock = max(map(math.fsum, costs.tolist()))
        travel = table[:, _Column.TRAVEL].min()  # The others waited for the last to come.
        return plan if plan and max(plan.seconds) + travel < (1 - _LEAST_GAIN) * stock else None

    def _carry_out(
        self, units: Units, pieces: list[list[list[int]]], owners: list[int]
    ) -> list[Dealt]:
        rank = self._peers.rank
        held = [sorted(itertools.chain(*own)) for own in pieces]
        first = owners.index(rank) if rank in owners else 0
        sent = [[place - first for place in places if owners[place] == rank] for places in held]
        parcels = [units.parcel(numbers) if numbers else None for numbers in sent]
        arrived = [parcels[rank]]
        if any(owners[place] != to for to, places in enumerate(held) for place in places):
            start, arrived = time.perf_counter(), self._peers.swap(parcels)
            arrived.insert(rank, parcels[rank])
            self._travel = time.perf_counter() - start
        if not held[rank]:
            return []
        piece = units.opened([parcel for parcel in arrived if parcel])
        numbers = {place: number for number, place in enumerate(held[rank])}
        # The widest comes last, so that its backward pass hides the most of the exchange.
        return [
            Dealt(piece([*map(numbers.__getitem__, places)]), [*map(owners.__getitem__, places)])
            for places in reversed(pieces[rank])
        ]
