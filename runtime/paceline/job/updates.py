"""The moment at which an optimiser has its gradients, and has not yet changed anything."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

StepHook = Callable[[Optimizer, Any, Any], tuple[Any, Any] | None]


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
