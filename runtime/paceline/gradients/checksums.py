"""Telling whether the ranks hold the same values, without sending them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from paceline.job.peers import Peers

# Two kinds of device may add the same numbers in another order.
ROUNDING = 1e-10
_ZEROS = [0.0, 0.0]


def checksum(tensor: Tensor) -> Tensor:
    """Its sum and its norm, on its own device."""
    values = tensor.detach()
    values = values.coalesce().values() if values.is_sparse else values
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    total = torch.zeros(2, dtype=torch.float64, device=values.device)
    # In pieces, since a double-precision copy of a large table might not fit.
    for piece in values.reshape(-1).split(1 << 22):
        wide = piece.double()
        total += torch.stack([wide.sum(), wide.dot(wide)])
    return torch.stack([total[0], total[1].sqrt()])


def differing(tensors: Mapping[str, Tensor | None], peers: Peers) -> list[str]:
    """Collective. The names whose values are not the same on all ranks. None counts as zeros."""
    own = {name: _ZEROS if t is None else checksum(t).tolist() for name, t in tensors.items()}
    first, *others = peers.gather(own)
    return [n for n in first if any(_apart(first[n], other.get(n, _ZEROS)) for other in others)]


def _apart(one: list[float], other: list[float]) -> bool:
    if not all(map(math.isfinite, (*one, *other))):
        return math.isfinite(one[1]) != math.isfinite(other[1])
    return math.dist(one, other) > ROUNDING * max(one[1], other[1])
