"""The statistics of the whole batch, for the BatchNorms of a script of one process."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline.compat import internals
from paceline.gradients import batch_norm
from paceline.gradients.attached import attach
from paceline.hardware.clock import Clock
from paceline.job.seams import DrawnBatch, StepParticipant
from paceline.job.session import Session

_STEPS_IN_DOUBT = 3
_SECONDS_TO_MEET = 120.0
_REMEDY = f"For each share's own statistics, set {batch_norm.LOCAL}."


class WholeBatchNorm(StepParticipant):
    """All ranks meet in each such layer, whenever it trains."""

    def __init__(self, model: nn.Module, session: Session, batch: DrawnBatch, clock: Clock) -> None:
        self._peers, self._void, self._batch, self._clock = (
            session.peers,
            session.void,
            batch,
            clock,
        )
        self._steps = 0
        for layer in model.modules():
            if isinstance(layer, internals.BatchNorm):
                attach(layer, "forward", torch.compiler.disable(self._around(layer, layer.forward)))

    def after_step(self, step: int) -> None:
        self._steps += 1

    def _around(self, layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            # A reentrant checkpoint runs its first pass without gradients, inside a function.
            learns = torch.is_grad_enabled() or internals.in_autograd_function()
            if not (self._batch.is_active and layer.training and learns):
                return forward(x, *args, **kwargs)
            with batch_norm.across_ranks([batch_norm.Span(len(x), self._add_up, is_own=True)]):
                return forward(x, *args, **kwargs)

        return call

    def _add_up(self, row: Tensor, *, in_backward: bool) -> Callable[[], Tensor]:
        """A rank's gradients are weighted only as they are exchanged, but count here already."""
        has_samples = bool(self._batch.shares[self._peers.rank])
        weight = self._batch.weight() if in_backward else float(has_samples)
        if has_samples and not weight:
            raise RuntimeError(f"a share of weight zero has a part in a BatchNorm. {_REMEDY}")
        total = row * weight if weight else torch.zeros_like(row)
        with self._clock.pause(), self._void.absorbing():
            work = dist.all_reduce(total, async_op=True)
            if self._steps < _STEPS_IN_DOUBT:
                _await_all(work)
            work.wait()
        if self._void.cause:
            return lambda: row
        return functools.partial(total.div, weight if in_backward and weight else 1)


def _await_all(work: dist.Work) -> None:
    deadline = time.monotonic() + _SECONDS_TO_MEET
    while not work.is_completed():
        if time.monotonic() > deadline:
            raise RuntimeError(
                "only some ranks have come to a BatchNorm, which needs the whole batch at once. "
                f"Call it equally often on all. {_REMEDY}"
            )
        time.sleep(0.001)
