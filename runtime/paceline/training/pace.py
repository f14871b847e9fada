"""The ranks' running agreement on shares, weights and when to stop.

As a step starts, each rank sends one row of numbers to all others, and reads their rows when the
step has ended. The rows travel while it computes, so agreeing costs no waiting. All ranks see the
same table and decide alike, with no leader to wait for.
"""

import math
import time
from collections.abc import Sequence
from enum import IntEnum, IntFlag, auto

import numpy as np

from paceline.balance.balancer import Balancer
from paceline.balance.shares import Shares
from paceline.balance.speed import Floats
from paceline.reporting.log import logger
from paceline.reporting.progress import Progress, RankProgress
from paceline.training.clock import Clock, Timing
from paceline.training.memory import UNLIMITED, Memory
from paceline.training.peers import Gathering, Peers


class Request(IntFlag):
    """What one rank asks all to do between two steps."""

    NONE = 0
    SAVE = auto()
    STOP = auto()


class _Column(IntEnum):
    PLAN = 0
    WEIGHT = auto()
    REQUEST = auto()
    SAVED_STEP = auto()
    ROOM = auto()
    LOSS = auto()
    HAS_LOSS = auto()
    COMPUTE = auto()
    EXCHANGE = auto()
    PAUSED = auto()


class Pace:
    def __init__(
        self,
        peers: Peers,
        clock: Clock,
        memory: Memory,
        progress: Progress,
        *,
        limits: Sequence[int],
        start_weights: Sequence[float],
        least: int,
        follow_speed: bool,
    ) -> None:
        self.peers, self.clock, self.memory, self.progress = peers, clock, memory, progress
        self._limits, self._start_weights = limits, start_weights
        self._least, self._follow_speed = least, follow_speed
        self.balancer: Balancer | None = None
        self._rows: Gathering | None = None
        self._timing: Timing | None = None
        """The step whose times are in the rows under way."""
        self._shares: Shares = ()
        self._weights: Gathering | None = None
        self._weight: float | None = None
        self._last_weight = 1.0
        self._room = UNLIMITED
        self._told_of_memory = False
        self._blocked = self._reported_blocked = 0.0
        self._totals = np.zeros((peers.size, 4))

    def cut(self, size: int) -> Shares:
        """The shares of a batch. The first size asked for counts as that of a full batch."""
        # A batch sampler need not state its size, and its first batch may be an unusual one.
        if self.balancer is None or size >= 2 * self.balancer.batch:
            known = self.balancer.shares if self.balancer and all(self.balancer.shares) else None
            self.balancer = Balancer(
                size,
                limits=self._limits,
                weights=known or self._start_weights,
                least=self._least,
                follow_speed=self._follow_speed,
            )
            self.progress.global_batch = size
        return self.balancer.cut(size)

    def send(self, step: int, shares: Shares, weight: float, request: Request) -> None:
        """Tell the others this rank's weight for the step that starts, and its latest times.

        With no `shares`, no step starts.
        """
        self._timing = timing = self.clock.oldest()
        loss, saved_step = self.progress.own_loss.value, self.progress.saved_step
        row = [0.0] * len(_Column)
        row[_Column.PLAN] = hash((step, shares)) % 2**48
        row[_Column.WEIGHT] = weight
        row[_Column.REQUEST] = request
        row[_Column.SAVED_STEP] = -1 if saved_step is None else saved_step
        row[_Column.ROOM] = self._room
        if loss is not None and self._last_weight:
            row[_Column.LOSS] = loss * self._last_weight
            row[_Column.HAS_LOSS] = self._last_weight
        if timing is not None:
            row[_Column.COMPUTE] = timing.compute
            row[_Column.EXCHANGE] = timing.exchange
            row[_Column.PAUSED] = timing.paused + self._blocked
        self._reported_blocked = self._blocked
        self._rows = self.peers.start_gather(row)
        if shares:
            self._shares, self._weight, self._last_weight = shares, None, weight
            self._weights = self._rows

    def weight(self, *, by_samples: bool) -> float:
        """This rank's part of the step's total weight."""
        if self._weights is None:
            return 1 / self.peers.size
        if self._weight is None:
            weights: Sequence[float] = self._shares
            if not by_samples:
                start = self.clock.mark()
                given = self._weights()[:, _Column.WEIGHT].tolist()
                self.clock.lap.pauses.append((start, self.clock.mark()))
                weights = given if any(given) else weights
            self._weight = weights[self.peers.rank] / math.fsum(weights)
        return self._weight

    def start_step(self) -> None:
        self.memory.before_step()
        self.clock.start()

    def finish_step(self) -> None:
        self.clock.stop(self._shares)
        self._room = self.memory.after_step(max(self._shares[self.peers.rank], 1))

    def receive(self) -> Request:
        """Read the rows that are under way, and return what any rank asked for."""
        if self._rows is None:
            return Request.NONE
        start = time.perf_counter()
        table, self._rows = self._rows(), None
        self._blocked += time.perf_counter() - start
        plans = table[:, _Column.PLAN]
        if (plans != plans[0]).any():
            raise RuntimeError(
                f"ranks 0 and {(plans != plans[0]).argmax()} are at different steps. Every rank "
                "must take the same batches from the prepared loader, and leave its loop together."
            )
        self._note_job(table)
        # Until every rank's device has done that step, each sends its times for it again.
        if self._timing is not None and table[:, _Column.COMPUTE].all():
            self.clock.drop_oldest()
            self._blocked -= self._reported_blocked
            self.note_times(self._timing.shares, table)
        return Request(int(np.bitwise_or.reduce(table[:, _Column.REQUEST].astype(np.int64))))

    def _note_job(self, table: Floats) -> None:
        if weight := table[:, _Column.HAS_LOSS].sum():
            self.progress.mean_loss = sum(table[:, _Column.LOSS].tolist()) / float(weight)
        if self.peers.rank and table[0, _Column.SAVED_STEP] >= 0:
            self.progress.saved_step = int(table[0, _Column.SAVED_STEP])

    def note_times(self, shares: Shares, table: Floats) -> None:
        """Learn from the ranks' times for a step with these shares, and report them."""
        balancer = self.balancer
        assert balancer is not None
        compute, exchange = table[:, _Column.COMPUTE], table[:, _Column.EXCHANGE]
        seconds = balancer.as_full_batch(shares, compute)
        if seconds is not None:
            balancer.observe(seconds, room=table[:, _Column.ROOM].astype(np.int64).tolist())
        if self.peers.rank in balancer.short_of_memory and not self._told_of_memory:
            self._told_of_memory = True
            logger.info(
                "rank %d is quick enough for a larger share, but has memory for about %d samples",
                *(self.peers.rank, self._room),
            )
        estimate = balancer.estimate
        speeds = estimate.samples / estimate.seconds if estimate else np.array(shares) / compute
        # The last rank to finish waits for nobody: all of its exchange is communication.
        communication = exchange.min()
        self._totals[:, 0] += shares
        self._totals[:, 1] += compute
        self._totals[:, 2] += communication
        self._totals[:, 3] += exchange - communication + table[:, _Column.PAUSED]
        self.progress.ranks = tuple(
            RankProgress(share / balancer.batch, speed, *totals)
            for share, speed, totals in zip(
                balancer.shares, speeds.tolist(), self._totals.tolist(), strict=True
            )
        )
