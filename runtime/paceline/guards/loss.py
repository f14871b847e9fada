"""Checking that a converted script's loss means the same under uneven shares.

DDP averages the ranks' losses, whatever they are. Weighing ranks by their samples gives that result
for a mean over samples, and weighing them alike gives it for a sum. Nothing gives it for the rest.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from paceline import _compat
from paceline.guards.holds import Holds
from paceline.guards.terms import Kind, kinds, terms_of
from paceline.seams import BatchInHand, StepParticipant
from paceline.session import Session

_LOOKS = 3
"""At even shares, and as many again at uneven ones."""


class LossGuard(StepParticipant):
    def __init__(self, session: Session, batch: BatchInHand, holds: Holds) -> None:
        self._session, self._peers, self._batch, self._holds = session, session.peers, batch, holds
        self.is_sum = False
        self._looks = {True: 0, False: 0}
        self._looked = False

    def watch_backward(self) -> None:
        """From now on it looks at whatever the script calls `backward` on."""
        self._session.part(_Backwards).guards.add(self)

    def after_step(self, step: int) -> None:
        self._looked = False

    def look(self, loss: object, weight: float | None = None) -> None:
        """Collective for a step's first loss, which is taken to be a mean over `weight`."""
        batch = self._batch
        even = batch.is_stock or len(set(batch.shares)) == 1
        if self._looked or self._holds.asked or not batch.in_hand or self._looks[even] == _LOOKS:
            return
        self._looked = True
        self._looks[even] += 1
        own = terms_of(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else []
        weight = batch.shares[self._peers.rank] if weight is None else weight
        ranks = self._peers.gather((weight, own))
        if all(any(term.compares_samples for term in terms) for _, terms in ranks):
            self._holds.ask("the loss compares the samples of a rank's batch with each other")
        else:
            self._judge(kinds(ranks), even=even)

    def _judge(self, found: set[Kind], *, even: bool) -> None:
        if found == {Kind.SUM}:
            self.is_sum = True
        elif Kind.SUM in found and not even:
            raise RuntimeError(
                "the loss adds a sum over samples to a mean, so uneven shares would change it. "
                "Divide the sum by the length of the batch in hand, or pass balance=False."
            )
        elif found - {Kind.MEAN}:
            self._holds.ask(
                "the loss is not a plain mean over each rank's samples",
                "If it is a mean over tokens or class weights, give Paceline their count as "
                "`weight`: the gradient is then that of the whole batch.",
            )


class _Backwards:
    """A part of the session. Nothing but the call itself knows which tensor is the loss."""

    def __init__(self, session: Session) -> None:
        self.guards: weakref.WeakSet[LossGuard] = weakref.WeakSet()
        self._plain = plain = torch.autograd.backward

        @functools.wraps(plain)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not _compat.in_backward():
                for guard in self.guards:
                    guard.look(tensors)
            plain(tensors, *args, **kwargs)

        torch.autograd.backward = torch.compiler.disable(backward, recursive=False)

    def close(self) -> None:
        torch.autograd.backward = self._plain
