"""What the ranks do together in a step: deal the groups, sum the gradients, and swap their costs.

All hold the same table of costs and decide alike, with no leader to wait for.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from torch import Tensor

from paceline.balance.rates import Terms
from paceline.gradients.buffers import Buffers
from paceline.gradients.replication import copy_from
from paceline.graph.balance import costs
from paceline.graph.balance.assignment import assign
from paceline.graph.gradients import Summing
from paceline.graph.worker import Loss, Worker
from paceline.hardware.clock import Clock
from paceline.job.peers import Gathering, Peers


@dataclass(frozen=True)
class Tally:
    """A rank's figures for the metrics."""

    lanes: float
    cache_bytes: float
    operators: float
    reused: float


class GraphStrategy:
    """The gradient strategy for graphs, and what their divider decides by."""

    def __init__(self, worker: Worker, peers: Peers, clock: Clock, *, balance: bool) -> None:
        self.worker = worker
        self.tallies: tuple[Tally, ...] = ()
        self._peers, self.clock, self._balance = peers, clock, balance
        self._rates: list[Terms | None] = [None] * peers.size
        self._buffers, self._known = Buffers(worker.model, peers), set(worker.model.parameters())
        self._summing: Summing | None = None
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
        worker, ready = self.worker, self.clock.mark()

        def train() -> list[Tensor]:
            nonlocal ready
            losses = worker.train(own, loss, 1 / total)
            ready, rates = self.clock.mark(), worker.costs.rates or [0.0] * len(costs.GUESS)
            tally = Tally(worker.lanes, worker.cache.bytes, worker.operators, worker.reused)
            self._rows = self._peers.start_gather([*rates, *astuple(tally)])
            return losses

        mean = self._summing_now().step(train, 1 / total)
        self.clock.lap.exchanges.append((ready, self.clock.mark()))
        return mean

    def before_step(self) -> None:
        if new := [p for p in self.worker.model.parameters() if p not in self._known]:
            self._known.update(new)
            copy_from(0, new)

    def share_buffers(self, src: int) -> None:
        self._buffers.share_all(src)

    def _summing_now(self) -> Summing:
        """The script may have frozen, thawed or added parameters."""
        trained = {n: p for n, p in self.worker.model.named_parameters() if p.requires_grad}
        known = self._summing.parameters if self._summing else ()
        if not self._summing or [*map(id, known)] != [*map(id, trained.values())]:
            self._summing = Summing(trained, self._peers)
        return self._summing

    def receive(self) -> None:
        """Between two steps, read the costs that the ranks sent in the last."""
        if self._rows is not None:
            table, self._rows = self._rows(), None
            first = len(costs.GUESS)
            self._rates = [row if any(row) else None for row in table[:, :first].tolist()]
            tallies = table[:, first:].tolist()
            self.tallies = tuple(Tally(*row) for row in tallies)
