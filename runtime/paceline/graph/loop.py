"""The ordinary training loop, with whole groups in place of slices of a batch.

Epochs, checkpoints, stopping and metrics are inherited as they are.
"""

from collections.abc import Callable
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
from paceline.training.indexed import IndexedSource
from paceline.training.loop import Loop
from paceline.training.memory import UNLIMITED, Memory
from paceline.training.pace import Pace
from paceline.training.peers import Peers
from paceline.training.source import Part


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

    def _note_times(self, shares: Shares, table: Floats) -> None:
        super()._note_times(shares, table)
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
        super().__init__(team.worker.model, loader, pace, weight=None, least=1)
        self._team = team
        self._counts: Shares = ()
        self._source = _GroupSource(loader, pace, self._deal)

    @property
    def shares(self) -> Shares:
        return self._counts

    def _deal(self, groups: list[int]) -> Part:
        plan = self._team.deal(groups)
        self._counts = tuple(map(len, plan))
        return Part(Batch(self._team, plan[self.peers.rank], len(groups)), self._counts)


class _GroupSource(IndexedSource):
    """Keeps the order and its place in checkpoints. Groups are in memory, so nothing is loaded."""

    def __init__(
        self, loader: DataLoader[Any], pace: Pace, deal: Callable[[list[int]], Part]
    ) -> None:
        super().__init__(loader, pace.peers, pace.cut, least=1)
        self._deal = deal

    def take(self) -> Part:
        self._feed.queue.popleft()
        return self._deal(self._planned.popleft()[0])
