"""When a peer dies or hangs, one of the ranks that are left saves the last whole step.

They can no longer talk, so the first to make a folder of an agreed name is the one. Its checkpoint
is a place in the data that all had agreed on, and a number of batches to skip.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paceline.checkpoints.boundary import Boundary
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.snapshot import snapshot
from paceline.checkpoints.writer import describe_usable
from paceline.common import shutdown
from paceline.common.log import logger
from paceline.hardware import devices
from paceline.job.seams import DataPlace
from paceline.reporting import process
from paceline.sampling import randomness
from paceline.training.loop import Loop
from paceline.training.watchdog import Watchdog
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

SECONDS_TO_STOP_TOGETHER = 10.0
"""After SIGTERM, a rank that has waited so long for its peers, and five steps, stops alone."""

_EARLY_STEP = 3
_HEAD_START_SECONDS, _IDLE_SECONDS = 0.2, 10.0


class _WholeStep(NamedTuple):
    step: int
    position: int
    updates: int
    random: randomness.State
    agreed: DataPlace


class Survival:
    """This rank's readiness to save alone. Making it, and `before_step`, are collective."""

    def __init__(
        self,
        loop: Loop,
        items: Mapping[str, Any],
        folder: Path,
        *,
        save: Callable[[DataPlace, Path], None] | None,
        must_stop: Callable[[], bool],
    ) -> None:
        """All ranks must share `folder`. There is no `save` if each holds only a part."""
        self._loop, self._step, self._items = loop, loop.current_step, items
        self._save_alone, self._must_stop = save, must_stop
        self._progress, self._watchdog = loop.session.progress, loop.session.part(Watchdog)
        self._claim = folder / f"survivor-{loop.peers.from_first(uuid.uuid4().hex[:8])}"
        self._device = devices.of(next(loop.model.parameters()).device)
        self._boundary = Boundary(items)
        self._whole: _WholeStep | None = None
        self._agreed: DataPlace | None = None
        self._agreed_at, self._steps = (0, 0), 0
        self._unlike_first_rank: set[str] = set()
        self._stops_alone, self._has_gone_back = save is not None, False
        self._answered: BaseException | None = None
        self._pid = os.getpid()
        self._step.gate = self._device if save else None
        self._watchdog.on_wait = self._on_wait
        shutdown.at_exit(self.leave)  # The script may hold on to its loop's iterator.

    def before_step(self, saved_step: int) -> None:
        loop, self._watchdog.error = self._loop, None
        self._steps += 1
        occasion = loop.passes, saved_step
        if self._save_alone and (occasion != self._agreed_at or self._steps == _EARLY_STEP):
            agreed = snapshot(loop.join(loop.place()), "the loader").result()
            boundary = Boundary(self._items)
            firsts = loop.peers.from_first(own := boundary.digests())
            self._unlike_first_rank |= {name for name in own if own[name] != firsts.get(name)}
            self._agreed, self._agreed_at = agreed, occasion
            self._note(boundary)

    def between_steps(self) -> None:
        if self._agreed_at[0] == self._loop.passes and self._loop.can_be_resumed:
            self._note(self._boundary)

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
        shutdown.cancel(self.leave)
        self._watchdog.on_wait = self._step.gate = None
        return self.save_if_peer_is_lost()

    def _note(self, boundary: Boundary) -> None:
        loop, step = self._loop, self._step
        if self._agreed and not step.is_accumulating:
            with step.lock:
                random = randomness.capture(randomness.generators_of(loop.loader))
                boundary.note()
                self._boundary = boundary
                self._whole = _WholeStep(
                    loop.step, loop.position, step.updates, random, self._agreed
                )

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
                whole = self._last_whole_step()
                if whole.step > (self._progress.saved_step or 0):
                    self._device.activate()
                    with self._device.new_stream().current():  # Training's own may be stuck.
                        self._save_once(whole)
            except Exception as error:
                rank, usable = self._loop.peers.rank, describe_usable(self._progress.saved_step)
                logger.error("rank %d lost a peer, and cannot save: %s. %s", rank, error, usable)
                return False
        return True

    def _last_whole_step(self) -> _WholeStep:
        if not self._save_alone:
            raise CheckpointError("each rank holds only a part of the state")
        if not (self._whole and self._step.updates):
            raise CheckpointError("no optimiser has stepped")
        if self._whole.updates != self._step.updates or not self._boundary.is_intact():
            raise CheckpointError("this rank was stopped between an update and the step's end")
        if self._unlike_first_rank:
            raise CheckpointError(f"only rank 0 keeps {min(self._unlike_first_rank)!r} up to date")
        return self._whole

    def _save_once(self, whole: _WholeStep) -> None:
        rank, place, outcome = self._loop.peers.rank, whole.agreed.copy(), ""
        time.sleep(_HEAD_START_SECONDS if rank else 0)
        try:
            self._claim.mkdir()
        except FileExistsError:
            self._progress.saved_step = self._await_claimant()
            return
        then = place["random"]
        place["random"] = [randomness.presumed(each, then[rank], whole.random) for each in then]
        place["skip"] = whole.position - place["position"]
        place["step"], place["position"] = whole.step, whole.position
        try:
            self._has_gone_back = True
            self._boundary.put_back()
            assert self._save_alone is not None
            self._save_alone(place, self._claim / "draft")
            self._progress.saved_step, outcome = whole.step, str(whole.step)
        finally:
            with contextlib.suppress(OSError):
                (self._claim / f"done-{outcome}").touch()
        logger.warning("rank %d lost a peer, and has saved step %d", rank, whole.step)

    def _await_claimant(self) -> int:
        """Once one process of a pod exits, its launcher soon kills the others."""
        written, deadline = 0, time.monotonic() + _IDLE_SECONDS
        while not (done := next(self._claim.glob("done-*"), None)) and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(FileNotFoundError):
                if written != (written := sum(f.stat().st_size for f in self._claim.rglob("*"))):
                    deadline = time.monotonic() + _IDLE_SECONDS
        if not (step := done and done.name.removeprefix("done-")):
            raise CheckpointError("another rank began to, and has not finished")
        return int(step)
