"""Finding weights that are no longer numbers, before they can displace a good checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Divergence:
    """Knows which parameters held an infinity from the start, as a mask of scores may."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._masks = {name for name, parameter in self._parameters() if parameter.isinf().any()}

    @torch.no_grad()
    def find(self) -> str | None:
        """The name of the first such parameter. It waits for the device."""
        broken = {
            name: parameter.isnan().any() if name in self._masks else ~parameter.isfinite().all()
            for name, parameter in self._parameters()
        }
        return next((name for name, is_broken in broken.items() if is_broken), None)

    def _parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, item in self._state.items():
            if isinstance(item, nn.Module):
                trained = item.named_parameters(prefix=name)
                yield from ((path, p) for path, p in trained if p.requires_grad)
