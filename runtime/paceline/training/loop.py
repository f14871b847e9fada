"""All that happens between two steps of the script's loop, while it asks for the next batch.

Whatever is collective here happens at a point that every rank reaches with the same counters.
"""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from paceline.balance.shares import Shares
from paceline.reporting.log import logger
from paceline.training import batch_norm, drift, randomness, sharded
from paceline.training.indexed import IndexedSource
from paceline.training.pace import Pace, Request
from paceline.training.peers import Peers
from paceline.training.source import Cut, DataSource, Part, Source, length
from paceline.training.stream import StreamSource
from paceline_core.contract import env

Weight = Callable[[Any], float | torch.Tensor]


class Keeper(Protocol):
    """What the loop needs from checkpoints."""

    def start(self) -> None: ...

    def request(self) -> Request: ...

    def between_steps(self, request: Request) -> None: ...

    def finish(self) -> None:
        """The last epoch has ended."""

    def leave(self) -> None:
        """The loop was left in any way, so perhaps not by all ranks."""


class Loop:
    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader[Any],
        pace: Pace,
        *,
        weight: Weight | None,
        least: int,
    ) -> None:
        self.model, self.loader, self.peers = model, loader, pace.peers
        self.keeper: Keeper | None = None
        self.step = 0
        self.epoch = 0
        self.position = 0
        """Batches handed out in this epoch."""
        self.last_epoch: int | None = None
        """Set while the script is inside `epochs`."""
        self._pace, self._weigh = pace, weight
        self._source = self.open_source(pace, least)
        self._drift = drift.DriftCheck(model, pace.peers)
        self._saved: dict[str, Any] | None = None
        self._request = Request.NONE
        self._steps_run = self._passes = 0
        self._trained = self._warned = False
        self._out_of_turn = True

    @property
    def shares(self) -> Shares:
        return self._pace.balancer.shares if self._pace.balancer else ()

    def open_source(self, pace: Pace, least: int) -> Source:
        """Collective. Where the batches come from. A subclass may have another kind."""
        source = open_source(self.loader, pace.peers, pace.cut, least=least)
        return sharded.supplied(self.model, source, self.gradient_weight, pace.clock)

    def epochs(self, count: int) -> Iterator[int]:
        self.last_epoch = count
        try:
            if self.keeper:
                self.keeper.start()
            while self.epoch < count:
                yield self.epoch
                self.epoch += 1
                self.position, self._saved = 0, None
            if self.keeper:
                self.keeper.finish()
        finally:
            self.last_epoch = None
            if self.keeper:
                self.keeper.leave()

    def batches(self) -> Iterator[Any]:
        self._begin_pass()
        this_pass = self._passes
        try:
            while self._start_step():
                yield self._hand_out(self._source.take())
                if this_pass != self._passes:
                    raise RuntimeError(
                        "a prepared loader runs one training pass at a time. To evaluate on it in "
                        "mid-epoch, loop over it under torch.no_grad()."
                    )
                self._end_step()
            self._end_pass()
        finally:
            # Also runs when a loop is left early, at a moment that the ranks need not share.
            if this_pass == self._passes:
                self._pace.progress.reach(self.step)
                self._source.end()

    def weight(self) -> float:
        """This rank's weight for the batch drawn last."""
        return self._pace.weight(by_samples=self._weigh is None)

    def gradient_weight(self) -> float:
        """The same, asked for by a backward pass."""
        if self._out_of_turn and not self._warned and self.peers.rank == 0:
            self._warned = True
            logger.warning(
                "a backward pass ran out of turn with the prepared loader. Gradients are weighted "
                "for the batch drawn last, so they are not exact if the script draws batches "
                "ahead or trains on other data. Skipping a batch on all ranks is fine."
            )
        self._trained = True
        return self.weight()

    def share_statistics(self) -> None:
        if self.peers.size > 1 and self.shares:
            batch_norm.share_statistics(self.model, src=self.shares.index(max(self.shares)))

    def capture(self, *, in_pass: bool) -> dict[str, Any]:
        """The place in the data. Collective; only rank 0's answer is complete."""
        generators = randomness.generators_of(self.loader)
        return {
            "step": self.step,
            "epoch": self.epoch,
            "position": self.position,
            "samples": length(self.loader.dataset),
            "random": self.peers.gather(randomness.capture(generators)),
            "source": self._source.state() if in_pass and self.peers.rank == 0 else None,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        samples = length(self.loader.dataset)
        if saved["source"] and saved["samples"] != samples:
            raise ValueError(
                f"it was taken in an epoch over {saved['samples']} samples, "
                f"and the data set now has {samples}"
            )
        self.step, self.epoch, self.position = saved["step"], saved["epoch"], saved["position"]
        self._restore_random(saved["random"])
        self._saved = saved if saved["source"] else None

    def _begin_pass(self) -> None:
        self._passes += 1
        self._out_of_turn = False
        self._request |= self._pace.receive()
        # Outside `epochs`, as in `next(iter(loader))`, a pass must not use up the saved epoch.
        saved = self._saved if self.last_epoch is not None else None
        self._source.begin(saved["source"] if saved else None)
        self.position = saved["position"] if saved else 0
        if saved:
            self._saved, self.step = None, saved["step"]
            self._restore_random(saved["random"])
        self._pace.memory.before_pass()
        if self._steps_run == 0:
            self._before_first_step(resumed=bool(saved))
        if self.last_epoch is not None and (batches := length(self.loader)) is not None:
            left = (self.last_epoch - self.epoch) * batches - self.position
            self._pace.progress.total_steps = self.step + max(left, 0)

    def _before_first_step(self, *, resumed: bool) -> None:
        self._pace.memory.before_training()
        streamed = isinstance(self.loader.dataset, IterableDataset)
        if self.peers.rank and not resumed and not streamed:
            randomness.diverge(self.peers.rank, self.step)
        if os.environ.get(env.CHECKPOINT_DIR) and not self.keeper and self.peers.rank == 0:
            logger.warning(
                "this job has a checkpoint folder, but the script does not call "
                "paceline.checkpoint. Unless it saves for itself, a restart begins from nothing."
            )

    def _start_step(self) -> bool:
        if not self._source.has_next():
            return False
        if self.keeper and self.last_epoch is not None:
            request, self._request = self._request, Request.NONE
            self.keeper.between_steps(request)
        self._pace.start_step()
        return True

    def _hand_out(self, part: Part) -> Any:
        weight = float(part.shares[self.peers.rank])
        if self._weigh and weight:
            weight = float(self._weigh(part.batch))
            if not 0 <= weight < math.inf:
                raise ValueError(f"weight(batch) must be finite and not negative, but is {weight}")
        self.step += 1
        self.position += 1
        self._steps_run += 1
        self._trained = False
        self._pace.send(self.step, part.shares, weight, self._own_request())
        return part.batch

    def _end_step(self) -> None:
        self._out_of_turn |= not self._trained
        self._pace.finish_step()
        self._pace.progress.reach(self.step)
        self._request |= self._pace.receive()
        self._drift.after_step(self._steps_run, self.step)

    def _end_pass(self) -> None:
        """Count the last step in the metrics, and leave one model for the script to evaluate."""
        self._out_of_turn = True
        self._pace.send(self.step, (), 0.0, self._own_request())
        self._request |= self._pace.receive()
        self._drift.conclude()
        self.share_statistics()

    def _own_request(self) -> Request:
        return self.keeper.request() if self.keeper else Request.NONE

    def _restore_random(self, states: list[randomness.State]) -> None:
        if self.peers.rank < len(states):
            randomness.restore(states[self.peers.rank], randomness.generators_of(self.loader))
        else:
            randomness.diverge(self.peers.rank, self.step)


def open_source(loader: DataLoader[Any], peers: Peers, cut: Cut, *, least: int) -> DataSource:
    kind = StreamSource if isinstance(loader.dataset, IterableDataset) else IndexedSource
    return kind(loader, peers, cut, least=least)
