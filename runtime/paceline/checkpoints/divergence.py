"""Finding weights that are no longer numbers, before they can displace a good checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoints.format import CheckpointError
from paceline.compat import shards


class Divergence:
    """Knows which parameters held an infinity from the start, as a mask of scores may."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._masks = {name for name, parameter in self._parameters() if parameter.isinf().any()}

    def find(self) -> str | None:
        """The name of the first such parameter. It waits for the device."""
        broken = {name: self._is_broken(name, p) for name, p in self._parameters()}
        return next((name for name, is_broken in broken.items() if is_broken), None)

    def refuse_on_host(self) -> None:
        """For a device that is stuck, on which loading a new kernel could wait for ever."""
        for name, parameter in self._parameters():
            if self._is_broken(name, parameter.detach().cpu()):
                raise CheckpointError(f"{name!r} is not finite")

    @torch.no_grad()
    def _is_broken(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.isnan().any() if name in self._masks else ~parameter.isfinite().all()

    def _parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, item in self._state.items():
            if isinstance(item, nn.Module):
                trained = item.named_parameters(prefix=name)
                yield from ((path, shards.local(p)) for path, p in trained if p.requires_grad)
