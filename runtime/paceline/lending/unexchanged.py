"""Noticing a script that clips, or steps on, gradients that are still one rank's alone.

Only their sum over the ranks is the stock run's, so such a script cannot lend.
"""

import itertools

from torch import nn

from paceline.compat import internals


class Unexchanged:
    """Some of a model's gradients, as a backward pass under `no_sync` has left them."""

    def __init__(self, model: nn.Module) -> None:
        trained = itertools.islice((p for p in model.parameters() if p.grad is not None), 4)
        self._seen = [(p, internals.version(p), internals.version(p.grad)) for p in trained]  # type: ignore[arg-type]

    def were_used(self) -> bool:
        """Dropping them does no harm."""
        return any(
            internals.version(p) != own
            or (p.grad is not None and internals.version(p.grad) != its and bool(p.grad.any()))
            for p, own, its in self._seen
        )
