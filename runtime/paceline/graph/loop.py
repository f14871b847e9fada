"""The ordinary training loop, with whole groups in place of slices of a batch.

Epochs, checkpoints, stopping and metrics are inherited as they are.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from paceline.balance.shares import Shares
from paceline.balance.speed import Floats
from paceline.graph.snapshots import Group
from paceline.graph.team import Team
from paceline.graph.worker import Loss
from paceline.reporting import session
from paceline.training.loop import Loop
from paceline.training.memory import UNLIMITED, Memory
from paceline.training.order import Indices, Order
from paceline.training.pace import Pace, Request
from paceline.training.peers import Peers
from paceline.training.source import Part, Source


class Batch:
    """One step's groups, dealt to the ranks."""

    def __init__(self, team: Team, own: list[int], total: int) -> None:
        self._team, self._own, self._total = team, own, total

    @property
    def groups(self) -> list[Group]:
        """Those that this rank trains, which may be none."""
        return [self._team.worker.catalogue.groups[number] for number in self._own]

    def backward(self, loss: Loss) -> Tensor:
        """Run forward and backward for the mean of `loss(output, group)` over all ranks' groups.

        Every rank must call it. It adds that mean's gradient to `grad`, and returns the mean.
        """
        if not callable(loss):
            raise TypeError("pass the loss as a function of the model's output and the group")
        if not torch.is_grad_enabled():
            raise RuntimeError("batch.backward cannot run under torch.no_grad()")
        mean = self._team.backward(self._own, self._total, loss)
        session.report(loss=mean)
        return mean


class GroupPace(Pace):
    """Carries requests and times. The team, not its balancer, decides who trains what."""

    def __init__(self, peers: Peers, team: Team) -> None:
        super().__init__(
            peers,
            team.clock,
            Memory(team.worker.device, sharers=1),
            session.current(),
            limits=[UNLIMITED] * peers.size,
            start_weights=[1] * peers.size,
            least=1,
            follow_speed=False,
        )
        self._team = team
        self._recent: Floats = np.zeros(peers.size)

    def receive(self) -> Request:
        self._team.receive()
        return super().receive()

    def note_times(self, shares: Shares, table: Floats) -> None:
        super().note_times(shares, table)
        self._recent = 0.9 * self._recent + shares
        parts = (self._recent / self._recent.sum()).tolist()
        self.progress.ranks = tuple(
            replace(
                entry,
                share=parts[rank],
                samples_per_second=self._team.speed(rank) or entry.samples_per_second,
            )
            for rank, entry in enumerate(self.progress.ranks)
        )


class GroupLoop(Loop):
    def __init__(self, loader: DataLoader[Any], pace: GroupPace, team: Team) -> None:
        self._groups = _GroupSource(loader, pace, team)
        super().__init__(team.worker.model, loader, pace, weight=None, least=1)

    @property
    def shares(self) -> Shares:
        return self._groups.counts

    def open_source(self, pace: Pace, least: int) -> Source:
        return self._groups


class _GroupSource:
    """Keeps the order and its place in checkpoints. Groups are in memory, so nothing is loaded."""

    def __init__(self, loader: DataLoader[Any], pace: Pace, team: Team) -> None:
        self._order, self._pace, self._team = Order(loader, pace.peers), pace, team
        self._next: Indices = []
        self.counts: Shares = ()

    def begin(self, saved: dict[str, Any] | None = None) -> None:
        self.end()
        self._order.begin(saved)

    def has_next(self) -> bool:
        self._next = self._next or self._order.next() or []
        return bool(self._next)

    def take(self) -> Part:
        groups, self._next = self._next, []
        self._pace.cut(len(groups))  # Only so that it learns the size of a batch.
        plan = self._team.deal(groups)
        self.counts = tuple(map(len, plan))
        return Part(Batch(self._team, plan[self._pace.peers.rank], len(groups)), self.counts)

    def end(self) -> None:
        self._next = []

    def state(self) -> dict[str, Any]:
        return self._order.state([self._next] if self._next else [])
