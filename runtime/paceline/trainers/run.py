"""The one driver of a trainer's run: taking it over, resizing, saving and resuming it."""

import functools
import gc
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline.checkpoints import global_batch
from paceline.checkpoints.checkpointer import Checkpointer
from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.global_batch import GlobalBatch, SameAccumulation
from paceline.checkpoints.record import Record, Settings
from paceline.checkpoints.run_folder import RunFolder
from paceline.checkpoints.snapshot import snapshot
from paceline.common import volumes
from paceline.common.log import logger
from paceline.compat import libraries
from paceline.gradients.ddp import Exchange
from paceline.guards import checks
from paceline.guards.data import check_same_samples
from paceline.guards.same_loss import SameLoss
from paceline.job import session as sessions
from paceline.job.obstacles import is_newcomer
from paceline.job.seams import DataPlace
from paceline.reporting import process, verdict
from paceline.sampling import randomness
from paceline.sampling.divider import Sharing
from paceline.sampling.reading import Reading
from paceline.sampling.source import length
from paceline.trainers.adapter import Adapter, RunState, TrainerFormat, bring_back_best
from paceline.trainers.rejoining import Rejoining, SavingToRegroup
from paceline.training import places, stock_loop
from paceline.training.assembly import Assembly, Latest
from paceline.training.fingerprint import fingerprint
from paceline.training.loop import Loop
from paceline_core.contract import env

VERSION = 1
STATE_FILE = "paceline.pt"
"""Where a checkpoint that is a folder holds the `RunState`."""

SECONDS_BETWEEN_SAVES = 300.0
_KEPT = 2


@dataclass
class Outcomes:
    """What has become of the trainers in this process."""

    told: int = 0


outcomes = Outcomes()


def leave_alone(trainer: str, reason: object, models: Iterable[nn.Module] = ()) -> None:
    """The rows of `models` can still be lent."""
    outcomes.told += 1
    if session := sessions.opened():
        session.obstacles.insist(f"{trainer} is left alone")
    for model in models:
        stock_loop.follow(model)
    if libraries.is_first_rank():
        logger.warning("%s keeps its own loader and its own saves: %s", trainer, reason)
    verdict.will_not_resume(process.current(), f"{trainer} is left alone")


def lone_process(processes: int) -> str | None:
    """The reason, if a library has not joined the processes that the launcher started."""
    started = int(os.environ.get("WORLD_SIZE") or processes)
    if started == processes or is_newcomer():
        return None
    return f"it counts {processes} process(es), but {started} were started. Set it to use the CPU."


class Run:
    """A trainer's run. Constructing it, and every method but `leave`, is collective."""

    def __init__(self, trainer: str, format: str, rejoining: Rejoining | None = None) -> None:
        """Without `rejoining`, its loop cannot be entered again."""
        self._trainer, self._format, self._rejoining = trainer, format, rejoining
        self.session = sessions.current(for_trainer=True)
        self.peers = self.session.peers
        self.folder: RunFolder | None = None
        self.checkpoint: Path | None = None
        """Paceline's own, if the run resumes from one."""
        self._is_periodic = bool(os.environ.get(env.CHECKPOINT_DIR))
        self.saved: RunState | None = None
        """From the checkpoint that the trainer has loaded, until its place has been taken up."""
        self.ranks = self.peers.size
        self.parts: Assembly | None = None
        self.same_loss: SameLoss | None = None
        self._batch: int | None = None
        self._resized_from: int | None = None
        self._place_fits = self._can_resize = True
        self._checkpointer: Checkpointer | None = None
        if self.session.part(Latest).loop and not (rejoining and rejoining.membership):
            self.session.obstacles.insist("the script has more than one training loop")
        if not (rejoining and self._is_periodic):
            reason = "it has no checkpoint folder" if rejoining else f"it runs under {trainer}"
            self.session.obstacles.add(reason)

    @property
    def loop(self) -> Loop:
        assert self.parts is not None
        return self.parts.loop

    @property
    def running(self) -> bool:
        return self.parts is not None and self.loop.in_run

    @property
    def saves(self) -> bool:
        return self._checkpointer is not None

    @property
    def is_handed_on(self) -> bool:
        return bool(self.folder and self.folder.is_handed_on)

    @property
    def has_finished(self) -> bool:
        """Whether an earlier attempt has trained to the end, or stopped early."""
        end = self.folder and self.checkpoint and self.folder.record.finished
        return bool(self.saved and end == self.saved["place"]["step"])

    def find(
        self,
        trainers_folder: str | None,
        data: DataLoader[Any] | None,
        settings: Settings,
        named: str | os.PathLike[str] | None = None,
    ) -> None:
        """Look for this run's `checkpoint`. `named` is the one that the script itself gives."""
        if not (root := os.environ.get(env.CHECKPOINT_DIR) or trainers_folder):
            return
        own = Record(self._format, settings=settings, ranks=self.peers.size)
        own.began_from = str(Path(named).resolve()) if named else None
        own.data = fingerprint(data) if data is not None and self.peers.rank == 0 else []
        if self._rejoining and (folder := self._rejoining.folder):
            if not self.peers.from_first(own.has_data_of(folder.record)):
                self._rejoining.give_up("its data has changed")
            self.folder = folder
        else:
            self.folder = RunFolder(self.peers, Path(root), own)
        self.checkpoint = self.folder.checkpoint

    def stale_files(self) -> set[Path]:
        """What the trainer wrote after the checkpoint, and will write again."""
        step = self.saved["place"]["step"] if self.saved else 0
        wrote = self.folder.record.wrote if self.folder and not self.is_handed_on else {}
        return {Path(path) for path, at in wrote.items() if at > step}

    def remove_stale_files(self) -> None:
        for path in self.stale_files() if self.peers.rank == 0 else ():
            shutil.rmtree(path, ignore_errors=True)

    def take_up(self, state: RunState | None) -> None:
        if state and state["version"] > VERSION:
            raise CheckpointError("the checkpoint is from a later release of Paceline. Upgrade it.")
        self.saved = state

    def resume(self) -> None:
        """Once `checkpoint` has been taken up, and before the trainer loads it."""
        assert self.folder and self.folder.store and self.checkpoint and self.saved
        if not self.peers.generation:
            self.say(
                f"resuming from {self.checkpoint}. To train from the start, remove "
                f"{self.folder.store.root}."
            )
        outcomes.told += 1
        progress = self.session.progress
        progress.step = progress.saved_step = progress.resumed_step = self.saved["place"]["step"]
        self._report()
        if self.peers.rank == 0:
            bring_back_best(self.checkpoint, self.saved)
        self.peers.gather(None)

    def restore_random(self) -> None:
        """For a run with no step left. The next fold may draw its weights from it."""
        states = self.saved["place"]["random"] if self.saved else []
        if self.peers.rank < len(states):
            randomness.restore(states[self.peers.rank], ())

    def take_up_from(self, folder: Path) -> None:
        file = folder / STATE_FILE
        whole = all(self.peers.gather(file.exists()))
        self.take_up(torch.load(file, weights_only=True) if whole else None)

    def keep_global_batch(
        self, batch: int | None, *, can_resize: bool, is_declared: bool = False
    ) -> None:
        """Set `ranks`, given each rank's samples in a step. A declared loss holds at any size."""
        self._batch, self._can_resize, size = batch, can_resize, self.peers.size
        if saved := self.saved:
            fixed_by = None if is_declared else saved["place"].get("sizing", {}).get("fixed_by")
            ranks = global_batch.ranks_for(
                *(GlobalBatch(saved["ranks"], saved["batch"]), GlobalBatch(size, batch)),
                self.session,
                fixed_by if can_resize else global_batch.OWN_BATCHES,
                is_own=bool(self.checkpoint) and not (self.is_handed_on or self.has_finished),
            )
            self.ranks, self._place_fits = ranks or size, bool(ranks)
            self._resized_from = saved["ranks"] if ranks and saved["ranks"] != size else None

    def say_resized(self, ranks: int) -> None:
        """For a checkpoint that the script has loaded, and that says only how many ranks it had."""
        now = GlobalBatch(self.peers.size, self._batch)
        global_batch.say_changed(GlobalBatch(ranks, None), now, self.session)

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
        if self.peers.generation:
            gc.collect()  # The loop before holds a buffer for all gradients.
        self.parts = Assembly(self.session, models, loader, reading, rules, Exchange())
        self.loop.checkpointed = True
        keep_size = functools.partial(global_batch.keep_size, self.loop, self._resized_from)
        may_resize = global_batch.may_resize(self.session, self._resized_from)
        self.same_loss = self.parts.watch_loss(keep_size, may_resize=may_resize)

    def begin(self, step: int, adapter: Adapter | None) -> None:
        """Just before the first batch. Without an `adapter`, nothing is saved."""
        loop, progress, folder = self.loop, self.session.progress, self.folder
        loop.step = progress.step = step
        if adapter and folder and not self._checkpointer:
            progress.saved_step = progress.resumed_step = step if self.checkpoint else None
            format = TrainerFormat(self._format, adapter, loop, folder.root, self.state)
            seconds = SECONDS_BETWEEN_SAVES if self._is_periodic else None
            if self._is_periodic:
                folder.open()
            self._checkpointer = self._kind_of_checkpointer(folder)(
                loop,
                format,
                folder,
                every_seconds=seconds,
                keep=_KEPT,
                keeps_batch=self._place_fits,
            )
            loop.participants.append(self._checkpointer)
            self._report()
            if not self._can_resize:
                global_batch.note_fixed_size(self.session, global_batch.OWN_BATCHES)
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
            if self.ranks != self.peers.size:
                loop.participants.append(SameAccumulation(loop, place, self.ranks))
            loop.restore(place | {"step": loop.step, "source": place["source"] if fits else None})
        loop.epoch = epoch
        return loop.batches(skip=position)

    def state(self, place: DataPlace | None = None) -> RunState:
        """Between two steps. Rank 0's answer is complete."""
        place = snapshot(place or places.join(self.loop.place(), self.peers), "the loader").result()
        return RunState(version=VERSION, place=place, ranks=self.ranks, batch=self._batch, notes={})

    def note_writing(self, path: Path) -> None:
        """Not collective. The trainer is about to write a checkpoint of its own accord."""
        if self.folder and self._checkpointer:
            self.folder.note_written(path, self.loop.step)

    def note_saved(self, *, on_all_ranks: bool = True) -> None:
        """Not collective. It has. One of Paceline's follows, once all of the step is done."""
        if self._checkpointer:
            self._checkpointer.save_soon(on_all_ranks=on_all_ranks)

    def end(self) -> None:
        """Training is over, at its last step or early."""
        if self.running:
            self.loop.end_pass()
            self.loop.end_run()
            self.leave()
            if self.folder and not self._is_periodic:
                self.folder.remove()

    def leave(self) -> None:
        if self.running:
            self.loop.leave_run()

    def say(self, message: str) -> None:
        if self.peers.rank == 0:
            logger.warning("%s", message)

    def _kind_of_checkpointer(self, folder: RunFolder) -> Callable[..., Checkpointer]:
        """Collective. One rank may have met an obstacle that the others have not."""
        obstacles, rejoining, parts = self.session.obstacles, self._rejoining, self.parts
        if not (rejoining and parts and obstacles.are_sought):
            return Checkpointer
        if not rejoining.membership and any(self.peers.gather(obstacles.reason)):
            return Checkpointer
        membership = rejoining.meet(self.session, folder)
        return functools.partial(SavingToRegroup, membership=membership, parts=parts)

    def _report(self) -> None:
        assert self.folder is not None
        self.folder.begin(self.session.progress, lasts=volumes.outlives_pod(self.folder.root))
