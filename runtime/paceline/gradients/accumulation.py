"""Adding up micro-batches of different weights under `no_sync`, at no cost for each parameter.

Autograd adds each new gradient to `grad` as it is, and the sum is multiplied by one weight when it
is exchanged. So when the weight changes, what has gathered so far is restated in the new weight.
That is rare unless the loss has weights of its own, and then it is one call for all gradients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline.compat import internals


class Accumulation:
    """The gradients that this rank holds and has not exchanged."""

    def __init__(self) -> None:
        self.parameters: Sequence[Tensor] = ()
        self.weight: float | None = None
        """What `grad` is to be multiplied by. None while it holds only what all ranks hold."""
        self._discarding: list[RemovableHandle] = []

    @torch.no_grad()
    def make_ready_for(self, weight: float) -> None:
        """Before a backward pass adds gradients of this weight to those that are held."""
        if self._takes(weight):
            return
        assert self.weight is not None
        if not weight:
            # Nothing can be stated in a weight of zero, so the new gradients are dropped instead.
            trained = (p for p in self.parameters if p.requires_grad)
            self._discarding = [parameter.register_hook(_discard) for parameter in trained]
            return
        self._stop_discarding()
        held = [p.grad for p in self.parameters if p.grad is not None]
        if not self.weight:
            for gradient in held:
                gradient.zero_()  # It may be NaN, which no factor clears.
        elif weight != self.weight:
            internals.scale_all(held, self.weight / weight)
        self.weight = weight

    def begin_pass(self, weight: float) -> float:
        """Return what `grad` is to be multiplied by once this pass has added to it."""
        if not self._takes(weight):
            raise RuntimeError(
                "gradients from no_sync are waiting, and this backward pass has another weight but "
                "no forward pass of its own. Compute each batch's loss by calling the prepared "
                "model, and run its backward pass before drawing the next batch."
            )
        if self.weight is None:
            self.weight = weight
        return self.weight

    def clear(self) -> None:
        """The gradients have been exchanged."""
        self.weight = None
        self._stop_discarding()

    def _takes(self, weight: float) -> bool:
        return self.weight is None or weight == (0 if self._discarding else self.weight)

    def _stop_discarding(self) -> None:
        while self._discarding:
            self._discarding.pop().remove()


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _discard(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
