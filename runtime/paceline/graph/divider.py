"""The work divider for graphs: whole groups in place of slices of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from paceline.balance.shares import UNLIMITED, Shares
from paceline.balance.speed import Floats
from paceline.graph.snapshots import Group
from paceline.graph.team import GraphStrategy
from paceline.graph.worker import Loss
from paceline.hardware.clock import Timing
from paceline.job.seams import Part
from paceline.job.session import Session
from paceline.reporting.process import report
from paceline.sampling.order import Order, OrderState
from paceline.sampling.packed import Indices


class Batch:
    """One step's groups, dealt to the ranks."""

    def __init__(self, team: GraphStrategy, own: list[int], total: int) -> None:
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
        report(loss=mean)
        return mean


class GroupDivider:
    """Deals groups by their cost. It is its own source, since groups need no loading."""

    weighs_by_shares = True

    def __init__(self, session: Session, loader: DataLoader[Any], team: GraphStrategy) -> None:
        self._order, self._team = Order(loader, session.peers), team
        self._rank, self._progress = session.peers.rank, session.progress
        self._next: Indices = []
        self._recent: Floats = np.zeros(session.peers.size)
        self.shares: Shares = ()

    @property
    def computed(self) -> Shares:
        return self.shares

    def weight(self, part: Part) -> float:
        return part.shares[self._rank]

    def stop_rebalancing(self) -> None:
        pass

    def before_step(self, *, new_pass: bool) -> None:
        pass

    def after_step(self, part: Part) -> int:
        self._team.receive()
        return UNLIMITED

    def learn(self, timing: Timing) -> Sequence[float]:
        return ()

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int], told: Floats
    ) -> tuple[Sequence[float], Sequence[float]]:
        self._recent = 0.9 * self._recent + shares
        plain = (np.array(shares) / seconds).tolist()
        speeds = [self._team.speed(rank) or speed for rank, speed in enumerate(plain)]
        return (self._recent / self._recent.sum()).tolist(), speeds

    def begin(self, saved: OrderState | None = None, skip: int = 0) -> None:
        self.end()
        self._order.begin(saved, skip)

    def has_next(self) -> bool:
        self._next = self._next or self._order.next() or []
        return bool(self._next)

    def take(self) -> Part:
        groups, self._next = self._next, []
        if len(groups) >= 2 * (self._progress.global_batch or 0):
            self._progress.global_batch = len(groups)
        plan = self._team.deal(groups)
        self.shares = tuple(map(len, plan))
        return Part(Batch(self._team, plan[self._rank], len(groups)), self.shares)

    def end(self) -> None:
        self._next = []

    def state(self) -> OrderState:
        return self._order.state([self._next] if self._next else [])
