"""The work divider of a script whose ranks keep their stock batches."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from paceline.balance.loans import Loan
from paceline.balance.shares import Shares
from paceline.balance.speed import Floats
from paceline.hardware.clock import Clock
from paceline.hardware.devices import Device
from paceline.job.session import Session
from paceline.lending.lender import Lending
from paceline.sampling.divider import SampleDivider, Sharing


class LendingDivider(SampleDivider):
    """Once it lends, the ranks' speeds decide the loans, and no longer the deal."""

    def __init__(self, session: Session, device: Device, rules: Sharing, *, may_drop: bool) -> None:
        super().__init__(session, device, rules, may_drop=may_drop)
        self._session, self._device = session, device
        self.lending: Lending | None = None
        self._used: deque[list[Loan]] = deque()
        """In each step whose times have not come yet."""

    def lend(self, clock: Clock) -> Lending:
        """Collective."""
        self.lending = Lending(self._session, self._device, clock, self._rules.most)
        return self.lending

    @property
    def computed(self) -> Shares:
        if not (self.lending and self.lending.pacing and self.lending.used):
            return super().computed
        rows = self.lending.pacing.rows(self.lending.used)
        return tuple(round(sum(self.shares) * each / sum(rows)) for each in rows)

    def after_step(self, samples: int) -> int:
        self._used.append(used := self.lending.used if self.lending else [])
        if not self.lending:
            return super().after_step(samples)
        pacing = self.lending.pacing
        return self._memory.after_step(max(pacing.rows(used)[self._rank] if pacing else 1, 1))

    def observe(
        self, shares: Shares, seconds: Floats, room: Sequence[int]
    ) -> tuple[Sequence[float], Sequence[float]]:
        used = self._used.popleft()
        if not self.lending:
            return super().observe(shares, seconds, room)
        if not (pacing := self.lending.pacing):
            return [1 / len(shares)] * len(shares), (np.array(shares) / seconds).tolist()
        pacing.observe(used, seconds, room)
        rows = pacing.rows(used)
        return [each / sum(rows) for each in rows], (pacing.speeds * np.mean(shares)).tolist()
