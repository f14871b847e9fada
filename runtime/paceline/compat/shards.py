"""Tensors of which a rank may hold only a part, under FSDP2 or `shard_model`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.compat import fsdp2
from paceline.compat.owned import Owned


class Chunk(NamedTuple):
    """What one rank holds of a tensor."""

    values: Tensor
    offsets: torch.Size
    shape: torch.Size
    """Of the whole."""


def is_divided(tensor: object) -> bool:
    return isinstance(tensor, Owned) or fsdp2.is_distributed(tensor)


def has_owners(model: nn.Module) -> bool:
    """Whether `shard_model` has divided it."""
    return any(isinstance(parameter, Owned) for parameter in model.parameters())


def within(model: nn.Module) -> bool:
    """Whether all ranks must call it together."""
    return has_owners(model) or fsdp2.shards(model)


def leaves_of(module: nn.Module, root: nn.Module) -> list[Tensor]:
    """What to ask autograd for, so that the hooks on a module's parameters see their gradients."""
    parameters = fsdp2.computed_with(module, root)
    anchors = {each.keeper.anchor for each in parameters if isinstance(each, Owned)}
    return [*parameters, *anchors]


def local(tensor: Any) -> Tensor:
    """This rank's values, in the same memory."""
    if isinstance(tensor, Owned) and not tensor.is_here:
        return torch.empty([0] * max(tensor.ndim, 1), dtype=tensor.dtype, device=tensor.device)
    return _inner(tensor).detach()


def chunk_of(tensor: Any) -> Chunk:
    if not fsdp2.is_distributed(tensor):
        return Chunk(local(tensor), torch.Size([0] * tensor.ndim), tensor.shape)
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError("a DTensor that is a partial sum cannot be saved. Redistribute it.")
    (place,) = tensor.__create_chunk_list__()
    return Chunk(local(tensor), place.offsets, tensor.shape)


def identity(tensor: Tensor) -> object:
    """Equal for the entries of a state dict that are one tensor, also where its shard is empty."""
    own = _inner(tensor)
    return own.untyped_storage()._cdata, own.storage_offset(), own.stride(), tensor.shape


def is_first_replica(tensor: Any) -> bool:
    if isinstance(tensor, Owned):
        return tensor.is_here
    return not any(map(tensor.device_mesh.get_local_rank, fsdp2.replica_dimensions(tensor)))


def _inner(tensor: Any) -> Tensor:
    if isinstance(tensor, Owned):
        return tensor.own
    return tensor._local_tensor if fsdp2.is_distributed(tensor) else tensor  # type: ignore[no-any-return]
