"""Stopping a script whose loss is declared a mean over samples, but compares them.

Each rank would compare only its own share. Such a loss has a second derivative that joins two
samples' outputs, which a mean has not. That shows the weakest term, but none that is detached.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.common.nested import tensors_in
from paceline.guards.losses import Losses
from paceline.job.seams import DrawnBatch, Request, StepParticipant
from paceline.job.session import Session

if TYPE_CHECKING:  # Importing it loads torch.compile, which takes seconds.
    from paceline.gradients.replica import Replica
    from paceline.sharding.strategy import OwnedModel

_MOST_VALUES = 1 << 24
"""In one output. The check holds several copies of it."""


class CouplingGuard(StepParticipant):
    """Looks at the losses of steps 1, 2, 4, 8 and so on, since a term may start late."""

    def __init__(self, batch: DrawnBatch, session: Session) -> None:
        self._batch, self._peers, self._losses = batch, session.peers, session.part(Losses)
        self.replicas: list[Replica | OwnedModel] = []
        self.fence: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        """Around a check, which only some ranks may make."""
        self._outputs: list[Tensor] = []
        self._steps = self._checked_at = 0

    def before_step(self, request: Request) -> None:
        self._steps += 1
        # A share of one sample shows nothing, so each check has a second chance.
        again = (self._steps - 1).bit_count() == 1 and self._checked_at < self._steps - 1
        is_due = again or self._steps.bit_count() == 1
        for replica in self.replicas if is_due else ():
            replica.watchers.append(self)

    def before_forward(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def after_forward(self, inputs: Any, output: Any) -> None:
        self._outputs += (t for t in tensors_in(output) if t.requires_grad and t.ndim)
        if self._batch.is_active:
            self._losses.listen(self._check)

    def before_update(self, optimiser: Optimizer) -> None:
        self._stop_watching()

    def between_steps(self) -> None:
        self._stop_watching()
        for replica in self.replicas:
            replica.watchers = [watcher for watcher in replica.watchers if watcher is not self]

    leave_pass = between_steps

    def _check(self, loss: Tensor) -> None:
        outputs, self._outputs = self._outputs, []
        samples = self._batch.shares[self._peers.rank]
        if not samples == self._batch.at_once > 1:
            return
        since = f" It did not in step {self._checked_at}." if self._checked_at else ""
        self._checked_at = self._steps
        with self.fence():
            joins = joins_samples(loss, outputs, samples)
        if joins:
            refuse(f"compares the samples of a batch, or is a function of their mean.{since}")

    def _stop_watching(self) -> None:
        self._outputs = []
        self._losses.forget(self._check)


def refuse(fault: str) -> NoReturn:
    raise RuntimeError(
        f"each rank has only its share of a batch, but the loss {fault} Use a mean of one term "
        "for each sample, or pass its divisor as weight. Or wrap the model in DDP, give the loader "
        "a DistributedSampler and pass no weight: each rank then keeps a whole batch. A script "
        "that gathers all ranks' outputs itself passes balance=False."
    )


def joins_samples(loss: Tensor, outputs: list[Tensor], samples: int) -> bool:
    """An output may have several rows for each sample, in any order."""
    rowed = [
        output
        for output in outputs
        if not len(output) % samples and samples not in output.shape[1:]
        if 0 < output.numel() <= _MOST_VALUES and output.is_floating_point()
    ]
    if not rowed or loss.numel() != 1:
        return False
    generator = torch.Generator(rowed[0].device).manual_seed(0)
    try:
        slopes = torch.autograd.grad(loss, rowed, create_graph=True, allow_unused=True)
        ends = [slope[0] for slope in slopes if slope is not None and slope.requires_grad]
        if not ends:
            return False
        mixes = [torch.empty_like(end).normal_(generator=generator) for end in ends]
        curves = torch.autograd.grad(ends, rowed, mixes, retain_graph=True, allow_unused=True)
    except RuntimeError:  # Not every operator has a second derivative.
        return False
    touched = (
        curve.nan_to_num().reshape(len(curve), -1).any(1) for curve in curves if curve is not None
    )
    return any(int(rows.sum()) > len(rows) // samples for rows in touched)
