"""Leaving a model's frozen parameters out of its checkpoints, and knowing them again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.compat import shards
from paceline.job.peers import Peers

_ELEMENTS_AT_ONCE = 1 << 22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D


class FrozenBase:
    """The frozen parameters as the script made them. Constructing it is collective."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._peers = peers
        entries = model.state_dict(keep_vars=True).items()
        self._frozen = {
            name: p for name, p in entries if isinstance(p, nn.Parameter) and not p.requires_grad
        }
        self._digests = self._digests_now()

    def unchanged(self) -> dict[str, int]:
        """Collective. Their digests. Nothing else shows a change made through `data`."""
        return {
            name: now for name, now in self._digests_now().items() if now == self._digests[name]
        }

    def check(self, saved: Mapping[str, int]) -> None:
        for name, digest in saved.items():
            if self._digests.get(name) != digest:
                raise ValueError(
                    f"it was saved without its frozen base, in which {name!r} had other values or "
                    "was frozen. Load the same base, and freeze it, before paceline.checkpoint"
                )

    def _digests_now(self) -> dict[str, int]:
        def counts(tensor: Any) -> bool:
            distributed = shards.is_divided(tensor)
            return shards.is_first_replica(tensor) if distributed else self._peers.rank == 0

        own = {name: digest(shards.chunk_of(p)) for name, p in self._frozen.items() if counts(p)}
        ranks = self._peers.gather(own)
        return {name: sum(each.get(name, 0) for each in ranks) % 2**64 for name in self._frozen}


def digest(chunk: shards.Chunk) -> int:
    """Of the values and their places. Those of a tensor's chunks add up, however it is cut."""
    values = torch.atleast_1d(chunk.values)
    offsets, shape = chunk.offsets or (0,), chunk.shape or (1,)
    if not values.numel():
        return 0
    total, first = 0, offsets[0]
    for rows in values.split(max(_ELEMENTS_AT_ONCE // values[0].numel(), 1)):
        places: Tensor = torch.zeros((), dtype=torch.int64, device=rows.device)
        for start, length, side in zip((first, *offsets[1:]), rows.shape, shape, strict=True):
            along = torch.arange(start, start + length, device=rows.device)
            places = places.unsqueeze(-1) * side + along
        mixed = (rows.view(_BITS[rows.itemsize]) + places * _ODD) * _ODD
        total += int((mixed.bitwise_xor_(mixed >> 29) * _ODD).sum())
        first += len(rows)
    return total % 2**64
