"""Checking that the replicas are still one model."""

import numpy as np
import torch
from torch import nn

from paceline import collectives
from paceline.training.peers import Peers

PERIOD = 256
EARLY_STEPS = (3, 20)
"""A script that steps on local gradients does so from its start, and should hear of it at once."""

TOLERANCE = 1e-3
"""Of a parameter's norm. Rounding in an optimiser on different hardware stays far below it."""


class DriftError(RuntimeError):
    pass


def is_due(steps_run: int) -> bool:
    return steps_run in EARLY_STEPS or (steps_run > 0 and steps_run % PERIOD == 0)


@torch.no_grad()
def check(model: nn.Module, peers: Peers, step: int) -> None:
    """Raise on every rank if replicas differ. Differences from rounding alone are undone."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad and p.numel()]
    if not named:
        return
    mine = torch.stack([_checksum(parameter) for _, parameter in named]).cpu().numpy()
    table = peers.start_gather(mine.ravel()).wait().reshape(peers.size, len(named), 2)
    table = np.nan_to_num(table, nan=0.0, posinf=0.0, neginf=0.0)
    norms = np.maximum(table[:, :, 1].max(axis=0), 1e-30)
    apart = np.abs(table - table[0]).max(axis=2) / norms
    differing = np.flatnonzero(apart.max(axis=0) > 1e-10)
    for index in differing:
        name, parameter = named[index]
        if apart[:, index].max() > max(TOLERANCE, torch.finfo(parameter.dtype).eps):
            raise DriftError(
                f"after step {step}, parameter {name!r} differs between rank 0 and rank "
                f"{apart[:, index].argmax()}. All ranks must make the same update. Compute the "
                "loss by calling the prepared model itself rather than its parts, step the "
                "optimiser outside no_sync, set requires_grad before prepare, and base the "
                "learning rate only on values that were summed with paceline.all_reduce."
            )
    for index in differing:
        collectives.broadcast(named[index][1].detach())


def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
    total = torch.zeros(2, dtype=torch.float64, device=values.device)
    # In pieces, since a double-precision copy of a large table might not fit.
    for piece in values.reshape(-1).split(1 << 22):
        wide = piece.double()
        total += torch.stack([wide.sum(), wide.dot(wide)])
    return torch.stack([total[0], total[1].sqrt()])
