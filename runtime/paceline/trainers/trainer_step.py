"""One optimiser step of a Hugging Face Trainer, whose micro-batches may run on any rank.

Each is the stock run's own, so only their sum over the ranks has to be kept. They are dealt by
speed if they call no peer and leave nothing in the model. Otherwise each rank runs equally many,
and lends rows.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.common.attributes import replaced
from paceline.common.nested import tensors_in
from paceline.compat import internals
from paceline.job.waiting import OwnCollectives
from paceline.reporting import verdict
from paceline.reporting.process import report
from paceline.sampling.deal import Pieces
from paceline.trainers.run import Run

_IGNORED = -100
_LABELS = "labels", "shift_labels"
_WATCHED_STEP = 2
"""In the first, a model may fill its caches."""


class Inputs(Mapping[str, Tensor]):
    """Stands where the Trainer expects one batch. It only counts the values in it."""

    def __init__(self, pieces: Pieces, *, empty: bool) -> None:
        self.pieces, self.empty = pieces, empty

    def __getitem__(self, name: str) -> Tensor:
        pairs = zip(self.pieces.batches, self.pieces.samples, strict=True)
        found = [
            batch[name].reshape(-1)[: None if n and not self.empty else 0] for batch, n in pairs
        ]
        return torch.cat(found)

    def __iter__(self) -> Iterator[str]:
        first = self.pieces.batches[0]
        return (name for name in first if isinstance(first[name], Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in [*self]


class Stepper:
    def __init__(self, trainer: Any, run: Run, piece: int, *, may_deal: bool) -> None:
        assert run.parts is not None
        self._trainer, self._run, self._parts, self._piece = trainer, run, run.parts, piece
        self._training_step: Callable[..., Tensor] = trainer.training_step
        self._backward: Callable[..., None] = trainer.accelerator.backward
        self._may_deal, self._steps, self._passes = may_deal, 0, 1
        self._state: object = None
        self._thread: int | None = None
        """The one that is in a micro-batch."""
        self._losses: list[Tensor] = []
        self._watches = may_deal and run.peers.size > 1
        if self._watches:
            run.session.part(OwnCollectives).listen(self._on_collective)
        else:
            self._parts.lend()

    def batch_samples(self, pieces: Pieces, passes: int, device: Any) -> tuple[list[Any], Any]:
        """Collective. The Trainer counts its passes, so it gets as many. The last holds all."""
        self._passes, self._steps = passes, self._steps + 1
        if self._steps == _WATCHED_STEP and self._watches:
            self._state = _state_of(self._trainer.model)
        pairs = zip(pieces.batches, pieces.samples, strict=True)
        counted = [batch if samples else _without_labels(batch) for batch, samples in pairs]
        tokens = self._trainer._get_num_items_in_batch(counted, device)
        if self._parts.current.is_stock and all(pieces.samples):
            return pieces.batches, tokens
        return [Inputs(pieces, empty=number < passes - 1) for number in range(passes)], tokens

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(inputs, Inputs):
            self._losses.append(loss := self._train_on(model, inputs, *args, **kwargs))
            return loss
        if inputs.empty:
            return torch.zeros((), device=self._trainer.args.device)
        return self._own_part(self._train_on_all(model, inputs.pieces, *args, **kwargs))

    def end_step(self) -> None:
        """Collective."""
        if self._losses:
            report(loss=sum(self._losses))
            self._losses.clear()
        peers = self._run.peers
        state, self._state = self._state, None
        if not state:
            return
        self._may_deal = all(
            peers.gather(self._may_deal and state == _state_of(self._trainer.model))
        )
        if self._may_deal:
            self._parts.divider.follow_speed()
            way = "whole micro-batches are dealt to the ranks by speed, each as in the stock run"
            verdict.moves(self._run.session.progress, way)
        else:
            self._parts.lend()

    def _train_on(self, model: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._thread = threading.get_ident()
        try:
            return self._training_step(model, batch, *args, **kwargs).detach()
        finally:
            self._thread = None

    def _train_on_all(self, model: Any, pieces: Pieces, *args: Any, **kwargs: Any) -> list[Tensor]:
        """A run that was resized keeps its first number of ranks, in the Trainer's eyes too."""
        accelerator, size, losses = self._trainer.accelerator, self._run.peers.size, []
        ranks = sum(self._counts()) / self._passes
        for number, (batch, samples) in enumerate(zip(pieces.batches, pieces.samples, strict=True)):
            # FSDP would hold whole gradients back, for which there may be no room.
            exchanges = number == len(pieces.batches) - 1 or accelerator.is_fsdp2
            with (
                contextlib.nullcontext() if exchanges else accelerator.no_sync(model),
                replaced(accelerator, backward=self._scaled(size / ranks if samples else 0)),
                replaced(accelerator.state, num_processes=round(ranks) or 1),
            ):
                loss = self._train_on(model, batch, *args, **kwargs)
            losses += [loss] if samples else []
        if losses:
            self._losses.append(sum(losses) * (self._passes / len(losses)))  # type: ignore[arg-type]
        return losses

    def _scaled(self, factor: float) -> Callable[..., None]:
        return lambda loss, **options: self._backward(loss * factor, **options)

    def _counts(self) -> list[int]:
        """Each rank's micro-batches in this step."""
        return [-(-share // self._piece) for share in self._parts.current.shares]

    def _own_part(self, losses: list[Tensor]) -> Tensor:
        """Collective. What this rank would have summed, which the Trainer logs."""
        peers, counts = self._run.peers, self._counts()
        sums = torch.zeros(peers.size, device=self._trainer.args.device)
        for place, loss in enumerate(losses, start=sum(counts[: peers.rank])):
            sums[place * peers.size // sum(counts)] += loss
        if peers.size > 1:
            dist.all_reduce(sums)
        return sums[peers.rank] * (self._passes * peers.size / sum(counts))

    def _on_collective(self, group: object) -> None:
        # Backward may run in another thread, and there Paceline's own groups carry the gradients.
        in_backward, here = internals.in_backward(), threading.get_ident()
        is_own = group is dist.group.WORLD if in_backward else self._thread == here
        if not (self._thread and is_own and self._may_deal):
            return
        if self._steps <= _WATCHED_STEP:
            self._may_deal = False
        elif len(set(self._counts())) > 1:
            raise RuntimeError(
                "a micro-batch has begun to call the other ranks, which now run different numbers "
                "of them. Make that call in every step, or in none."
            )


def _state_of(model: nn.Module) -> object:
    """A value that changes if a forward pass leaves anything in the model."""
    held = [v for m in model.modules() for n, v in vars(m).items() if n != "_parameters"]
    numbers = [value for value in held if type(value) in (int, float)]
    return numbers, [(t.untyped_storage(), internals.version(t)) for t in tensors_in(held)]


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    labels = [name for name in _LABELS if isinstance(batch.get(name), Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED) for name in labels}}
