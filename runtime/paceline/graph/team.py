"""What the ranks do together in a step: deal the groups, sum the gradients, and swap their costs.

All hold the same table of costs and decide alike, with no leader to wait for.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np
import torch
from torch import Tensor

from paceline.graph import gradients
from paceline.graph.balance import costs
from paceline.graph.balance.assignment import assign
from paceline.graph.worker import Loss, Worker
from paceline.training.clock import Clock
from paceline.training.peers import Gathering, Peers


@dataclass(frozen=True)
class Tally:
    """A rank's figures for the metrics."""

    lanes: float
    cache_bytes: float
    operators: float
    reused: float


class Team:
    def __init__(self, worker: Worker, peers: Peers, clock: Clock, *, balance: bool) -> None:
        self.worker = worker
        self.tallies: tuple[Tally, ...] = ()
        self._peers, self.clock, self._balance = peers, clock, balance
        self._rates: list[costs.Terms | None] = [None] * peers.size
        self._rows: Gathering | None = None
        catalogue = worker.catalogue
        alone = [
            costs.terms([window], catalogue.sizes, sharing=worker.sharing)[0]
            for window in catalogue.windows
        ]
        self._mean_group = [math.fsum(column) / len(alone) for column in zip(*alone, strict=True)]

    def deal(self, groups: Sequence[int]) -> list[list[int]]:
        """Each rank's groups, in order of time."""
        catalogue, ranks = self.worker.catalogue, self._peers.size
        if not self._balance:
            return [catalogue.in_order_of_time(groups[rank::ranks]) for rank in range(ranks)]
        ordered = catalogue.in_order_of_time(groups)
        windows = [catalogue.windows[group] for group in ordered]
        known = [rates for rates in self._rates if rates]
        guess = costs.GUESS if self.worker.sharing else (*costs.GUESS[:3], 0.0, 0.0, 0.0)
        usual = [math.fsum(column) / len(known) for column in zip(*known, strict=True)] or guess
        plan = assign(windows, catalogue.sizes, [rates or usual for rates in self._rates])
        return [[ordered[place] for place in places] for places in plan]

    def speed(self, rank: int) -> float | None:
        """Groups of the mean size a second, whichever groups the rank was in fact given."""
        rates = self._rates[rank]
        if rates is None:
            return None
        return 1 / sum(rate * term for rate, term in zip(rates, self._mean_group, strict=True))

    def backward(self, own: Sequence[int], total: int, loss: Loss) -> Tensor:
        worker = self.worker
        parameters = [p for p in worker.model.parameters() if p.requires_grad]
        with gradients.collected(parameters) as fresh:
            losses = worker.train(own, loss, 1 / total)
        dtype = torch.promote_types(parameters[0].dtype, torch.float32)
        part = torch.zeros((), dtype=dtype, device=worker.device.place)
        if losses:
            part += torch.stack([value.to(dtype) for value in losses]).sum() / total
        ready = self.clock.mark()
        rates = worker.costs.rates or [0.0] * len(costs.GUESS)
        tally = astuple(Tally(worker.lanes, worker.cache.bytes, worker.operators, worker.reused))
        here = [gradient is not None for gradient in fresh]
        self._rows = rows = self._peers.start_gather([*rates, *tally, *here])
        sums, mean = gradients.summed(parameters, fresh, part)
        # As in one process, a parameter that no group reached keeps its `grad` of None.
        anywhere = here if all(here) else rows()[:, -len(here) :].any(axis=0)
        self.clock.lap.exchanges.append((ready, self.clock.mark()))
        for place in np.flatnonzero(anywhere):
            gradients.add(parameters[place], sums[place])
        return mean

    def receive(self) -> None:
        """Between two steps, read the costs that the ranks sent in the last."""
        if self._rows is not None:
            table, self._rows = self._rows(), None
            first = len(costs.GUESS)
            self._rates = [row if any(row) else None for row in table[:, :first].tolist()]
            tallies = table[:, first : first + len(fields(Tally))].tolist()
            self.tallies = tuple(Tally(*row) for row in tallies)
