"""Telling a look at the loader, as in `next(iter(loader))`, from a pass that trained."""

from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.compat import internals
from paceline.job.session import Session


class _Updates:
    """Counts the steps of all optimisers. A fused one leaves no other trace."""

    def __init__(self, session: Session) -> None:
        self.count = 0
        self.close = register_optimizer_step_post_hook(self._note).remove

    def _note(self, *_: Any) -> None:
        self.count += 1


def updates_in(session: Session) -> int:
    return session.part(_Updates).count


def trace_of_training(model: nn.Module, session: Session) -> object:
    """A value that any backward pass or update changes."""
    tensors = [t for p in model.parameters() for t in (p, p.grad) if t is not None]
    return updates_in(session), [(id(tensor), internals.version(tensor)) for tensor in tensors]
