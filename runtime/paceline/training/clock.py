"""Timing steps on the device that runs them."""

from collections import deque
from dataclasses import dataclass, field

from paceline.balance.shares import Shares
from paceline.devices import Device, Mark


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

    def __init__(self, device: Device, *, lagged: bool) -> None:
        """`lagged` is whether any rank has a GPU: all must read the same step."""
        self.mark = device.mark
        self._lag = 2 if lagged else 0
        self._ended: deque[Lap] = deque()
        self.start()

    def start(self) -> None:
        now = self.mark()
        self.lap = Lap(now, now)

    def stop(self, shares: Shares) -> None:
        self.lap.end, self.lap.shares = self.mark(), shares
        self._ended.append(self.lap)
        self.start()

    def read(self) -> Timing | None:
        """The oldest step that has not been read, if it is old enough."""
        if len(self._ended) <= self._lag:
            return None
        lap = self._ended.popleft()
        exchange = sum(end.since(start) for start, end in lap.exchanges)
        paused = sum(end.since(start) for start, end in lap.pauses)
        compute = lap.end.since(lap.start) - exchange - paused
        return Timing(lap.shares, max(compute, 1e-9), exchange, paused)
