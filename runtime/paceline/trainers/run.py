"""One run of a trainer's own loop, with Paceline's loop between its steps."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paceline.checkpoints.divergence import Divergence
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.saver import Saver
from paceline.checkpoints.snapshot import snapshot
from paceline.checkpoints.survival import DIVIDED
from paceline.common.log import logger
from paceline.compat import fsdp2, libraries
from paceline.gradients.ddp import Exchange
from paceline.guards import checks
from paceline.guards.data import check_same_samples
from paceline.job import session as sessions
from paceline.job.seams import DataPlace, Request
from paceline.sampling.divider import Sharing
from paceline.sampling.reading import Reading
from paceline.sampling.source import length
from paceline.trainers.journal import Journal
from paceline.training import stock_loop
from paceline.training.assembly import Assembly
from paceline.training.loop import Loop

VERSION = 1
STATE_FILE = "paceline.pt"
"""Where a checkpoint that is a folder holds the `RunState`."""

SECONDS_BETWEEN_SAVES = 300.0

Write = Callable[[Path, bool], Path]
"""Collective. Saves in the trainer's format, in or for that folder, and says where.

It is told whether the job is about to stop.
"""


@dataclass(frozen=True)
class Alone:
    """How one rank saves for a trainer when its peers are lost."""

    state: Mapping[str, Any]
    """All that a step changes, beside the model and the optimisers."""
    write: Callable[[Path], Path]


class RunState(TypedDict):
    """What Paceline adds to a trainer's checkpoint. Every later release must open it."""

    version: int
    place: DataPlace
    ranks: int
    """So many ranks' batches make a step, whatever the number of processes."""
    batch: int | None
    """Each one's samples in a step."""
    notes: dict[str, int]
    """Counts that only one of the trainers needs."""


@dataclass
class Outcomes:
    """What has become of the trainers in this process."""

    runs: int = 0
    told: int = 0


outcomes = Outcomes()


def leave_alone(trainer: str, reason: object, models: Iterable[nn.Module] = ()) -> None:
    """The rows of `models` can still be lent."""
    outcomes.told += 1
    for model in models:
        stock_loop.follow(model)
    if libraries.is_first_rank():
        logger.warning("%s keeps its own loader and its own saves: %s", trainer, reason)


def lone_process(processes: int) -> str | None:
    """The reason, if a library has not joined the processes that the launcher started."""
    started = int(os.environ.get("WORLD_SIZE") or processes)
    if started == processes:
        return None
    return f"it counts {processes} process(es), but {started} were started. Set it to use the CPU."


class Run:
    """A trainer's run. Constructing it, and every method but `leave`, is collective."""

    def __init__(self, trainer: str, trainers_folder: str | None) -> None:
        self._trainer, self.session = trainer, sessions.current()
        self.peers = self.session.peers
        self.journal = Journal(self.peers, outcomes.runs, trainers_folder)
        outcomes.runs += 1
        self.saved: RunState | None = None
        """From the checkpoint that the trainer has loaded, until its place has been taken up."""
        self.ranks = self.peers.size
        self.parts: Assembly | None = None
        self._batch: int | None = None
        self._place_fits = True
        self._saver: _TrainerSaver | None = None

    @property
    def loop(self) -> Loop:
        assert self.parts is not None
        return self.parts.loop

    @property
    def running(self) -> bool:
        return self.parts is not None and self.loop.in_run

    @property
    def lone_place(self) -> DataPlace | None:
        """While this rank saves without its peers."""
        return self._saver.lone_place if self._saver else None

    def name_of_save(self) -> str:
        return f"step-{self.lone_place['step'] if self.lone_place else self.loop.step:09d}"

    def take_up(self, state: RunState | None) -> None:
        if state and state["version"] > VERSION:
            raise CheckpointError("the checkpoint is from a later release of Paceline. Upgrade it.")
        self.saved = state

    def take_up_from(self, folder: Path) -> None:
        file = folder / STATE_FILE
        whole = all(self.peers.gather(file.exists()))
        self.take_up(torch.load(file, weights_only=True) if whole else None)

    def keep_global_batch(self, batch: int | None, *, can_resize: bool) -> None:
        """Set `ranks`, given each rank's samples in a step, and say so if that changes anything."""
        self._batch, saved, size = batch, self.saved, self.peers.size
        if saved is None or (saved["ranks"], saved["batch"]) == (size, batch):
            return
        before = saved["ranks"] * (saved["batch"] or 0)
        if can_resize and batch == saved["batch"]:
            self.ranks = saved["ranks"]
            self.say(f"the global batch stays that of {self.ranks} ranks, now on {size}")
        elif not can_resize or before != size * (batch or 0):
            self._place_fits = False
            self.say_resized(saved["ranks"], saved["batch"])

    def say_resized(self, ranks: int, batch: int | None) -> None:
        self.say(
            f"the global batch has changed from {ranks} x {batch or 'a batch'} to "
            f"{self.peers.size} x {self._batch or 'a batch'}, and the learning rate has not. "
            "This epoch may repeat or skip samples."
        )

    def saved_position(self) -> int:
        """How far the saved epoch had come, in batches of the present size."""
        assert self.saved is not None
        before, now = (
            self.saved["ranks"] * (self.saved["batch"] or 1),
            self.ranks * (self._batch or 1),
        )
        return self.saved["place"]["position"] * before // now

    def obstacle(self, models: Sequence[nn.Module], loader: DataLoader[Any]) -> str | None:
        """Why these cannot be taken over, on any rank."""
        found = None
        try:
            checks.check_models(models, again=True)
            checks.check_loader(loader)
        except (TypeError, ValueError) as error:
            found = str(error)
        if found := next(filter(None, self.peers.gather(found)), None):
            return found
        try:
            check_same_samples(loader, self.session)
        except ValueError as error:
            return str(error)
        return None

    def take_over(
        self, models: Sequence[nn.Module], loader: DataLoader[Any], reading: Reading, rules: Sharing
    ) -> None:
        """After the first call, only the loader changes."""
        if self.parts:
            self.parts.read(loader, reading)
            return
        outcomes.told += 1
        if self.peers.rank == 0:
            logger.info("took over the loader and the gradient exchange of %s", self._trainer)
        self.parts = Assembly(self.session, models, loader, reading, rules, Exchange())
        self.loop.checkpointed = True

    def begin(
        self, step: int, optimisers: Sequence[Optimizer], write: Write | None, alone: Alone
    ) -> None:
        """Just before the first batch. Without `write`, nothing is saved."""
        loop, progress = self.loop, self.session.progress
        loop.step = progress.step = step
        if step:
            progress.saved_step = progress.resumed_step = step
        if write:
            self._saver = _TrainerSaver(loop, optimisers, self.journal, write, alone)
            loop.participants.append(self._saver)
            progress.resumable = self.journal.lasting or None
        loop.begin_run()

    def batches(self, epoch: int, position: int = 0) -> Iterator[Any]:
        """What is left of an epoch, of which the trainer counts `position` batches as done."""
        loop, saved, self.saved = self.loop, self.saved, None
        if epoch != loop.epoch:
            loop.next_epoch()
        if saved:
            place = saved["place"]
            here = epoch, position, length(loop.loader.dataset)
            fits = self._place_fits and here == (
                place["epoch"],
                place["position"],
                place["samples"],
            )
            loop.restore(place | {"step": loop.step, "source": place["source"] if fits else None})
        loop.epoch = epoch
        return loop.batches(skip=position)

    def state(self, notes: dict[str, int] | None = None) -> RunState:
        """Between two steps. Rank 0's answer is complete."""
        place = self.lone_place or snapshot(self.loop.join(self.loop.place()), "loader").result()
        return RunState(
            version=VERSION, place=place, ranks=self.ranks, batch=self._batch, notes=notes or {}
        )

    def save_state_in(self, folder: Path, notes: dict[str, int] | None = None) -> None:
        state = self.state(notes)
        if self.peers.rank == 0 or self.lone_place:
            torch.save(state, folder / STATE_FILE)

    def note_saved(self, path: Path) -> None:
        """The trainer has written a checkpoint of its own accord."""
        if self._saver:
            self._saver.note(path)

    def end(self, *, completed: bool) -> None:
        """One that was stopped early gets no last save, from which a restart would train on."""
        if not self.running:
            return
        self.loop.end_pass()
        if completed:
            self.loop.end_run()
        self.journal.finish()
        self.leave()

    def leave(self) -> None:
        if self.running:
            self.loop.leave_run()

    def say(self, message: str) -> None:
        if self.peers.rank == 0:
            logger.warning("%s", message)


class _TrainerSaver(Saver):
    def __init__(
        self,
        loop: Loop,
        optimisers: Iterable[Optimizer],
        journal: Journal,
        write: Write,
        alone: Alone,
    ) -> None:
        seconds = SECONDS_BETWEEN_SAVES if journal.lasting else math.inf
        super().__init__(loop, optimisers, every_seconds=seconds)
        self._journal, self._write, self._alone = journal, write, alone
        self.lone_place: DataPlace | None = None
        self._divergence = Divergence({"model": loop.model})
        self._writing = False

    def begin_run(self) -> None:
        super().begin_run()
        if self._journal.lasting:
            optimisers = {f"optimiser {n}": each for n, each in enumerate(self._optimisers)}
            state = {"model": self._loop.model, **optimisers, **self._alone.state}
            self._journal.make_folder()
            obstacle = DIVIDED if fsdp2.shards(self._loop.model) else ""
            self.outlive_peers(state, self._journal.folder, obstacle)

    def draft_alone(self, place: DataPlace, folder: Path) -> Callable[[], None]:
        self._divergence.refuse_on_host()
        self.lone_place, self._writing = place, True
        return functools.partial(self._journal.add_alone, place["step"], self._alone.write(folder))

    def end_run(self) -> None:
        if self._journal.lasting:
            self._save_once()

    def note(self, path: Path) -> None:
        if self._writing or self.accumulating:
            return
        self._progress.saved_step = self._loop.step
        if self._journal.lasting and not self._diverged() and self._add(path):
            self._mark_saved()

    def _save(self) -> None:
        if name := self._diverged():
            raise CheckpointError(
                f"training has diverged: {name!r} is not finite, and is not saved"
            )
        self._loop.share_buffers()
        self._writing = True
        try:
            self._add(self._write(self._journal.folder, Request.STOP in self._pending))
        finally:
            self._writing = False
        self._progress.saved_step = self._loop.step

    def _add(self, path: Path) -> bool:
        """Whether the job can count on it."""
        peers = self._loop.peers
        # The gathering also waits until every rank has written its part.
        written, held = peers.gather((path.exists(), self._journal.holds(path)))[0]
        if written:
            self._journal.add(self._loop.step, path)
        return written and held

    def _diverged(self) -> str | None:
        return next(filter(None, self._loop.peers.gather(self._divergence.find())), None)
