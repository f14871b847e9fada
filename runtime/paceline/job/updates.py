"""The two moments around an optimiser's update, and who is told of them."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline.job.seams import StepParticipant
from paceline.job.session import Session

StepHook = Callable[[Optimizer, Any, Any], tuple[Any, Any] | None]


class Participants(list[StepParticipant]):
    """A loop's participants, in the order in which they are called."""


class Updates:
    """A part of the session: its one pair of hooks on all optimisers."""

    def __init__(self, session: Session) -> None:
        self.count = 0
        """Of all optimisers' steps. A fused one leaves no other trace."""
        self._loops: list[weakref.ref[Participants]] = []
        self._void = session.void
        self._hidden: dict[Optimizer, dict[torch.Tensor, torch.Tensor | None]] = {}
        self._hooks = (
            register_optimizer_step_pre_hook(before_update(self._before)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        )

    def tell(self, participants: Participants) -> None:
        """After those of earlier loops, and for as long as their own lives."""
        self._loops = [loop for loop in self._loops if loop() is not None]
        self._loops.append(weakref.ref(participants))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, optimiser: Optimizer) -> None:
        if not self._void.cause:
            with self._void.absorbing():
                for participant in self._participants():
                    participant.before_update(optimiser)
        if self._void.cause:  # An optimiser leaves alone what has no gradient.
            hidden = self._hidden.setdefault(optimiser, {})
            for parameter in (p for group in optimiser.param_groups for p in group["params"]):
                hidden[parameter], parameter.grad = parameter.grad, None

    def _after(self, optimiser: Optimizer, *_: Any) -> None:
        if self._void.cause:
            for parameter, gradient in self._hidden.pop(optimiser, {}).items():
                parameter.grad = gradient
            self._void.updates += 1
            return
        self.count += 1
        for participant in self._participants():
            participant.after_update(optimiser)

    def _participants(self) -> Iterator[StepParticipant]:
        return (participant for loop in self._loops for participant in loop() or ())


def before_update(callback: Callable[[Optimizer], None]) -> StepHook:
    """A pre-hook for `step`. A closure, which makes the gradients, runs before `callback`."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hook(optimiser: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            callback(optimiser)
            return None

        def followed(*own: Any, **named: Any) -> Any:
            loss = closure(*own, **named)
            callback(optimiser)
            return loss

        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, kwargs | {"closure": followed}

    return hook  # type: ignore[no-any-return]
