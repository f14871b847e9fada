"""When a peer dies or hangs, one of the ranks that are left saves the last whole step.

They can no longer talk, so the first to make a folder of an agreed name is the one.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.whole_step import WholeSteps
from paceline.checkpoints.writer import describe_usable
from paceline.common import shutdown
from paceline.common.log import logger
from paceline.hardware import devices
from paceline.job.seams import DataPlace
from paceline.reporting import process
from paceline.training.loop import Loop
from paceline.training.watchdog import Watchdog
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

SECONDS_TO_STOP_TOGETHER = 10.0
"""After SIGTERM, a rank that has waited so long for its peers, and five steps, stops alone."""

IDLE_SECONDS = 10.0
"""A rank whose save has not grown for so long is taken for dead, and another saves."""

_HEAD_START_SECONDS = 0.2


class Survival:
    """This rank's readiness to save alone. Making it is collective."""

    def __init__(
        self,
        loop: Loop,
        whole: WholeSteps | None,
        folder: Path,
        *,
        save: Callable[[DataPlace, Path], None],
        must_stop: Callable[[], bool],
    ) -> None:
        """All ranks must share `folder`. There is no `whole` if each holds only a part."""
        self._loop, self._step, self._whole = loop, loop.current_step, whole
        self._save_alone, self._must_stop = save, must_stop
        self._progress, self._watchdog = loop.session.progress, loop.session.part(Watchdog)
        self._claim = folder / f"survivor-{loop.peers.from_first(uuid.uuid4().hex[:8])}"
        self._device = devices.of(next(loop.model.parameters()).device)
        self._stops_alone, self._has_gone_back = whole is not None, False
        self._answered: BaseException | None = None
        self._pid = os.getpid()
        self._watchdog.on_wait = self._on_wait
        shutdown.at_exit(self.leave)  # The script may hold on to its loop's iterator.

    def before_step(self) -> None:
        self._watchdog.error = None

    def save_if_peer_is_lost(self) -> bool:
        """Whether one is."""
        error = self._watchdog.error
        if error and error is not self._answered and os.getpid() == self._pid:
            self._answered = error
            process.mark_failed(error)  # Or a kill during the save would leave this rank to blame.
            self._save()
            process.mark_failed(error)
        return bool(error)

    def stand_down(self) -> None:
        shutdown.cancel(self.leave)
        self._watchdog.on_wait = None

    def leave(self) -> bool:
        """Whether a peer was lost. Then this has saved what it could."""
        self.stand_down()
        return self.save_if_peer_is_lost()

    def _on_wait(self, seconds: float, times_out: bool) -> None:
        """In the watchdog's thread, while the main one is stuck."""
        patience = max(SECONDS_TO_STOP_TOGETHER, 5 * (self._progress.step_seconds or 0))
        stopping = seconds >= patience and self._must_stop()
        if not (times_out or (stopping and self._stops_alone)):
            return
        self._step.lock.acquire()
        hang = self._watchdog.name_hang()
        cause = f"waited {seconds:.0f} s for its peers" + (
            f", and {hang.describe()}" if hang else ""
        )
        logger.error("rank %d stops alone. It %s", self._loop.peers.rank, cause)
        if not (self._save() or times_out or self._has_gone_back):
            self._stops_alone = False
            self._step.lock.release()  # The peer may yet come, and all can then save.
            return
        if stopping:
            process.mark_interrupted()
        else:
            process.mark_failed(TimeoutError(cause))
        os._exit(INTERRUPTED_EXIT_CODE if stopping else 1)

    def _save(self) -> bool:
        """Whether the last whole step is now on disk."""
        with self._step.lock:
            try:
                step = self._last_whole_step()
                if step > (self._progress.saved_step or 0):
                    self._device.activate()
                    with self._device.new_stream().current():  # Training's own may be stuck.
                        self._save_once(step)
            except Exception as error:
                rank, usable = self._loop.peers.rank, describe_usable(self._progress.saved_step)
                logger.error("rank %d lost a peer, and cannot save: %s. %s", rank, error, usable)
                return False
        return True

    def _last_whole_step(self) -> int:
        if not (whole := self._whole):
            raise CheckpointError("each rank holds only a part of the state")
        if problem := whole.problem() if self._step.updates else "no optimiser has stepped":
            raise CheckpointError(problem)
        if names := whole.unlike_first_rank:
            raise CheckpointError(f"only rank 0 keeps {min(names)!r} up to date")
        assert whole.last is not None
        return whole.last.step

    def _save_once(self, step: int) -> None:
        assert self._whole is not None
        rank, outcome = self._loop.peers.rank, ""
        # torchrun sends SIGTERM to a dead rank's siblings, and soon kills them.
        time.sleep(_HEAD_START_SECONDS * (bool(rank) + 5 * self._must_stop()))
        for turn in range(self._loop.peers.size):
            claim = self._claim.with_suffix(f".{turn}")
            with contextlib.suppress(FileExistsError):
                claim.mkdir()
                break
            if (saved := self._await_claimant(claim)) is not None:
                self._progress.saved_step = saved
                return
        try:
            self._has_gone_back = True
            self._save_alone(self._whole.go_back(), claim / "draft")
            self._progress.saved_step, outcome = step, str(step)
        finally:
            with contextlib.suppress(OSError):
                (claim / f"done-{outcome}").touch()
        logger.warning("rank %d lost a peer, and has saved step %d", rank, step)

    def _await_claimant(self, claim: Path) -> int | None:
        """None if it has fallen silent. Once one process of a pod exits, the others are killed."""
        written, deadline = 0, time.monotonic() + IDLE_SECONDS
        while not (done := next(claim.glob("done-*"), None)) and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(FileNotFoundError):
                if written != (written := sum(f.stat().st_size for f in claim.rglob("*"))):
                    deadline = time.monotonic() + IDLE_SECONDS
        if done and done.name == "done-":
            raise CheckpointError("another rank has tried, and failed")
        return int(done.name.removeprefix("done-")) if done else None
