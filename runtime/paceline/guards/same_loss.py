"""Finding out whether a script's loss would change with the number of ranks.

A resize gives each rank other samples than the script did. Only a mean over samples is then kept.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.compat import operators
from paceline.compat.internals import BatchNorm
from paceline.gradients import batch_norm
from paceline.guards.losses import Losses
from paceline.guards.mean_loss import NoMeanError, UnreadableError, term_sizes
from paceline.job.seams import DrawnBatch, Request, StepParticipant
from paceline.job.session import Session


class SameLoss(StepParticipant):
    """Looks at the loss in steps 1, 2, 4, 8 and so on, since a term may start late."""

    def __init__(
        self, model: nn.Module, batch: DrawnBatch, session: Session, tell: Callable[[str], None]
    ) -> None:
        """`tell` is given the first reason why it would."""
        self._model, self._batch, self._losses = model, batch, session.part(Losses)
        self._tell: Callable[[str], None] | None = tell
        self.keeps_batches = False
        """Whether each forward pass has the same samples at any size, as under the Trainer."""
        self.tokens: Tensor | int | None = None
        """What a trainer has counted in all ranks' batches, for the loss to divide by."""
        self._sizes: list[int] | None = None
        self._steps = self._checked_at = 0

    def keep_size(self, reason: str) -> None:
        if self._tell:
            self._tell(reason)
            self._tell = None

    def note_fault(self, fault: str) -> None:
        self.keep_size(f"its loss {fault}")

    def before_step(self, request: Request) -> None:
        self._steps += 1
        is_due = self._checked_at.bit_length() < self._steps.bit_length()
        if is_due and self._tell:
            self._losses.listen(self._check)

    def before_update(self, optimiser: Optimizer) -> None:
        self.between_steps()

    def between_steps(self) -> None:
        self._losses.forget(self._check)

    leave_pass = between_steps

    def _check(self, loss: Tensor) -> None:
        if not (self._batch.at_once and loss.grad_fn):
            return
        self._checked_at = self._steps
        if batch_norm.is_exact() and any(map(_normalises, self._model.modules())):
            self.keep_size("BatchNorm takes its statistics from each rank's batch")
        elif not self.keeps_batches and (fault := self._fault(loss)):
            self.note_fault(fault)

    def _fault(self, loss: Tensor) -> str | None:
        before, tokens = self._sizes, None if self.tokens is None else float(self.tokens)
        try:
            with operators.unwatched():
                self._sizes = term_sizes(loss, self._batch.at_once, tokens)
        except UnreadableError as error:  # Once rows are lent, Paceline's own code joins them.
            return str(error) if before is None else None
        except NoMeanError as error:
            return str(error)
        if before and len(before) == len(self._sizes) and before != self._sizes:
            return "is a mean over values whose number differs from batch to batch"
        return None


def _normalises(module: nn.Module) -> bool:
    is_local = isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
    return is_local and module.training
