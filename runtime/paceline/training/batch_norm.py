"""Layers whose result depends on which samples share a rank."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from paceline import collectives


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def share_statistics(model: nn.Module, *, src: int) -> None:
    """Give every rank the running statistics of rank `src`, so that all evaluate one model."""
    by_type: dict[torch.dtype, list[torch.Tensor]] = {}
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            for buffer in module.buffers(recurse=False):
                by_type.setdefault(buffer.dtype, []).append(buffer.data)
    for buffers in by_type.values():
        flat = collectives.broadcast(torch.cat([buffer.reshape(-1) for buffer in buffers]), src=src)
        pieces = flat.split([buffer.numel() for buffer in buffers])
        for buffer, piece in zip(buffers, pieces, strict=True):
            buffer.copy_(piece.view_as(buffer))
