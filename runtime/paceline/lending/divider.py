"""The work divider of a script whose ranks keep their stock batches."""

import math
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from paceline.balance.costs import FIGURES
from paceline.balance.loans import Loan
from paceline.balance.shares import Shares, recalled
from paceline.balance.speed import Floats
from paceline.hardware.cgroup import cpu_quota
from paceline.hardware.clock import Clock, Timing
from paceline.hardware.devices import Device
from paceline.job.seams import Learned, Part
from paceline.job.session import Session
from paceline.lending.lender import Lending
from paceline.sampling.divider import SampleDivider, Sharing

_SECONDS_A_QUOTA = 10.0
"""A pod can be resized in place."""

_BOTH_PASSES = 3
"""A call's forward and backward pass, over its forward pass."""

_FOLLOW = 0.02
"""The part of a step in the usual width of a row."""


class LendingDivider(SampleDivider):
    """Once it lends, the ranks' speeds decide the loans, and no longer the deal."""

    def __init__(self, session: Session, device: Device, rules: Sharing, *, may_drop: bool) -> None:
        super().__init__(session, device, rules, may_drop=may_drop)
        self._width = 0.0
        self._quota = self._quota_until = 0.0
        self.lending: Lending | None = None
        self._used: deque[list[Loan]] = deque()
        """In each step whose times have not come yet."""

    def lend(self, clock: Clock) -> Lending:
        """Collective."""
        self.lending = Lending(self._session, self.device, clock, self.costs, self._rules.most)
        return self.lending

    def regroup(self) -> bool:
        self._used.clear()
        return super().regroup()

    def recall(self, learned: Learned) -> None:
        if self.lending:
            self.lending.first_shares = recalled(learned, self._kinds, sum(self.shares))
        else:
            super().recall(learned)

    @property
    def computed(self) -> Shares:
        if not (self.lending and self.lending.pacing and self.lending.used):
            return super().computed
        rows = self.lending.pacing.rows(self.lending.used)
        return tuple(round(sum(self.shares) * each / sum(rows)) for each in rows)

    def after_step(self, part: Part) -> int:
        self._used.append(used := self.lending.used if self.lending else [])
        if not self.lending:
            return super().after_step(part)
        pacing = self.lending.pacing
        return self._memory.after_step(max(pacing.rows(used)[self._rank] if pacing else 1, 1))

    def learn(self, timing: Timing) -> Sequence[float]:
        return [*super().learn(timing), self._pace(timing)]

    def _pace(self, timing: Timing) -> float:
        """The seconds that loans are to make equal."""
        seconds, processor = timing.compute, timing.processor
        # Ranks that meet in every layer cannot make up there for the time of a loss or an update.
        if self.lending and self.lending.is_in_lockstep and timing.pieces:
            seconds = _BOTH_PASSES * math.fsum(each for _, each in timing.pieces)
            processor = _BOTH_PASSES * timing.processor_in_pieces
        if not self.lending or self.device.is_async:
            return seconds
        if time.monotonic() > self._quota_until:
            self._quota = cpu_quota() / self._session.world.local_size
            self._quota_until = time.monotonic() + _SECONDS_A_QUOTA
        # Under a quota a rank is held up in its waits too, and would look faster than it is.
        return max(seconds, processor / self._quota)

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int], told: Floats
    ) -> tuple[Sequence[float], Sequence[float]]:
        used = self._used.popleft()
        told, paces = told[:, :FIGURES], told[:, FIGURES]
        if not self.lending:
            return super().observe(shares, seconds, room, told)
        self._rooms = [*map(min, self._limits, room)]
        if not (pacing := self.lending.pacing):
            return [1 / len(shares)] * len(shares), (np.array(shares) / seconds).tolist()
        rows = pacing.rows(used)
        seconds = paces * self._as_if_usual(rows, *told[:, -2:].T)
        pacing.observe(used, seconds, room)
        return [each / sum(rows) for each in rows], (pacing.speeds * np.mean(shares)).tolist()

    def _as_if_usual(self, planned: Shares, rows: Floats, tokens: Floats) -> Floats | float:
        """A factor for each rank's time, so that long samples are not taken for a slow rank."""
        if not tokens.any():
            return 1.0
        width, each = math.fsum(tokens) / math.fsum(rows), math.fsum(rows) / sum(planned)
        self._width += (width - self._width) * _FOLLOW if self._width else width
        if (tokens == rows * self._width).all():
            return 1.0
        usual = np.array(planned) * each * self._width
        return np.where(tokens * usual > 0, usual / tokens.clip(1), 1.0)
