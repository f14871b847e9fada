"""When to change the shares, and to what.

A change makes cuDNN and torch.compile meet a new shape, so it has to earn its place: its gain must
stand clear of the noise, a small gain must last, and shares used before are preferred to new ones.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paceline.balance.shares import Shares, equalise, grain, proportional
from paceline.balance.speed import Estimate, Floats, SpeedModel

MIN_GAIN = 0.02
"""The least part of a step that a change must save, beyond the noise."""

URGENT_GAIN = 0.12
"""A gain this large is taken at once. One that is n times smaller must last n times as long."""

URGENT_STEPS = 6

REUSE_LOSS = 0.015
"""Shares used before are taken if they are at most this much slower than the best."""


class Balancer:
    """Holds the shares of a full batch. Ranks that feed it the same numbers get the same shares."""

    def __init__(
        self,
        batch: int,
        *,
        limits: Sequence[int],
        weights: Sequence[float] | None = None,
        least: int = 1,
        follow_speed: bool = True,
    ) -> None:
        """`limits` are never exceeded. The first shares are in proportion to `weights`."""
        self.batch = batch
        self.shares = proportional(batch, weights or [1.0] * len(limits), limits, least=least)
        self.estimate: Estimate | None = None
        self.short_of_memory: set[int] = set()
        """The ranks that were quick enough for a larger share, but had no room for it."""
        self._limits = tuple(limits)
        self._least = least
        self.follow_speed = follow_speed
        self._speeds = SpeedModel(len(limits))
        self._used: deque[Shares] = deque([self.shares], maxlen=16)

    def cut(self, size: int) -> Shares:
        """The shares of a batch of any size, such as an epoch's last."""
        if size == self.batch:
            return self.shares
        unit = grain(size, len(self.shares)) if self.follow_speed else 1
        return proportional(size, self.shares, self._limits, least=self._least, unit=unit)

    def as_full_batch(self, shares: Shares, seconds: Floats) -> Floats | None:
        """A step's times as if its batch had been full. None if it says nothing of the present."""
        if shares == self.shares:
            return seconds
        size = sum(shares)
        if size == self.batch or min(shares) == 0 or shares != self.cut(size):
            return None
        # Whether a batch of another size costs more depends on the sampler, but not on the rank.
        full: Floats = seconds * np.array(self.shares) / np.array(shares)
        if self.estimate is None:
            return full
        usual = self.estimate.predict(self.shares)
        return full * (math.fsum(usual) / math.fsum(full))

    def observe(
        self, seconds: Sequence[float] | Floats, *, room: Sequence[int] | None = None
    ) -> None:
        """Take in the compute times of a step that ran with the present shares.

        `room` is how many samples each rank expects to fit in its memory. It only limits growth.
        """
        estimate = self._speeds.observe(self.shares, seconds)
        if estimate is None:
            return
        self.estimate = estimate
        if not self.follow_speed:
            return
        estimate = _beyond_doubt(estimate)
        if not _worth(estimate, _ideal(estimate)):  # Most steps end here, without a search.
            return
        caps = [
            min(limit, max(share, fits))
            for limit, share, fits in zip(
                self._limits, self.shares, room or self._limits, strict=True
            )
        ]
        shares = self._best(estimate, caps)
        if _worth(estimate, _slowest(estimate, shares)):
            self.shares = shares
            if shares not in self._used:
                self._used.append(shares)

    def _best(self, estimate: Estimate, caps: list[int]) -> Shares:
        unit = grain(self.batch, len(caps))
        best = equalise(
            self.batch,
            estimate.fixed.tolist(),
            estimate.per_sample.tolist(),
            caps,
            least=self._least,
            unit=unit,
        )
        self.short_of_memory.update(
            rank
            for rank, (share, cap) in enumerate(zip(best, caps, strict=True))
            if share + unit > cap and cap < self._limits[rank] and share == self.shares[rank]
        )
        known = [
            (_slowest(estimate, shares), shares)
            for shares in self._used
            if all(share <= cap for share, cap in zip(shares, caps, strict=True))
        ]
        seconds, shares = min(known, default=(float("inf"), best))
        return shares if seconds <= _slowest(estimate, best) * (1 + REUSE_LOSS) else best


def _slowest(estimate: Estimate, shares: Shares) -> float:
    return float(estimate.predict(shares).max())


def _ideal(estimate: Estimate) -> float:
    """When all ranks would finish, if samples could be cut finely and memory had no end."""
    speeds = 1 / estimate.per_sample
    return math.fsum(estimate.seconds * speeds) / math.fsum(speeds)


def _beyond_doubt(estimate: Estimate) -> Estimate:
    """Keep of each rank's lead or lag only what noise does not explain.

    Among many ranks some always look slow by chance, so the doubt grows with their number.
    """
    errors = math.sqrt(3 + 1.4 * len(estimate.seconds).bit_length())
    together = _ideal(estimate)
    off, doubt = estimate.seconds - together, errors * estimate.error
    sure = np.maximum(1 - doubt * doubt / np.maximum(off * off, 1e-30), 0)
    seconds = together + off * sure
    return replace(estimate, seconds=seconds, fixed=estimate.fixed * seconds / estimate.seconds)


def _worth(estimate: Estimate, seconds: float) -> bool:
    """Whether to change to shares under which a step's compute would take `seconds`."""
    gain = 1 - seconds / float(estimate.seconds.max())
    return gain >= URGENT_GAIN or (
        gain >= MIN_GAIN and gain * estimate.steps >= URGENT_GAIN * URGENT_STEPS
    )
