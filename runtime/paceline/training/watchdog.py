"""Noticing that a peer has died or hangs, also while this rank is stuck waiting for it."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

from paceline.common import shutdown
from paceline.common.log import logger
from paceline.common.lost import PeerLostError, is_lost_peer
from paceline.hardware.devices import Mark
from paceline.job.session import Session
from paceline.job.waiting import OwnCollectives
from paceline.reporting import process
from paceline.reporting.progress import Hang
from paceline.training.hangs import Board, Sighting, sight_main_thread
from paceline.training.loop import Loop

TICK_SECONDS = 1.0
SECONDS_TO_SUSPECT = 30.0
"""Less than the shortest progress deadline, which may end the process with no warning."""

# torch ends the process when an NCCL call times out.
_SECONDS_BEFORE_TIMEOUT = 30.0


def watch(loop: Loop) -> None:
    """Collective."""
    if loop.session.has_peers:
        loop.session.part(Watchdog).follow(loop)


class Watchdog:
    """A part of the session. Constructing it is collective."""

    def __init__(self, session: Session) -> None:
        self.error: BaseException | None = None
        """That of a call which lost its peer. Whoever sees training go on clears it."""
        self.on_wait: Callable[[float, bool], None] | None = None
        """Called in the watchdog's thread: for how long, and whether the timeout is near."""
        self._progress, self._timeout = session.progress, session.world.timeout.total_seconds()
        self._peers, self._device = session.peers, session.device
        self._board = Board(self._peers)
        self._loop: Callable[[], Loop | None] = lambda: None
        self._step = -1
        self._wait: tuple[Sighting, Mark | None] | None = None
        self._waiting_since = self._suspected_at = 0.0
        self._closed, self._noting = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="paceline-watchdog", daemon=True)
        self._thread.start()
        session.part(OwnCollectives).on_error = self._note
        shutdown.at_exit(self.close)

    def follow(self, loop: Loop) -> None:
        self._loop = weakref.ref(loop)

    def after_regroup(self) -> None:
        """Collective."""
        self._board = Board(self._peers)
        with self._noting:
            self.error = self._wait = self._progress.hang = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(TICK_SECONDS)

    def name_hang(self) -> Hang | None:
        """For the summary too. Rank 0 may have left with the store, so the last answer stands."""
        hang = self._board.find_hang()
        if not self._board.is_gone:
            seats = self._peers.seats
            self._progress.hang = hang and replace(hang, rank=seats[min(hang.rank, len(seats) - 1)])
        return self._progress.hang

    def _note(self, error: RuntimeError) -> None:
        """From any thread."""
        if not is_lost_peer(error):
            return
        with self._noting:
            if self.error is None:
                # A rank that times out closes its connections, so another may get that error first.
                late = self._waited() + 3 * TICK_SECONDS >= self._timeout and self._wait
                self._progress.hang = (
                    self.name_hang() if late or "Timed out" in str(error) else None
                )
                self.error = error
        if hang := self._progress.hang:
            error.args = (f"{hang.describe()}\n{error}",)

    def _waited(self) -> float:
        return time.monotonic() - self._waiting_since if self._wait else 0.0

    def _run(self) -> None:
        self._device.activate()
        self._device.stand_apart()
        while not self._closed.wait(TICK_SECONDS):
            if self.error is None:
                self._look()

    def _look(self) -> None:
        loop = self._loop()
        before, self._step = self._step, loop.step if loop and loop.is_training else -1
        if loop is None or self._step < 0 or self._step != before:
            self._board.post(None)
            self._stop_waiting()
            return
        waits, awaited = loop.clock.waits()
        sighting = sight_main_thread(loop.step, clock_waits=waits)
        self._board.post(sighting)
        if not sighting.waits or self._wait != (sighting, awaited):
            self._stop_waiting()
        if sighting.waits:
            self._go_on_waiting(sighting, awaited)

    def _go_on_waiting(self, sighting: Sighting, awaited: Mark | None) -> None:
        now = time.monotonic()
        if self._wait is None:
            self._wait = sighting, awaited
            self._waiting_since = self._suspected_at = now
        if now - self._suspected_at >= SECONDS_TO_SUSPECT and process.leaves_summary():
            self._suspected_at = now
            self.name_hang()
            process.note_hang()
        late = self._waited() >= max(self._timeout - _SECONDS_BEFORE_TIMEOUT, 0.8 * self._timeout)
        if self.on_wait:
            self.on_wait(self._waited(), late and awaited is not None)
        elif awaited is not None and self._waited() >= self._timeout:
            # In a job that may regroup, torch does not end a process whose exchange times out.
            hang = self.name_hang()
            error = PeerLostError(hang.describe() if hang else "the gradient exchange timed out")
            logger.error("%s", error)
            process.mark_failed(error)
            os._exit(1)

    def _stop_waiting(self) -> None:
        with self._noting:
            self._wait = None
            if self._progress.hang and self.error is None:
                self._progress.hang = None
                process.note_hang()
