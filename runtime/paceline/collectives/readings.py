"""Timings that every rank must see before any decides, shared without waiting for a device."""

import math
from collections.abc import Callable

from paceline.collectives.transports.base import Gathering, Transport

ByRank = tuple[float, ...]


class SharedReadings:
    """`read` gives this rank's numbers, with NaN for any that its device has yet to reach.

    They are collected `delay` polls after they were sent, by when a peer's have long arrived.
    """

    def __init__(
        self, transport: Transport, read: Callable[[], list[float]], *, delay: int = 0
    ) -> None:
        self._transport, self._read, self._delay = transport, read, delay
        self._under_way: Gathering | None = None
        self._polls_left = 0

    def poll(self) -> list[ByRank] | None:
        """Collective. Each number as every rank read it, or None while some rank has not."""
        if self._under_way is None:
            self._under_way = self._transport.start_gather(self._read())
            self._polls_left = self._delay
        if self._polls_left:
            self._polls_left -= 1
            return None
        rows, self._under_way = self._under_way(), None
        if any(math.isnan(value) for row in rows for value in row):
            return None
        return list(zip(*rows, strict=True))
