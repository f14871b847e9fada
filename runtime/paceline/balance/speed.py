"""Each rank's `seconds = fixed + per_sample * samples`, learned from the steps that it runs anyway.

At one share the two terms cannot be told apart. So recent steps give the level of the line, and
its slope is corrected whenever a rank's share moves far enough to show it. Until then all time
counts as per-sample, which errs towards moving too few samples rather than too many.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.balance.shares import Shares

Floats = NDArray[np.float64]

WINDOW = 64
"""The most steps that an estimate rests on."""

MIN_STEPS = 4
"""The fewest."""

HASTY_STEPS = 12
"""In a run's first steps two will do, since its shares may be far off."""

WARM_UP = 1
"""Steps ignored after a change of shares, in which kernels are tuned and memory is allocated."""

SHIFT_STEPS = 6
SHIFT_RATIO = 1.1
"""So many steps in a row, all off by this factor beyond the noise, are a change of speed."""

FIT_SECONDS = 0.25
"""Once the window is full, steps are fitted only so often. A fit costs a short step 2% or more."""

MAX_FIXED = 0.8
"""The largest part of a step that may count as fixed. Beyond it, noise would swing the shares."""


@dataclass(frozen=True)
class Estimate:
    """Every array has one entry for each rank."""

    samples: Floats
    seconds: Floats
    error: Floats
    """The standard error of `seconds`."""
    fixed: Floats
    steps: int

    @property
    def per_sample(self) -> Floats:
        return (self.seconds - self.fixed) / self.samples

    def predict(self, shares: Shares) -> Floats:
        return self.fixed + self.per_sample * _samples(shares)


class SpeedModel:
    def __init__(self, ranks: int) -> None:
        self._shares: Shares = ()
        self._window: deque[Floats] = deque(maxlen=WINDOW)
        self._warm_up = 0
        self._before: Estimate | None = None
        """The last estimate under the previous shares, unless speeds have shifted since."""
        self._latest: Estimate | None = None
        self._overhead: Floats = np.zeros(ranks)
        """`fixed / per_sample`, which a slowdown leaves as it is."""
        self._jitter: Floats = np.zeros(ranks)
        """The relative noise of one step. It outlives the window, whose few steps may hide it."""
        self._steps = self._jitter_steps = 0
        self._unfitted_seconds = 0.0

    def observe(self, shares: Shares, seconds: Sequence[float] | Floats) -> Estimate | None:
        """Take in one step's compute times. Returns an estimate when there is a new one."""
        self._steps += 1
        if shares != self._shares:
            self._shares, self._before, self._latest = shares, self._latest, None
            self._window.clear()
            self._warm_up = WARM_UP
        if self._warm_up:
            self._warm_up -= 1
            return None
        self._window.append(np.maximum(seconds, 1e-9))
        if len(self._window) > 1:
            self._note_jitter(self._window[-2], self._window[-1])
        if len(self._window) < (2 if self._steps <= HASTY_STEPS else MIN_STEPS):
            return None
        self._unfitted_seconds += float(self._window[-1].max())
        if len(self._window) == WINDOW and self._unfitted_seconds < FIT_SECONDS:
            return None
        self._unfitted_seconds = 0.0
        times = np.array(self._window)
        noise = np.maximum(self._jitter, np.sort(self._jitter)[(len(self._jitter) - 1) // 2])
        if _shifted(times, noise):
            times = times[-SHIFT_STEPS:]
            self._window = deque(times, maxlen=WINDOW)
            self._before = None
        self._latest = self._fit(times, noise)
        return self._latest

    def _note_jitter(self, previous: Floats, latest: Floats) -> None:
        # For normal noise, the mean gap between two draws is 1.13 standard deviations.
        gap = np.abs(latest - previous) / (latest + previous) * (2 / 1.13)
        self._jitter_steps = min(self._jitter_steps + 1, WINDOW)
        if self._jitter_steps > MIN_STEPS:
            gap = np.minimum(gap, 4 * self._jitter + 0.02)  # One stall is not noise.
        self._jitter = self._jitter + (gap - self._jitter) / self._jitter_steps

    def _fit(self, times: Floats, noise: Floats) -> Estimate:
        samples = _samples(self._shares)
        seconds, error = _level(times)
        error = np.maximum(error, seconds * noise / math.sqrt(len(times)))
        if self._before is not None and len(times) <= WINDOW // 4:
            self._overhead = _refit(self._overhead, self._before, samples, seconds, error)
        part = np.minimum(self._overhead / (self._overhead + samples), MAX_FIXED)
        return Estimate(samples, seconds, error, seconds * part, len(times))


def _samples(shares: Shares) -> Floats:
    # A rank with no share still runs one sample, at weight zero.
    return np.maximum(np.array(shares, dtype=np.float64), 1.0)


def _level(times: Floats) -> tuple[Floats, Floats]:
    """A trimmed mean and its standard error.

    A median would do for outliers, but under a CPU quota step times fall into two clusters, and a
    median jumps between them.
    """
    trim = (len(times) + 2) // 6
    ordered = np.sort(times, axis=0)
    kept = ordered[trim : len(times) - trim]
    mean = kept.sum(axis=0) / len(kept)
    off = np.clip(ordered, kept[0], kept[-1]) - mean
    return mean, np.sqrt((off * off).sum(axis=0) / (len(kept) * (len(kept) - 1)))


def _shifted(times: Floats, noise: Floats) -> bool:
    if len(times) < SHIFT_STEPS + MIN_STEPS:
        return False
    usual, _ = _level(times[:-SHIFT_STEPS])
    recent = times[-SHIFT_STEPS:] / usual
    ratio = SHIFT_RATIO + noise
    return bool((recent.min(axis=0) > ratio).any() or (recent.max(axis=0) < 1 / ratio).any())


def _refit(
    overhead: Floats, before: Estimate, samples: Floats, seconds: Floats, error: Floats
) -> Floats:
    """Draw the line through two shares' levels, for each rank whose shares lie far enough apart."""
    moved = samples - before.samples
    far = np.abs(moved) >= 0.15 * np.maximum(samples, before.samples)
    moved = np.where(far, moved, 1.0)
    # The steepest line that the noise allows, so that noise is not taken for a fixed cost.
    slope = (seconds - before.seconds) / moved + (error + before.error) / np.abs(moved)
    steepest = seconds / samples
    slope = np.clip(slope, steepest * (1 - MAX_FIXED), steepest)
    return np.where(far, np.maximum(seconds / slope - samples, 0.0), overhead)
