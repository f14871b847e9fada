"""Loading, cache management and training as three stages that overlap.

The script's thread decides everything that ranks must agree on: it draws each batch ahead, and
leaves a thread to load it and another to plan its rows. Neither ever has more than `LOOK_AHEAD`
batches beside the one in training. An error travels in the batch's future, and is raised when
training reaches that batch. Training also cues the manager, so that the two use the processor and
the links at different times.
"""

import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

import torch

from paceline.collectives.communicator import Communicator, shared
from paceline.collectives.executors import ThreadExecutor
from paceline.collectives.transports.gloo import Gloo
from paceline.embedding import plan
from paceline.embedding.channel import Channel
from paceline.embedding.keys import Virtual
from paceline.embedding.plan import BatchPlan, PlanChoices
from paceline.hardware import devices
from paceline.job import session
from paceline.job.seams import DataSource, Part

LOOK_AHEAD = 2

# Managers wait for each other while any cache is full, so through an evaluation of any length.
# The job's timeout applies where training waits for them.
_MANAGERS_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class Booking:
    order: PlanChoices
    plan: Future[BatchPlan] = field(default_factory=Future)
    may_start: threading.Event = field(default_factory=threading.Event)
    """Set as a backward pass ends: the exchanges that follow leave the processor idle."""

    def comes_next(self) -> None:
        self.may_start.set()
        self.order.may_send.set()

    def collect(self) -> BatchPlan:
        self._hurry()
        timeout = session.current().world.timeout.total_seconds()
        if not wait([self.plan], timeout).done:
            raise TimeoutError(
                f"the rows of {self.order.name} did not come in {timeout:g} s. Another rank may "
                "have stalled, or left the training loop alone."
            )
        return self.plan.result()

    def abandon(self) -> None:
        """The manager still does its part, which the other ranks count on."""
        self._hurry()
        self.plan.add_done_callback(_release)

    def _hurry(self) -> None:
        self.comes_next()
        self.order.shard.hurry(self.order.patience)


class StagedTable(Protocol):
    """What the stages need from a table."""

    looks_ahead: bool
    in_pass: bool

    def order(self) -> PlanChoices | None:
        """None if it will not train on the batch, or cannot know its ids ahead."""

    def wanted_by(self, batch: Any) -> Virtual: ...

    def begin_batch(
        self, booking: Booking | None, later: Sequence[Booking], loading_seconds: float
    ) -> None: ...

    def end_pass(self) -> None: ...


class _Manager:
    """A thread and its channel, lent for one pass. Passes that overlap must not share one, or a
    batch that waits for room in one's cache would hold up the other.
    """

    def __init__(self) -> None:
        self.executor, self.channel = (
            ThreadExecutor(),
            Channel(Communicator(Gloo(_MANAGERS_TIMEOUT))),
        )
        self.lent = False


class _Managers:
    """A session's managers."""

    def __init__(self, _: session.Session) -> None:
        self._all: list[_Manager] = []

    def borrow(self) -> _Manager:
        """Collective."""
        lent = Channel(shared(False)).agree([manager.lent for manager in self._all]).sum(axis=0)
        free = [manager for manager, ranks in zip(self._all, lent, strict=True) if not ranks]
        if not free:
            self._all += (free := [_Manager()])
        free[0].lent = True
        return free[0]

    def close(self) -> None:
        for manager in self._all:
            manager.executor.close()
            manager.channel.transport.close()


class Stages:
    """A `Source` whose batches come with their rows."""

    def __init__(
        self, source: DataSource, tables: Sequence[StagedTable], device: torch.device
    ) -> None:
        self._source, self._tables = source, tables
        self._ahead: deque[tuple[Part, list[Booking | None]]] = deque()
        self._device, self._stalled = devices.of(device), 0.0
        self._loading = ThreadPoolExecutor(1, "paceline-load", self._device.activate)
        self._manager: _Manager | None = None
        self._depth = LOOK_AHEAD if any(table.looks_ahead for table in tables) else 0

    def begin(self, saved: Any = None, skip: int = 0) -> None:
        self.end()
        self._loading.submit(lambda: None).result()  # A load of the last pass may still run.
        self._manager = session.current().part(_Managers).borrow() if self._depth else None
        self._source.begin(saved, skip)

    def has_next(self) -> bool:
        started = time.perf_counter()
        while len(self._ahead) <= self._depth and self._source.has_next():
            orders = [table.order() for table in self._tables]
            part = self._source.take_later(self._loading)
            pairs = zip(self._tables, orders, strict=True)
            self._ahead.append((part, [self._book(*pair, part.batch) for pair in pairs]))
        self._stalled = time.perf_counter() - started
        return bool(self._ahead)

    def take(self) -> Part:
        part, bookings = self._ahead[0]
        started = time.perf_counter()
        wait([part.batch])
        stalled = self._stalled + time.perf_counter() - started
        for index, table in enumerate(self._tables):
            booking, bookings[index] = bookings[index], None  # The rest are `end`'s to abandon.
            later = [own for _, others in self._ahead if (own := others[index])]
            table.begin_batch(booking, later, stalled)
        self._ahead.popleft()
        loaded: Part = part.batch.result()
        return loaded

    def end(self) -> None:
        while self._ahead:
            part, bookings = self._ahead.popleft()
            part.batch.cancel()
            for booking in filter(None, bookings):
                booking.abandon()
        for table in self._tables:
            table.end_pass()
        if self._manager:
            self._manager.lent, self._manager = False, None
        self._source.end()

    def state(self) -> Any:
        return self._source.state([part for part, _ in self._ahead])

    def _book(
        self, table: StagedTable, order: PlanChoices | None, batch: Future[Any]
    ) -> Booking | None:
        table.in_pass = True
        if order is None or self._manager is None:
            return None
        booking = Booking(order)
        job = functools.partial(self._manage, self._manager.channel, table, booking, batch)
        self._manager.executor.submit(job, torch.device("cpu"))
        return booking

    def _manage(
        self, channel: Channel, table: StagedTable, booking: Booking, batch: Future[Any]
    ) -> None:
        try:
            self._device.activate()
            booking.may_start.wait()
            made = plan.make(channel, booking.order, lambda: table.wanted_by(batch.result().batch))
        except BaseException as error:
            booking.plan.set_exception(error)
        else:
            booking.plan.set_result(made)


def _release(made: Future[BatchPlan]) -> None:
    if made.exception() is None:
        made.result().release()
