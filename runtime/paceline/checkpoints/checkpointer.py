"""When to save, and stopping together on SIGTERM, whatever the format.

A save happens only between two steps, after the optimiser has used all gradients, so parameters,
optimiser and the place in the data always belong together.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer

from paceline.checkpoints import schedules
from paceline.checkpoints.divergence import Divergence
from paceline.checkpoints.format import CheckpointError, Contents, Written
from paceline.checkpoints.run_folder import RunFolder
from paceline.checkpoints.sigterm import Sigterm
from paceline.checkpoints.store import Draft
from paceline.checkpoints.survival import Survival
from paceline.checkpoints.whole_step import WholeSteps
from paceline.checkpoints.writer import Writer, describe_usable
from paceline.common.log import logger
from paceline.common.lost import PeerLostError
from paceline.hardware import devices
from paceline.job.members import Members
from paceline.job.seams import DataPlace, Request, StepParticipant
from paceline.reporting import process
from paceline.training import places
from paceline.training.loop import Loop
from paceline.training.watchdog import Watchdog
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE


class Format(Protocol):
    """How a run's state gets into a checkpoint: Paceline's own way, or a trainer's."""

    items: Mapping[str, Any]
    """All that a step changes, by name. The prepared model is "model"."""
    has_shards: bool
    """Whether each rank holds only a part of it."""

    @property
    def is_busy(self) -> bool: ...

    def save(self, place: DataPlace, writer: Writer | None) -> None:
        """Collective. It may return before the disk has it. Only rank 0 has a `writer`."""

    def wait(self) -> None:
        """Until rank 0's writer has been given the last save."""

    def save_alone(self, place: DataPlace, folder: Path) -> Contents | Written:
        """Take the live state, with no peer and no kernel. Any files go in `folder`."""


class Checkpointer(StepParticipant):
    """Saves when it is time, when a rank is told to stop, when one is lost, and at the end."""

    def __init__(
        self,
        loop: Loop,
        format: Format,
        folder: RunFolder,
        *,
        every_seconds: float | None,
        every_steps: int | None = None,
        keep: int,
        keeps_batch: bool,
    ) -> None:
        """Without `every_seconds` it saves only on SIGTERM.

        `keeps_batch` is whether a step has the same samples at any number of ranks.
        """
        self._keeps_batch = keeps_batch
        self._loop, self._format, self._folder = loop, format, folder
        self._every_seconds, self._every_steps, self._keep = every_seconds, every_steps, keep
        self._progress, self._step = loop.session.progress, loop.current_step
        self._sigterm, self._divergence = Sigterm(), Divergence(format.items)
        self._writer: Writer | None = None
        self._survival: Survival | None = None
        self._whole: WholeSteps | None = None
        self._members: Members | None = None
        self._device = devices.of(next(loop.model.parameters()).device)
        self._pending = self._wanted = Request.NONE
        self._saved_at, self._saved_step = time.monotonic(), loop.step
        self._is_saving = self._has_stepped = False
        for item in format.items.values():
            if isinstance(item, Optimizer):
                self._step.expect(item)

    def save_soon(self, *, on_all_ranks: bool) -> None:
        """Before the next step, or the one after it if the other ranks must hear of it first."""
        if self._every_seconds is not None and on_all_ranks:
            self._pending |= Request.SAVE
        elif self._every_seconds is not None:
            self._wanted = Request.SAVE

    def begin_run(self) -> None:
        self._sigterm.catch()
        self._is_saving = False
        if self._every_seconds is not None and self._loop.session.has_peers:
            if not self._format.has_shards:
                self._whole = WholeSteps(self._loop, self._format.items)
            self._arm_survival()
            self._meet_members()

    def request(self) -> Request:
        if self._sigterm.came:
            return Request.STOP
        wanted, self._wanted = self._wanted, Request.NONE
        every = self._every_seconds
        due = every is not None and time.monotonic() - self._saved_at >= every
        busy = self._format.is_busy or (self._writer and self._writer.busy)
        return Request.SAVE if due and self._loop.peers.rank == 0 and not busy else wanted

    def before_step(self, request: Request) -> None:
        loop = self._loop
        self._pending |= request & (Request.SAVE | Request.STOP)
        if not loop.can_be_resumed:
            return
        if self._writer and self._writer.superseded:
            raise self._writer.superseded
        if not self._has_stepped:
            self._has_stepped = True
            self._folder.note(finished=None)
            if self._keeps_batch:
                schedules.keep(loop, self._format.items, self._folder)
        if (every := self._every_steps) and loop.step // every > self._saved_step // every:
            self._pending |= Request.SAVE
        if self._pending and not self._step.is_accumulating:
            stop, self._pending = Request.STOP in self._pending, Request.NONE
            if stop:
                self._stop()
            self._save(loop.place())
        if self._survival:
            self._survival.before_step()
        if self._whole:
            self._whole.before_step(self._saved_step)

    def between_steps(self) -> None:
        if self._whole:
            self._whole.between_steps()

    def leave_pass(self) -> None:
        if self._survival:
            self._survival.save_if_peer_is_lost()

    def end_run(self) -> None:
        if self._every_seconds is not None:
            self._folder.note(finished=self._loop.step)
            self._save(self._loop.place())
            self._settle()

    def leave_run(self) -> None:
        survival, self._survival = self._survival, None
        if self._members:
            self._members.close(others_go_on=False)
        self._whole = self._members = self._step.gate = None
        try:
            if not (survival and survival.leave()):
                self._leave_together()
        finally:
            self._has_stepped = False
            self._sigterm.release()

    def _arm_survival(self) -> None:
        """Collective."""
        if self._survival:
            self._survival.stand_down()
        self._survival = self._step.gate = None
        if self._loop.peers.size > 1:
            self._step.gate = self._gate if self._whole else None
            self._survival = Survival(
                *(self._loop, self._whole, self._folder.open().own),
                save=self._save_alone,
                must_stop=lambda: self._sigterm.came_while_stuck() and not self._is_saving,
            )

    def _meet_members(self) -> None:
        """Collective. A host that waits for its device would not notice that a peer has died."""
        session, peers = self._loop.session, self._loop.peers
        if session.world.backend != "mpi" and any(peers.gather(self._device.is_async)):
            self._members = Members(session.world.rank)
            self._members.found(peers, None, {})

    def _gate(self) -> None:
        """An exchange that was broken off ends on the device as if it were whole."""
        self._device.mark().wait()
        if self._members and self._members.is_broken and self._device.is_async:
            error = PeerLostError("a rank was lost while the gradients were being exchanged")
            self._loop.session.part(Watchdog).error = error
            raise error

    def _leave_together(self) -> None:
        """The run is left, and no peer is known to be lost."""

    def _save(self, place: DataPlace) -> None:
        """Collective. `place` is this rank's part."""
        loop = self._loop
        if place["step"] == self._saved_step:
            return
        self._is_saving = True
        self._refuse_diverged()
        is_new, store = self._folder.store is None, self._folder.open()
        if (is_new or not self._writer) and loop.peers.rank == 0:
            self._writer = Writer(
                store, self._progress, keep=self._keep, on_saved=self._folder.note_saves
            )
        loop.share_buffers()
        self._format.save(places.join(place, loop.peers), self._writer)
        self._is_saving = False
        self._saved_at, self._saved_step = time.monotonic(), place["step"]

    def _save_alone(self, place: DataPlace, folder: Path) -> None:
        self._divergence.refuse_on_host()
        contents = self._format.save_alone(place, folder)
        step, ranks = place["step"], len(place["random"])
        self._folder.open().add_beside(contents, Draft(folder), step=step, world_size=ranks)

    def _settle(self) -> None:
        """Collective. Wait until the disk has the last save or has refused it."""
        self._is_saving = True
        self._format.wait()
        if self._writer:
            self._writer.wait()
            if self._writer.superseded:
                raise self._writer.superseded
        self._progress.saved_step = self._loop.peers.from_first(self._progress.saved_step)

    def _refuse_diverged(self) -> None:
        if name := next(filter(None, self._loop.peers.gather(self._divergence.find())), None):
            self._settle()
            saved, since = self._progress.saved_step, self._progress.loss_not_finite_since
            raise CheckpointError(
                f"training diverged between steps {self._saved_step} and {self._loop.step}: "
                f"{name!r} is not finite, and is not saved. "
                + ("" if since is None else f"The loss stopped being finite near step {since}. ")
                + describe_usable(saved)
            )

    def _stop(self) -> None:
        step, first = self._loop.step, self._loop.peers.rank == 0
        self._save(self._loop.place())
        self._settle()
        if first and self._progress.saved_step == step:
            logger.info("stopping on SIGTERM: step %d is saved", step)
        elif first:
            logger.error("stopping on SIGTERM, but step %d could not be saved", step)
        process.mark_interrupted()
        self._loop.peers.gather(None)  # No rank exits before all have written their summary.
        raise SystemExit(INTERRUPTED_EXIT_CODE)
