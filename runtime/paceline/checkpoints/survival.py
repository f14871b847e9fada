"""When a peer dies or hangs, one of the ranks that are left saves the last whole step.

They can no longer talk, so the first to make a folder of an agreed name is the one.
"""

import atexit
import contextlib
import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from paceline.checkpoints.rewinding import NoWholeStepError, Point, Rewinding
from paceline.checkpoints.writer import describe_usable
from paceline.common.log import logger
from paceline.job.seams import DataPlace
from paceline.reporting import process
from paceline.training.loop import Loop
from paceline.training.watchdog import Watchdog
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

SECONDS_TO_STOP_TOGETHER = 10.0
"""After SIGTERM, a rank that has waited so long for its peers, and five steps, stops alone."""

DIVIDED = "each rank holds only a part of the state"

_EARLY_STEP = 3
_HEAD_START_SECONDS, _IDLE_SECONDS = 0.2, 10.0
_COSTLY_PART, _COSTLY_SECONDS, _COSTLY_STEPS = 0.05, 0.005, 20


class LoneSaver(Protocol):
    """What a survivor needs of whatever saves for all ranks together."""

    is_saving: bool

    @property
    def accumulating(self) -> bool: ...

    def told_to_stop(self) -> bool: ...

    def draft_alone(self, place: DataPlace, folder: Path) -> Callable[[], None]:
        """Take the live state, with no peer and no kernel. What it returns makes that count."""


class Survival:
    """This rank's readiness to save alone. Making it, and `before_step`, are collective."""

    def __init__(
        self, loop: Loop, saver: LoneSaver, state: Mapping[str, Any], folder: Path, obstacle: str
    ) -> None:
        """All ranks must share `folder`. An `obstacle` is why no rank could save alone."""
        self._loop, self._saver, self._obstacle = loop, saver, obstacle
        self._progress, self._watchdog = loop.session.progress, loop.session.part(Watchdog)
        self._claim = folder / f"survivor-{loop.peers.from_first(uuid.uuid4().hex[:8])}"
        self._rewinding, self._is_whole = Rewinding(loop, state), not obstacle
        self._counted_at: tuple[int, int] | None = None
        self._steps = self._costly_steps = 0
        self._has_optimiser, self._stops_alone = False, not obstacle
        self._answered: BaseException | None = None
        self._pid = os.getpid()
        self._watchdog.on_wait = self._on_wait
        atexit.register(self.leave)  # The script may hold on to its loop's iterator.

    def before_step(self, saved_step: int) -> None:
        self._watchdog.error = None
        self._steps += 1
        occasion = self._loop.passes, saved_step
        if self._is_whole and (occasion != self._counted_at or self._steps == _EARLY_STEP):
            self._counted_at = occasion
            self._rewinding.take_census()
            self.between_steps()

    def before_update(self) -> None:
        self._has_optimiser = True
        self._rewinding.note_update()

    def between_steps(self) -> None:
        heard = self._rewinding.census
        ready = heard and heard.passes == self._loop.passes and self._loop.can_be_resumed
        if self._obstacle or self._saver.accumulating or not ready:
            return
        start = time.thread_time()
        try:
            self._rewinding.note_point()
        except Exception as error:  # A precaution must not cost the training that it protects.
            self._give_up(f"the state cannot be read at every step: {error!r}")
        affordable = max(_COSTLY_SECONDS, _COSTLY_PART * (self._progress.step_seconds or 0))
        self._costly_steps = (
            self._costly_steps + 1 if time.thread_time() - start > affordable else 0
        )
        if self._costly_steps == _COSTLY_STEPS:
            self._give_up("reading the state at every step takes over 5% of the time")

    def save_if_peer_is_lost(self) -> bool:
        """Whether one is."""
        error = self._watchdog.error
        if error and error is not self._answered and os.getpid() == self._pid:
            self._answered = error
            self._save()
            process.mark_failed(error)
        return bool(error)

    def leave(self) -> bool:
        """Whether a peer was lost. Then this has saved what it could."""
        atexit.unregister(self.leave)
        self._watchdog.on_wait = None
        return self.save_if_peer_is_lost()

    def _give_up(self, reason: str) -> None:
        self._obstacle = reason
        if self._loop.peers.rank == 0:
            logger.warning("a lost worker will cost the steps since the last save: %s", reason)

    def _on_wait(self, seconds: float, times_out: bool) -> None:
        """In the watchdog's thread, while the main one is stuck."""
        patience = max(SECONDS_TO_STOP_TOGETHER, 5 * (self._progress.step_seconds or 0))
        stopping = seconds >= patience and self._saver.told_to_stop() and not self._saver.is_saving
        if not (times_out or (stopping and self._stops_alone)):
            return
        self._rewinding.lock.acquire()
        hang = self._watchdog.name_hang()
        cause = f"waited {seconds:.0f} s for its peers" + (
            f", and {hang.describe()}" if hang else ""
        )
        logger.error("rank %d stops alone. It %s", self._loop.peers.rank, cause)
        if not (self._save() or times_out or self._rewinding.has_gone_back):
            self._stops_alone = False
            self._rewinding.lock.release()  # The peer may yet come, and all can then save.
            return
        if stopping:
            process.mark_interrupted()
        else:
            process.mark_failed(TimeoutError(cause))
        os._exit(INTERRUPTED_EXIT_CODE if stopping else 1)

    def _save(self) -> bool:
        """Whether the last whole step is now on disk."""
        rank, saver = self._loop.peers.rank, self._saver
        with self._rewinding.lock:
            try:
                if self._obstacle or not self._has_optimiser:
                    raise NoWholeStepError(self._obstacle or "no optimiser has stepped")
                self._save_point(self._rewinding.choose(updated=not saver.accumulating))
            except Exception as error:
                usable = describe_usable(self._progress.saved_step)
                logger.error("rank %d lost a peer, and cannot save: %s. %s", rank, error, usable)
                return False
        return True

    def _save_point(self, point: Point) -> None:
        rank, device = self._loop.peers.rank, self._rewinding.device
        if point.step <= (self._progress.saved_step or 0):
            return
        device.activate()
        # Training's own stream may be stuck.
        with device.new_stream().current():
            place = self._rewinding.go_to(point)
            time.sleep(_HEAD_START_SECONDS if rank else 0)
            if not self._stake_claim():
                self._progress.saved_step = self._await_claimant()
                return
            outcome = ""
            try:
                commit = self._saver.draft_alone(place, self._claim)
                if point.updates and point.updates[0].reached():
                    raise NoWholeStepError("the device went on while its state was being read")
                commit()
                self._progress.saved_step, outcome = point.step, str(point.step)
            finally:
                with contextlib.suppress(OSError):
                    (self._claim / f"done-{outcome}").touch()
        logger.warning("rank %d lost a peer, and has saved step %d", rank, point.step)

    def _stake_claim(self) -> bool:
        try:
            self._claim.mkdir()
        except FileExistsError:
            return False
        return True

    def _await_claimant(self) -> int:
        """Once one process of a pod exits, its launcher soon kills the others."""
        written, deadline = 0, time.monotonic() + _IDLE_SECONDS
        while not (done := next(self._claim.glob("done-*"), None)) and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(FileNotFoundError):
                if written != (written := sum(f.stat().st_size for f in self._claim.rglob("*"))):
                    deadline = time.monotonic() + _IDLE_SECONDS
        if not (step := done and done.name.removeprefix("done-")):
            raise NoWholeStepError("another rank began to, and has not finished")
        return int(step)
