"""All that happens between two steps of the script's loop, while it asks for the next batch.

Whatever is collective here happens at a point that every rank reaches with the same counters.
"""

import functools
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from paceline.balance.shares import Shares
from paceline.common.log import logger
from paceline.compat import internals
from paceline.hardware.clock import Clock
from paceline.job.obstacles import Stage, turn_away
from paceline.job.seams import (
    DataPlace,
    DataSource,
    GradientStrategy,
    Part,
    Preloading,
    Remembering,
    Request,
    Sizing,
    Source,
    Supervisor,
    Team,
)
from paceline.job.updates import Participants, Updates
from paceline.reporting import verdict
from paceline.sampling import randomness
from paceline.sampling.source import length, samplers_of
from paceline.training import places
from paceline.training.current_batch import CurrentBatch
from paceline.training.step import Step
from paceline.training.step_stats import StepStatsExchange

# Long enough for one rank to evaluate or write something first.
_SECONDS_TO_ASK = 120.0


@dataclass(frozen=True)
class _OpenPass:
    """What to go back to, if a pass turns out to have been only a look at a batch."""

    step: int
    position: int
    saved: DataPlace | None
    trace: object


class Loop:
    """The counters of one prepared model and loader, and the calls to the parts at its seams."""

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader[Any],
        current: CurrentBatch,
        source: Source,
        gradients: GradientStrategy,
    ) -> None:
        self.model, self.loader, self.session = model, loader, current.stats.session
        self.peers = self.session.peers
        self.current_step = Step(model)
        self.participants = Participants([self.current_step])
        self._updates = self.session.part(Updates)
        self._updates.tell(self.participants)
        self.checkpointed = False
        self.converted = False
        """Whether the script was written for several ranks, and so sees to their seeds."""
        self.sizing = Sizing()
        """Of a converted script. `last_step` overrules the script's own."""
        self.failed = False
        """Whether the last pass ended with an error of its own, or stopped the process."""
        self.epoch = 0
        self.position = 0
        """Batches handed out in this epoch."""
        self.in_run = False
        self.team: Team | None = None
        self.supervisor: Supervisor | None = None
        self._last_epoch: int | None = None
        self._last_step: int | None = None
        self._current, self._source, self._gradients = current, source, gradients
        self._stats: StepStatsExchange = current.stats
        self._saved: DataPlace | None = None
        self._request = Request.NONE
        self.passes = 0
        self._open: _OpenPass | None = None
        self.epoch_trained = self._pass_ended = False
        self._part: Part | None = None
        # A script's iterator can outlive the modules' own names, as Python exits.
        self._is_finalizing = sys.is_finalizing

    @property
    def step(self) -> int:
        return self.current_step.number

    @step.setter
    def step(self, number: int) -> None:
        self.current_step.number = number

    @property
    def in_step(self) -> bool:
        return self._current.is_active

    @property
    def is_training(self) -> bool:
        return self.in_run or self._open is not None

    @property
    def clock(self) -> Clock:
        return self._stats.clock

    @property
    def shares(self) -> Shares:
        return self._stats.divider.shares

    @property
    def computed(self) -> Shares:
        return self._stats.divider.computed

    @property
    def can_be_resumed(self) -> bool:
        """Not in a second pass of one epoch, which a later run would take for the first."""
        return self.in_run and not self.epoch_trained

    @property
    def steps_left(self) -> int | None:
        """In a run of so many steps."""
        return None if self._last_step is None else max(self._last_step - self.step, 0)

    @property
    def stage(self) -> Stage:
        if self._open:
            return Stage.IN_STEP
        return Stage.BEFORE_BATCHES if self.can_be_resumed else Stage.OUTSIDE

    def begin_run(self) -> None:
        self.in_run = True
        for participant in self.participants:
            participant.begin_run()
        if self.peers.is_outside:
            turn_away("its script does not call paceline.checkpoint with a folder")

    def end_run(self) -> None:
        for participant in self.participants:
            participant.end_run()

    def leave_run(self) -> None:
        self._leave_pass()
        self.in_run, self._last_epoch, self._last_step = False, None, None
        for participant in self.participants:
            participant.leave_run()

    def change_loader(self, loader: DataLoader[Any], source: Source) -> None:
        self._leave_pass()
        self.loader, self._source = loader, source

    def next_epoch(self) -> None:
        self._leave_pass()
        self.epoch += 1
        self.position, self._saved, self.epoch_trained = 0, None, False

    def epochs(self, count: int) -> Iterator[int]:
        self._last_epoch, self.epoch_trained = count, False
        try:
            self.begin_run()
            while self.epoch < count:
                yield self.epoch
                self.next_epoch()
            self.end_run()
        finally:
            self.leave_run()

    def steps(self, count: int) -> Iterator[Any]:
        asked, count = count, self.sizing.pop("last_step", count)
        if asked != count and self.peers.rank == 0:
            logger.warning("the run keeps the %d steps of its first size, and not %d", count, asked)
        self.session.progress.total_steps, self.epoch_trained = count, False
        try:
            self._last_step = count
            self.begin_run()
            # A newcomer that has come for the very end must still end the run with the others.
            while self.steps_left or (self.supervisor and self.supervisor.has_just_joined):
                resumed, before = self._saved is not None, self.step
                for owner in (self.loader.dataset, *samplers_of(self.loader)):
                    if hasattr(owner, "set_epoch"):
                        owner.set_epoch(self.epoch)
                yield from self.batches()
                if not self.steps_left:
                    return
                if self.step == before and not resumed:
                    raise ValueError(f"the loader gave no batch in epoch {self.epoch}")
                self.next_epoch()
        finally:
            self.leave_run()

    def batches(self, skip: int = 0) -> Iterator[Any]:
        """One pass. Only a converted script's can `skip` its first batches."""
        return self.supervisor.supervise(self._pass) if self.supervisor else self._pass(skip)

    def _pass(self, skip: int = 0) -> Iterator[Any]:
        """A change of members ends it early."""
        void, this_pass, new_pass = self.session.void, self.passes + 1, True
        try:
            with void.absorbing():
                self._begin_pass(skip)
                while self.steps_left != 0 and self.clock.load(self._source.has_next):
                    yield self._begin_step(new_pass=new_pass)
                    if this_pass != self.passes:
                        raise RuntimeError(
                            "a prepared loader runs one training pass at a time. To evaluate on it "
                            "in mid-epoch, loop over it under torch.no_grad()."
                        )
                    if void.cause:
                        return
                    self.between_steps()
                    self.end_step()
                    new_pass = False
                self.end_pass()
                if self.steps_left == 0:
                    self.end_run()
        except (Exception, SystemExit, KeyboardInterrupt):
            self.failed = True
            raise
        finally:
            # Also runs when a loop is left early, at a moment that the ranks need not share.
            if this_pass == self.passes:
                self._leave_pass()

    def is_at_last_batch(self) -> bool:
        """Collective."""
        return not self.clock.load(self._source.has_next)

    def between_steps(self) -> None:
        for participant in self.participants:
            participant.between_steps()

    def end_step(self) -> None:
        """Collective. It happens by itself when the next batch is asked for."""
        if not self._current.is_active:
            return
        self.session.clock = None
        self._current.end()
        self._stats.finish_step()
        self.session.progress.reach(self.step)
        self._request |= self._stats.receive()
        for participant in self.participants:
            participant.after_step(self.step)

    def end_pass(self) -> None:
        """Collective. Count the last step in the metrics, and leave one model to evaluate."""
        if self._open is None or self._pass_ended:
            return
        self.end_step()
        self._pass_ended = True
        self._current.end_pass()
        self._stats.send(self.step, None, self._own_request())
        self._request |= self._stats.receive()
        for participant in self.participants:
            participant.end_pass()
        self.share_buffers()

    def ask_to_save(self) -> None:
        """Collective."""
        asks = self.peers.size > 1 and not self.session.void.cause
        if asks and not self.peers.all_come(f"save {self.step}", _SECONDS_TO_ASK):
            raise RuntimeError("only some ranks called loader.save(). Call it on every rank.")
        if not self.checkpointed and self.peers.rank == 0:
            logger.warning("loader.save() does nothing without paceline.checkpoint and a folder")
        self._request |= Request.SAVE

    def share_buffers(self) -> None:
        """Collective. The rank with the largest share has seen the most."""
        if self.peers.size > 1 and self.shares:
            self._gradients.share_buffers(self.shares.index(max(self.shares)))

    def place(self) -> DataPlace:
        """This rank's part of where a later run would go on."""
        place = self._place(self._source.state() if self._open else None)
        if isinstance(self._source, Preloading) and self._source.preloaded_from:
            place["random"][0][randomness.PRELOAD] = self._source.preloaded_from
        return place

    def place_before_step(self) -> DataPlace | None:
        """The same, with the batch in hand given back. None if that is not possible."""
        if self._current.has_backward_pass or not (
            self._part and isinstance(self._source, DataSource)
        ):
            return None
        before = self._place(self._source.state([self._part]))
        return before | {"step": self.step - 1, "position": self.position - 1}

    def restore(self, saved: DataPlace) -> None:
        samples = length(self.loader.dataset)
        if saved["source"] and saved["samples"] != samples:
            raise ValueError(
                f"it was taken in an epoch over {saved['samples']} samples, "
                f"and the data set now has {samples}"
            )
        self.step, self.epoch, self.position = saved["step"], saved["epoch"], saved["position"]
        places.restore_random(saved, self.loader, self.peers.rank)
        is_restart = not (self.peers.generation or self.peers.is_outside or self.passes)
        if is_restart and isinstance(self._stats.divider, Remembering):
            self._stats.divider.recall(saved.get("learned", []))
        self._saved, self._request = saved if saved["source"] else None, Request.NONE

    def _place(self, source: Any) -> DataPlace:
        place = DataPlace(
            step=self.step,
            epoch=self.epoch,
            position=self.position,
            samples=length(self.loader.dataset),
            random=[randomness.capture(randomness.generators_of(self.loader))],
            source=source,
        )
        if isinstance(self._stats.divider, Remembering):
            place["learned"] = self._stats.divider.learned()
        if self.converted:
            place["sizing"] = sizing = self.sizing.copy()
            for batches, _ in self.current_step.accumulated.most_common(1):
                sizing["accumulated"] = batches
            if self._last_step is not None:
                sizing["last_step"] = self._last_step
        return place

    def _begin_pass(self, skip: int) -> None:
        self._leave_pass()
        self.passes += 1
        self.failed = self._pass_ended = False
        self._current.begin_pass()
        self._request |= self._stats.receive()
        # Outside `epochs`, as in `next(iter(loader))`, a pass must not use up the saved epoch.
        saved = self._saved if self.in_run else None
        source, passed = (saved["source"], saved.get("skip", 0)) if saved else (None, skip)
        self._source.begin(source, passed)
        self.position = saved["position"] if saved else skip
        if saved:
            self._saved, self.step = None, saved["step"]
            places.restore_random(saved, self.loader, self.peers.rank)
            if isinstance(self._source, Preloading) and self.peers.rank < len(saved["random"]):
                self._source.preloaded_from = saved["random"][self.peers.rank].get(
                    randomness.PRELOAD
                )
        # A save before a pass's first batch may be of a look, which then draws the same again.
        again = saved if self.position else None
        self._open = _OpenPass(self.step, self.position, again, self._trace())
        if self.passes == 1:
            self._before_first_step(resumed=bool(saved))
        if self._last_epoch is not None and (batches := length(self.loader)) is not None:
            left = (self._last_epoch - self.epoch) * batches - self.position
            self.session.progress.total_steps = self.step + max(left, 0)

    def _before_first_step(self, *, resumed: bool) -> None:
        streamed = isinstance(self.loader.dataset, IterableDataset)
        if self.peers.rank and not (resumed or streamed or self.converted):
            randomness.diverge(self.peers.rank, self.step)
        if not self.checkpointed:
            verdict.will_not_resume(
                self.session.progress, "the script does not call paceline.checkpoint with a folder"
            )

    def _begin_step(self, *, new_pass: bool) -> Any:
        request, self._request = self._request, Request.NONE
        if Request.STOP_REBALANCING in request:
            self._stats.divider.stop_rebalancing()
        for participant in self.participants:
            participant.before_step(request)
        self._gradients.before_step()
        self._stats.start_step(new_pass=new_pass)
        part = self.clock.load(self._source.take)
        self._stats.send(self.step + 1, part, self._own_request())
        self.current_step.draw()
        self.position += 1
        self._part = replace(part, batch=None)
        self._current.begin(part)
        self.session.clock = self._stats.clock
        for participant in self.participants:
            participant.after_draw(part.batch)
        return part.batch

    def _leave_pass(self) -> None:
        if (opened := self._open) is None or self._is_finalizing():
            return
        self.session.clock = None
        may_be_look = self._current.is_active and not self.session.void.cause
        if may_be_look and self._trace() == opened.trace:
            self.step, self.position = opened.step, opened.position
            self._saved = opened.saved or self._saved
            for participant in self.participants:
                participant.leave_look()
        else:
            self.epoch_trained = True
            for participant in self.participants:
                participant.leave_pass()
        self._open = None
        self._current.drop()
        self.session.progress.reach(self.step)
        self._source.end()

    def _trace(self) -> object:
        """A value that any backward pass or update changes."""
        tensors = [t for p in self.model.parameters() for t in (p, p.grad) if t is not None]
        versions = [(id(tensor), internals.version(tensor)) for tensor in tensors]
        return self._current.backward_passes, self._updates.count, versions

    def _own_request(self) -> Request:
        requests = (participant.request() for participant in self.participants)
        return functools.reduce(operator.or_, requests, Request.NONE)
