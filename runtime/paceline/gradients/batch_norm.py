"""Layers whose result depends on which samples share a rank."""

from torch import nn

from paceline._compat import BatchNorm
from paceline.gradients.replication import copy_from


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def share_statistics(model: nn.Module, *, src: int) -> None:
    """Give every rank the running statistics of rank `src`, so that all evaluate one model."""
    tracking = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    copy_from(src, (buffer for module in tracking for buffer in module.buffers(recurse=False)))
