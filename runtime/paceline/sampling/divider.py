"""Shares of each batch that follow the ranks' speeds, within their memory."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.balance.balancer import Balancer
from paceline.balance.shares import Shares
from paceline.balance.speed import Floats
from paceline.devices import Device
from paceline.peers import Peers
from paceline.reporting.log import logger
from paceline.sampling.indexed import IndexedSource
from paceline.sampling.memory import Memory
from paceline.sampling.source import Cut
from paceline.sampling.stream import StreamSource
from paceline.seams import DataSource, Part
from paceline.session import Session

Weight = Callable[[Any], float | torch.Tensor]


class SampleDivider:
    """Constructing it is collective. No rank takes fewer than `least` samples, if it takes any."""

    def __init__(
        self,
        session: Session,
        device: Device,
        *,
        weight: Weight | None,
        may_drop: bool,
        follow_speed: bool,
        limit: int,
        least: int,
    ) -> None:
        self._rank, self._progress = session.peers.rank, session.progress
        self._weigh, self._follow_speed, self._least = weight, follow_speed, least
        self.weighs_by_shares = weight is None and not may_drop
        self._held = False
        self._memory = Memory(device, sharers=session.world.local_size)
        # Before any step has shown what fits, a GPU's memory is the safest guide to its share.
        own = round(device.capacity() / 2**30), limit
        gibibytes, self._limits = zip(*session.peers.gather(own), strict=True)
        self._start_weights = gibibytes if follow_speed and all(gibibytes) else None
        self._balancer: Balancer | None = None
        self._started = self._told_of_memory = False

    @property
    def shares(self) -> Shares:
        return self._balancer.shares if self._balancer else ()

    def hold_shares(self) -> None:
        self._held, self._follow_speed = True, False
        if self._balancer:
            self._balancer.follow_speed = False

    def cut(self, size: int) -> Shares:
        """The shares of a batch. The first size asked for counts as that of a full batch."""
        # A batch sampler need not state its size, and its first batch may be an unusual one.
        if self._balancer is None or size >= 2 * self._balancer.batch:
            known = self.shares if all(self.shares) else None
            self._balancer = Balancer(
                size,
                limits=self._limits,
                weights=known or self._start_weights,
                least=self._least,
                follow_speed=self._follow_speed,
            )
            self._progress.global_batch = size
        if self._held and size < self._balancer.batch:
            ends = [min(end, size) for end in accumulate(self.shares, initial=0)]
            return tuple(end - start for start, end in pairwise(ends))
        return self._balancer.cut(size)

    def weight(self, part: Part) -> float:
        weight = float(max(part.shares[self._rank] - part.dropped, 0))
        if self._weigh and weight:
            weight = float(self._weigh(part.batch))
            if not 0 <= weight < math.inf:
                raise ValueError(f"weight(batch) must be finite and not negative, but is {weight}")
        return weight

    def before_step(self, *, new_pass: bool) -> None:
        if not self._started:
            self._started = True
            self._memory.before_training()
        if new_pass:
            self._memory.before_pass()
        self._memory.before_step()

    def after_step(self, shares: Shares) -> int:
        return self._memory.after_step(max(shares[self._rank], 1))

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int]
    ) -> tuple[Sequence[float], Sequence[float]]:
        balancer = self._balancer
        assert balancer is not None
        if (as_if_full := balancer.as_full_batch(shares, seconds)) is not None:
            balancer.observe(as_if_full, room=room)
        if self._rank in balancer.short_of_memory and not self._told_of_memory:
            self._told_of_memory = True
            logger.info(
                "rank %d is quick enough for a larger share, but has memory for about %d samples",
                *(self._rank, room[self._rank]),
            )
        estimate = balancer.estimate
        speeds = estimate.samples / estimate.seconds if estimate else np.array(shares) / seconds
        return [share / balancer.batch for share in balancer.shares], speeds.tolist()


def open_source(loader: DataLoader[Any], peers: Peers, cut: Cut, *, least: int) -> DataSource:
    """Collective."""
    kind = StreamSource if isinstance(loader.dataset, IterableDataset) else IndexedSource
    return kind(loader, peers, cut, least=least)
