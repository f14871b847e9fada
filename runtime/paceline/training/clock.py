"""Timing steps on the device that runs them."""

import time
from collections import deque
from dataclasses import dataclass, field

import torch

from paceline.balance.shares import Shares

Mark = float | torch.cuda.Event


@dataclass
class Lap:
    """One step. Time inside a pause is not compute."""

    start: Mark
    end: Mark
    exchanges: list[tuple[Mark, Mark]] = field(default_factory=list)
    pauses: list[tuple[Mark, Mark]] = field(default_factory=list)
    shares: Shares = ()


@dataclass(frozen=True)
class Timing:
    shares: Shares
    compute: float
    exchange: float
    """From this rank's last gradient until it held the sum."""
    paused: float


class Clock:
    """On a GPU, marks are events in the stream, and a step is read two steps after its end.

    By then the device has newer work queued, so reading never leaves it idle.
    """

    def __init__(self, device: torch.device, *, lagged: bool) -> None:
        """`lagged` is whether any rank has a GPU: all must read the same step."""
        self._device = device
        self._lag = 2 if lagged else 0
        self._ended: deque[Lap] = deque()
        self.lap = Lap(0.0, 0.0)

    def mark(self) -> Mark:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def start(self) -> None:
        now = self.mark()
        self.lap = Lap(now, now)

    def stop(self, shares: Shares) -> None:
        self.lap.end, self.lap.shares = self.mark(), shares
        self._ended.append(self.lap)
        self.lap = Lap(0.0, 0.0)

    def read(self) -> Timing | None:
        """The oldest step that has not been read, if it is old enough."""
        if len(self._ended) <= self._lag:
            return None
        lap = self._ended.popleft()
        exchange = sum(between(*marks) for marks in lap.exchanges)
        paused = sum(between(*marks) for marks in lap.pauses)
        compute = between(lap.start, lap.end) - exchange - paused
        return Timing(lap.shares, max(compute, 1e-9), exchange, paused)


def between(start: Mark, end: Mark) -> float:
    if isinstance(start, float):
        assert isinstance(end, float)
        return end - start
    assert not isinstance(end, float)
    end.synchronize()
    return max(float(start.elapsed_time(end)) / 1000, 0.0)
