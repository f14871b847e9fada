"""Timing steps on the device that runs them."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from paceline.balance.assignment import Size
from paceline.balance.shares import Shares
from paceline.hardware.devices import Device, Mark

T = TypeVar("T")


class _Split(NamedTuple):
    size: Size | None
    mark: Mark
    exchanges: int
    pauses: int
    """How many the lap had by then."""
    processor: float


@dataclass
class Lap:
    """One step. Time inside a pause is not compute."""

    start: Mark
    end: Mark
    exchanges: list[tuple[Mark, Mark]] = field(default_factory=list)
    pauses: list[tuple[Mark, Mark]] = field(default_factory=list)
    loads: list[tuple[Mark, Mark]] = field(default_factory=list)
    earlier_loads: list[tuple[Mark, Mark]] = field(default_factory=list)
    """Since the step before. A stream is read then, to learn whether it has another batch."""
    shares: Shares = ()
    processor: float = 0.0
    """Seconds of it that the process used, but for those in exchanges or aside."""
    splits: list[_Split] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    shares: Shares
    compute: float
    """With the loading inside the step, which also grows with the rank's share."""
    exchange: float
    """From this rank's last gradient until it held the sum."""
    paused: float
    loading: float
    earlier_loading: float
    pieces: list[tuple[Size, float]]
    """The compute of each piece that was marked."""
    processor: float
    processor_in_pieces: float


class Clock:
    """On a GPU, marks are events in the stream, and a step is read once the device has done it."""

    def __init__(self, device: Device) -> None:
        self.mark = device.mark
        self._ended: deque[Lap] = deque()
        self._stopped = False
        self.thread, now = threading.get_ident(), self.mark()
        self.lap = Lap(now, now)

    @contextlib.contextmanager
    def pause(self, *, exchange: bool = False) -> Iterator[None]:
        """The time inside is spent with other ranks. Of nested pauses the outermost counts."""
        if self._stopped:
            yield
            return
        lap, start, self._stopped = self.lap, self.mark(), True
        used = time.process_time() if exchange else 0.0
        try:
            yield
        finally:
            self._stopped = False
            lap.processor -= time.process_time() - used if exchange else 0.0
            (lap.exchanges if exchange else lap.pauses).append((start, self.mark()))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A pause in which this rank computes something that is no part of a step."""
        lap, used = self.lap, time.process_time()
        try:
            with self.pause():
                yield
        finally:
            lap.processor -= time.process_time() - used

    def load(self, read: Callable[[], T]) -> T:
        """Time a wait for data. On a GPU that is only the time in which it has nothing to do."""
        start, result = self.mark(), read()
        self.lap.loads.append((start, self.mark()))
        return result

    def split(self, size: Size | None) -> None:
        """From now on the rank computes a piece of this size, or none."""
        if size or self.lap.splits:
            lap = self.lap
            counts = len(lap.exchanges), len(lap.pauses)
            lap.splits.append(_Split(size, self.mark(), *counts, time.process_time()))

    def start(self) -> None:
        self.thread = threading.get_ident()
        now = self.mark()
        self.lap = Lap(now, now, earlier_loads=self.lap.loads, processor=-time.process_time())

    def stop(self, shares: Shares) -> None:
        self.split(None)
        end = self.mark()
        self.lap.end, self.lap.shares = end, shares
        self.lap.processor += time.process_time()
        self._ended.append(self.lap)
        self.lap = Lap(end, end)

    def waits(self) -> tuple[bool | None, Mark | None]:
        """From any thread: whether the step is in a pause, and the end that its device waits for.

        None if the device has done all that was timed, and the host is in no pause.
        """
        laps = (*self._ended, self.lap)
        ahead = [p for lap in laps for p in (*lap.exchanges, *lap.pauses) if not p[1].reached()]
        awaited = next((end for start, end in ahead if start.reached()), None)
        return (bool(awaited) if ahead else self._stopped or None), awaited

    def oldest(self) -> Timing | None:
        """The oldest step that has not been dropped, if the device has done it."""
        if not (self._ended and self._ended[0].end.reached()):
            return None
        lap = self._ended[0]
        exchange, paused, loading, earlier = (
            _seconds(spans) for spans in (lap.exchanges, lap.pauses, lap.loads, lap.earlier_loads)
        )
        pieces, in_pieces = [], 0.0
        for one, other in itertools.pairwise(lap.splits):
            if one.size:
                waits = lap.exchanges[one.exchanges : other.exchanges]
                waits += lap.pauses[one.pauses : other.pauses]
                pieces.append((one.size, other.mark.since(one.mark) - _seconds(waits)))
                in_pieces += other.processor - one.processor
        compute = lap.end.since(lap.start) - exchange - paused
        return Timing(
            lap.shares,
            max(compute, 1e-9),
            exchange,
            paused,
            loading,
            earlier,
            pieces,
            lap.processor,
            in_pieces,
        )

    def drop_all(self) -> None:
        self._ended.clear()

    def drop_oldest(self) -> None:
        self._ended.popleft()


def _seconds(spans: list[tuple[Mark, Mark]]) -> float:
    return sum(end.since(start) for start, end in spans)
