"""One optimiser step of a Hugging Face Trainer, on a share that comes in pieces.

The ranks' gradients are averaged as under DDP, so it is each piece's loss that gets its weight. A
loss that the Trainer has divided by all ranks' tokens needs none.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.guards.terms import nodes_of
from paceline.job.peers import Gathering
from paceline.reporting.process import report
from paceline.sampling.deal import Pieces
from paceline.trainers.stand_in import replaced
from paceline.training.converted import ConvertedBatch

_IGNORED = -100
_LABELS = "labels", "shift_labels"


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
    def __init__(self, trainer: Any, current: ConvertedBatch) -> None:
        self._trainer, self._current, self._peers = trainer, current, current.stats.peers
        self._training_step: Callable[..., Tensor] = trainer.training_step
        self._backward: Callable[..., None] = trainer.accelerator.backward
        self._divided_by_tokens: bool | None = None
        """Whether the loss uses the count that the Trainer gives it. The first one shows."""
        self._passes = 1
        current.scaled = True

    def batch_samples(self, pieces: Pieces, passes: int, device: Any) -> tuple[list[Inputs], Any]:
        """Collective. The Trainer counts its passes, so it gets as many. The last holds all."""
        self._passes = passes
        pairs = zip(pieces.batches, pieces.samples, strict=True)
        counted = [batch if samples else _without_labels(batch) for batch, samples in pairs]
        tokens = self._trainer._get_num_items_in_batch(counted, device)
        return [Inputs(pieces, empty=number < passes - 1) for number in range(passes)], tokens

    def training_step(self, model: Any, inputs: Inputs, tokens: Any = None) -> Tensor:
        total = torch.zeros((), device=self._trainer.args.device)
        if inputs.empty:
            return total
        pieces, accelerator = inputs.pieces, self._trainer.accelerator
        everyones = self._peers.start_gather([sum(pieces.samples)])
        # A piece of one sample is a micro-batch of the stock run, whatever the loss does with it.
        checks = self._divided_by_tokens is False and self._trainer.args.train_batch_size > 1
        for number, batch in enumerate(pieces.batches):
            piece = _Piece(pieces.samples[number], tokens, everyones, checks and not number)
            if self._divided_by_tokens is None and isinstance(tokens, Tensor):
                piece.tokens = tokens.float().detach().requires_grad_()
            # FSDP would hold whole gradients back, for which there may be no room.
            exchanges = number == len(pieces.batches) - 1 or accelerator.is_fsdp2
            with (
                contextlib.nullcontext() if exchanges else accelerator.no_sync(model),
                replaced(accelerator, backward=self._scaling(piece)),
            ):
                loss = self._train_on(model, batch, piece)
            if piece.scale is None:
                self._current.rebalancing.disable(
                    "training_step does not call accelerator.backward"
                )
            if piece.scale != 0:
                total = total + loss.detach() * (piece.scale or 1)
        if share := sum(pieces.samples):
            report(loss=total * (sum(self._current.shares) / self._peers.size / share))
        if not self._current.is_stock:  # The Trainer ends with rank 0's sum alone as `train_loss`.
            total = total / self._peers.size
            dist.all_reduce(total)
        return total

    def _train_on(self, model: Any, batch: Any, piece: "_Piece") -> Tensor:
        if piece.is_checked:
            self._current.loss.begin(batch, piece.samples)
        try:
            return self._training_step(model, batch, piece.tokens)
        finally:
            self._current.loss.end()

    def _scaling(self, piece: "_Piece") -> Callable[..., None]:
        def backward(loss: Tensor, **options: Any) -> None:
            if first := self._divided_by_tokens is None:
                # Many models accept the count, and take their own mean all the same.
                used = any(getattr(n, "variable", self) is piece.tokens for n in nodes_of(loss))
                self._divided_by_tokens = any(self._peers.gather(used))
                loss.retain_grad()
            if piece.is_checked:
                self._current.loss.look(loss, self._passes)
            piece.scale = self._scale(piece)
            self._backward(loss if piece.scale == 1 else loss * piece.scale, **options)
            if first and self._divided_by_tokens:
                self._check_division(loss, piece.tokens)

        return backward

    def _scale(self, piece: "_Piece") -> float:
        current = self._current
        if not piece.samples:
            return 0.0
        if self._divided_by_tokens or current.loss.is_sum or current.is_stock:
            return 1.0
        with current.stats.clock.pause():
            samples = piece.everyones().sum()
        return float(piece.samples / samples * self._peers.size * self._passes)

    def _check_division(self, loss: Tensor, tokens: Tensor) -> None:
        """Collective, after backward. The count of all ranks must divide all of the loss."""
        slope = 0 if tokens.grad is None or loss.grad is None else tokens.grad / loss.grad
        tolerance = max(4 * torch.finfo(loss.dtype).eps, 1e-5)
        rest = abs((slope * tokens + loss).item()) > tolerance * abs(loss.item())
        if any(self._peers.gather(rest)):
            self._current.rebalancing.disable(
                "the loss has a term for each pass, such as a router's loss"
            )
        if not self._trainer.args.average_tokens_across_devices:
            self._current.rebalancing.disable("average_tokens_across_devices is off")


@dataclass
class _Piece:
    samples: int
    tokens: Any
    everyones: Gathering
    """Each rank's samples in this step."""
    is_checked: bool
    scale: float | None = None


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    labels = [name for name in _LABELS if isinstance(batch.get(name), Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED) for name in labels}}
