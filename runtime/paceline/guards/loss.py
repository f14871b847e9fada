"""Checking that a converted script's loss means the same under uneven shares.

DDP averages the ranks' losses, whatever they are. Weighing ranks by their samples gives that result
for a mean over samples, and weighing them alike gives it for a sum. Nothing gives it for the rest,
so the shares stay even unless the loss is seen to be one of the two.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.compat import internals
from paceline.guards.rebalancing import Rebalancing
from paceline.guards.rows import Numbers, RowTracer
from paceline.guards.terms import Kind, Term, kinds, terms_of
from paceline.job.seams import DrawnBatch, Request, StepParticipant
from paceline.job.session import Session

_FIRST_LOOKS = 3
"""Later ones come at doubling intervals, since a term of the loss may start late."""

_DECLARE = (
    "If it is a mean over samples, tokens or class weights, give Paceline their count as `weight`: "
    "the gradient is then that of the whole batch."
)


class _Sight(NamedTuple):
    """What one rank saw of one loss."""

    samples: int
    doubt: str | None
    terms: list[Term]
    numbers: Numbers


class LossGuard(StepParticipant):
    def __init__(
        self, session: Session, batch: DrawnBatch, rebalancing: Rebalancing, *, follow_speed: bool
    ) -> None:
        self._session, self._peers, self._batch, self._rebalancing = (
            session,
            session.peers,
            batch,
            rebalancing,
        )
        self.is_sum = self.watches_script = False
        self._follow_speed = follow_speed
        self._held = self._kind_is_known = self._has_moved = False
        self._tracer: RowTracer | None = None
        self._samples = self._losses = self._steps = self._step = self._checked_step = 0
        self._at_even: dict[int, list[_Sight]] = {}

    def watch_backward(self) -> None:
        """From now on it looks at whatever the script calls `backward` on."""
        self.watches_script = True
        self._session.part(_Backwards).guards.add(self)

    def before_step(self, request: Request) -> None:
        self._held |= Request.STOP_REBALANCING in request

    def after_step(self, step: int) -> None:
        self._step = step

    def begin(self, batch: Any, samples: int) -> None:
        """A step's first forward pass is to come. All ranks trace it, or none."""
        self._losses, self._samples, number = 0, samples, self._steps + 1
        due = number <= _FIRST_LOOKS or number.bit_count() == 1
        if self._is_even:
            due &= self._follow_speed
        else:
            due |= not self._kind_is_known
        if due and not self._held:
            self._tracer = RowTracer(batch, samples)
            self._tracer.start()

    def end(self, *, trained: bool = False) -> None:
        if self._stop_tracing() and trained:
            self._hold("Paceline did not see the loss on which backward was called")

    def look(self, loss: object, passes: int = 1) -> None:
        """Collective, in a step that is traced. The loss's scale may follow the step's `passes`."""
        if not self._batch.is_active:
            return
        self._losses += 1
        if self._losses > 1:
            self._hold("a batch has several backward passes, and Paceline follows only the first")
            return
        self._steps += 1
        if tracer := self._stop_tracing():
            sights = self._peers.gather(self._sight(tracer, loss))
            self._judge([sight for sight in sights if sight.samples], passes)
        self._has_moved |= not self._is_even

    @property
    def _is_even(self) -> bool:
        return self._batch.is_stock or len(set(self._batch.shares)) == 1

    def _stop_tracing(self) -> RowTracer | None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop()
        return tracer

    def _sight(self, tracer: RowTracer, loss: object) -> _Sight:
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            return _Sight(self._samples, "it is not a single number", [], [])
        terms = terms_of(loss)
        doubt = tracer.doubt(loss)
        if not terms:
            doubt = "torch.compile or a custom autograd function hides how it is computed"
        return _Sight(self._samples, doubt, terms, tracer.numbers)

    def _judge(self, sights: list[_Sight], passes: int) -> None:
        if doubt := next((sight.doubt for sight in sights if sight.doubt), None):
            self._hold(f"the loss is not known to be a mean or a sum over samples: {doubt}")
            return
        if self._is_even:
            self._at_even[passes] = sights[:1]
        elif len({sight.samples for sight in sights}) == 1:
            # Pieces of one size cannot tell a mean from a sum.
            sights += self._at_even.get(passes, [])
        found = kinds([(sight.samples, sight.terms) for sight in sights])
        if _numbers_differ([sight.numbers for sight in sights]):
            found.add(Kind.OTHER)
        if found in (set(), {Kind.MEAN}, {Kind.SUM}):
            self.is_sum = Kind.SUM in found if found else self.is_sum
            self._kind_is_known |= bool(found)
            self._checked_step = self._step + 1
        elif self._is_even or self._has_moved:
            self._hold("the loss is not a plain mean over each rank's samples")
        else:
            fault = "adds a sum over samples to a mean"
            if Kind.OTHER in found:
                fault = "is neither a mean nor a sum over samples"
            raise RuntimeError(
                f"the loss {fault}, so uneven shares would change it. Divide each total by the "
                "length of the batch in hand, or pass balance=False."
            )

    def _hold(self, reason: str) -> None:
        if not self._follow_speed and self._is_even:
            return
        remedies = [_DECLARE] if self.watches_script else []
        if self._has_moved or not self._is_even:
            first = self._checked_step + 1
            remedies.append(f"From step {first}, the result may differ from that of even shares.")
        self._rebalancing.disable(reason, " ".join(remedies))


def _numbers_differ(ranks: Sequence[Numbers]) -> bool:
    """Whether the same operators got other numbers, such as the batch's length or its mean."""
    operators = {tuple(name for name, _ in numbers) for numbers in ranks}
    return len(operators) == 1 and len({repr(numbers) for numbers in ranks}) > 1


class _Backwards:
    """A part of the session. Nothing but the call itself knows which tensor is the loss."""

    def __init__(self, session: Session) -> None:
        self.guards: weakref.WeakSet[LossGuard] = weakref.WeakSet()
        self._plain = plain = torch.autograd.backward

        @functools.wraps(plain)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not internals.in_backward():
                for guard in self.guards:
                    guard.look(tensors)
            plain(tensors, *args, **kwargs)

        torch.autograd.backward = torch.compiler.disable(backward, recursive=False)

    def close(self) -> None:
        torch.autograd.backward = self._plain
