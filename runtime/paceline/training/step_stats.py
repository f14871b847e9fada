"""The ranks' running agreement on shares, weights and when to stop.

As a step starts, each rank sends one row of numbers to all others, and reads their rows when the
step has ended. The rows travel while it computes, so agreeing costs no waiting. All ranks see the
same table and decide alike, with no leader to wait for.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

import numpy as np

from paceline.balance.shares import UNLIMITED, Shares
from paceline.balance.speed import Floats
from paceline.hardware.clock import Clock, Timing
from paceline.job.peers import Gathering
from paceline.job.seams import TOLD, Part, Request, WorkDivider
from paceline.job.session import Session
from paceline.reporting.progress import RankProgress
from paceline.sampling.deal import Pieces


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
    LOADING = auto()
    EARLIER_LOADING = auto()
    DIVIDERS = auto()


class StepStatsExchange:
    """An all-gather of each rank's timings, loss weight and requests, once in each step."""

    def __init__(self, session: Session, clock: Clock, divider: WorkDivider) -> None:
        self.session, self.clock, self.divider = session, clock, divider
        self.peers, self.progress = session.peers, session.progress
        self._rows: Gathering | None = None
        self._timing: Timing | None = None
        """The step whose times are in the rows under way."""
        self._told: Sequence[float] | None = None
        """What the divider has made of that step."""
        self._part = Part(None, ())
        self._weights: Gathering | None = None
        self._weight: float | None = None
        self._last_weight = 1.0
        self._room = UNLIMITED
        self._blocked = self._reported_blocked = 0.0
        self._rank, self._totals = self.peers.rank, np.zeros((self.peers.size, 5))

    def regroup(self) -> None:
        """Collective. What was timed or sent in the old group is dropped."""
        self._rows = self._weights = self._timing = self._told = None
        self._blocked = self._reported_blocked = 0.0
        self.clock.drop_all()
        self._rank, self._totals = (
            self.peers.rank,
            self.peers.start_gather(self._totals[self._rank])(),
        )

    def send(self, step: int, part: Part | None, request: Request) -> None:
        """Tell the others this rank's weight for the step that starts, and its latest times.

        With no `part`, no step starts.
        """
        shares, weight = (part.shares, self.divider.weight(part)) if part else ((), 0.0)
        self._timing = timing = self.clock.oldest()
        loss, saved_step = self.progress.own_loss.value, self.progress.saved_step
        row = [0.0] * (_Column.DIVIDERS + TOLD)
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
            row[_Column.LOADING] = timing.loading
            row[_Column.EARLIER_LOADING] = timing.earlier_loading
            self._told = self.divider.learn(timing) if self._told is None else self._told
            row[_Column.DIVIDERS : _Column.DIVIDERS + len(self._told)] = self._told
        self._reported_blocked = self._blocked
        self._rows = self.peers.start_gather(row)
        if part:
            self._part, self._weight, self._last_weight = replace(part, batch=None), None, weight
            self._weights = self._rows
            if part.sizes and not isinstance(part.batch, Pieces):
                self.clock.split(part.sizes[0])

    def weight(self) -> float:
        """This rank's part of the step's total weight."""
        if self._weights is None:
            return 1 / self.peers.size
        if self._weight is None:
            weights: Sequence[float] = self._part.shares
            if not self.divider.weighs_by_shares:
                with self.clock.pause(), self.session.void.absorbing():
                    given = self._weights()[:, _Column.WEIGHT].tolist()
                    weights = given if any(given) else weights
            self._weight = weights[self.peers.rank] / math.fsum(weights)
        return self._weight

    def start_step(self, *, new_pass: bool) -> None:
        self.divider.before_step(new_pass=new_pass)
        self.clock.start()

    def finish_step(self) -> None:
        self.clock.stop(self._part.shares)
        self._room = self.divider.after_step(self._part)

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
            self._told = None
            self._blocked -= self._reported_blocked
            self._note_times(self._timing.shares, table)
        return Request(int(np.bitwise_or.reduce(table[:, _Column.REQUEST].astype(np.int64))))

    def _note_job(self, table: Floats) -> None:
        if weight := table[:, _Column.HAS_LOSS].sum():
            self.progress.mean_loss = sum(table[:, _Column.LOSS].tolist()) / float(weight)
        if self.peers.rank and table[0, _Column.SAVED_STEP] >= 0:
            self.progress.saved_step = int(table[0, _Column.SAVED_STEP])

    def _note_times(self, shares: Shares, table: Floats) -> None:
        """Learn from the ranks' times for a step with these shares, and report them."""
        compute, exchange = table[:, _Column.COMPUTE], table[:, _Column.EXCHANGE]
        room = table[:, _Column.ROOM].astype(np.int64).tolist()
        parts, speeds = self.divider.observe(shares, compute, room, table[:, _Column.DIVIDERS :])
        # The last rank to finish waits for nobody: all of its exchange is communication.
        communication = exchange.min()
        # The ranks meet as they read a stream, so the same holds there.
        earlier = table[:, _Column.EARLIER_LOADING]
        self._totals[:, 0] += shares
        self._totals[:, 1] += (compute - table[:, _Column.LOADING]).clip(0)
        self._totals[:, 2] += communication
        self._totals[:, 3] += exchange - communication + table[:, _Column.PAUSED]
        self._totals[:, 3] += earlier - earlier.min()
        self._totals[:, 4] += table[:, _Column.LOADING] + earlier.min()
        self.progress.ranks = tuple(
            RankProgress(part, speed, *totals)
            for part, speed, totals in zip(parts, speeds, self._totals.tolist(), strict=True)
        )
