"""Telling whose samples a piece's loss is from.

The Trainer logs the ranks' mean. But for the steps after its last log, each rank's final
`train_loss` is that of its own stock samples.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.common.attributes import replaced


class Attribution:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._seen: list[Tensor] = []
        self._shows_rows = False

    @property
    def needs_owners_apart(self) -> bool:
        """Whether no piece of this step may hold several ranks' samples."""
        return self._is_unlogged() and not self._shows_rows

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around one piece. Most losses are one cross-entropy, which can show each row's part."""
        plain: Any = F.cross_entropy
        self._seen = []

        def cross_entropy(input: Tensor, target: Tensor, *more: Any, **options: Any) -> Any:
            if not more:
                terms = plain(input, target, **options | {"reduction": "none"})
                self._seen.append(terms.detach())
                if options.get("reduction") == "sum":
                    return terms.sum()
            return plain(input, target, *more, **options)

        watches = self._is_unlogged() and not self._trainer.args.torch_compile
        with replaced(F, cross_entropy=cross_entropy) if watches else contextlib.nullcontext():
            yield

    def add(self, losses: Tensor, loss: Tensor, owners: Sequence[int]) -> None:
        """Add the last piece's loss to those of the ranks from which its rows came."""
        rows = len(owners)
        self._shows_rows = len(self._seen) == 1 and not self._seen[0].numel() % rows
        parts = torch.full((rows,), 1 / rows, device=losses.device)
        if self._shows_rows:
            sums = self._seen[0].reshape(rows, -1).sum(1).to(losses)
            parts = (sums / sums.sum()).where(sums.sum() > 0, parts)
        losses.index_add_(0, torch.tensor(owners).to(losses.device), parts * loss.to(losses))

    def _is_unlogged(self) -> bool:
        strategy, state = self._trainer.args.logging_strategy, self._trainer.state
        if strategy != "steps":
            return bool(strategy == "no")
        return bool(state.global_step >= state.max_steps - state.max_steps % state.logging_steps)
