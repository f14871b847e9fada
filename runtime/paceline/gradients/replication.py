"""Giving every rank one rank's tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from paceline.collectives import communicator
from paceline.collectives.plan import LIBRARY, MIB
from paceline.job.peers import Peers

# Small tensors travel together, up to this size.
_JOINED_BYTES = 32 * MIB


def start_alike(model: nn.Module, peers: Peers) -> None:
    """Collective. Give every rank rank 0's parameters and buffers."""
    check_alike(model, peers)
    copy_from(0, [*model.parameters(), *model.buffers()])


def check_alike(model: nn.Module, peers: Peers) -> None:
    """Collective."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    mine = [(name, tuple(t.shape), t.dtype, t.requires_grad) for name, t in tensors.items()]
    first = peers.from_first(mine)
    odd = [ours for ours, theirs in zip(mine, first, strict=False) if ours[1:] != theirs[1:]]
    odd += mine[len(first) :] + first[len(mine) :]
    for rank, name in enumerate(peers.gather(odd[0][0] if odd else None)):
        if name is not None:
            raise ValueError(
                f"the models of ranks 0 and {rank} differ in {name!r}. Every rank must build the "
                "same model, with the same shapes, types and frozen parameters."
            )


@torch.no_grad()
def copy_from(src: int, tensors: Iterable[Tensor]) -> None:
    """Collective. Overwrite these tensors with rank `src`'s. A rare copy is not worth tuning."""
    waiting: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if tensor.layout is not torch.strided or not tensor.numel():
            continue
        if tensor.nbytes >= _JOINED_BYTES:
            _broadcast([tensor.data], src)
            continue
        waiting.setdefault(tensor.dtype, []).append(tensor.data)
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if sizes[tensor.dtype] >= _JOINED_BYTES:
            _broadcast(waiting.pop(tensor.dtype), src)
            del sizes[tensor.dtype]
    for joined in waiting.values():
        _broadcast(joined, src)


def _broadcast(tensors: list[Tensor], src: int) -> None:
    parts = [tensor.reshape(-1).to(tensors[0].device) for tensor in tensors]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    communicator.for_tensors([flat]).broadcast(flat, src, LIBRARY)
    for tensor, part in zip(tensors, flat.split([len(part) for part in parts]), strict=True):
        if tensor.data_ptr() != part.data_ptr():
            # An expanded tensor holds each value once, and refuses to be written whole.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[once].copy_(part.view(tensor.shape)[once])
