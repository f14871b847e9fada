"""Checking that the replicas are still one model."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from paceline import collectives, devices
from paceline.balance.speed import Floats
from paceline.peers import Peers
from paceline.seams import StepParticipant

PERIOD = 256
EARLY_STEPS = (3, 20)
"""A script that steps on local gradients does so from its start, and should hear of it at once."""

_STEPS_FOR_THE_DEVICE = 8
"""A periodic check's sums are read so much later, so that the host does not wait for them."""

TOLERANCE = 1e-3
"""Of a parameter's norm. Rounding in an optimiser on different hardware stays far below it."""


class DriftError(RuntimeError):
    pass


class DriftCheck(StepParticipant):
    """Raises on every rank if replicas differ. Differences from rounding alone are undone."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._model, self._peers = model, peers
        self._running: Iterator[None] = iter(())
        self._steps_run = 0

    def after_step(self, step: int) -> None:
        self._steps_run += 1
        early = self._steps_run in EARLY_STEPS
        if self._peers.size > 1 and (early or self._steps_run % PERIOD == 0):
            self._conclude()
            self._running = self._check(step)
        if early:
            self._conclude()
        next(self._running, None)

    def end_pass(self) -> None:
        self._conclude()

    def _conclude(self) -> None:
        """Finish the check that is under way."""
        for _ in self._running:
            pass

    def _check(self, step: int) -> Iterator[None]:
        """Each `yield` lets a step pass."""
        named = [(n, p) for n, p in self._model.named_parameters() if p.requires_grad and p.numel()]
        if not named:
            return
        sums = torch.stack([_checksum(parameter.detach()) for _, parameter in named])
        device = devices.of(sums.device)
        mine, arrived = device.to_host(sums), device.mark()
        yield from [None] * _STEPS_FOR_THE_DEVICE
        arrived.wait()
        rows = self._peers.start_gather(mine.numpy().ravel())
        yield
        _compare(named, rows().reshape(self._peers.size, len(named), 2), step)


def _compare(named: list[tuple[str, nn.Parameter]], table: Floats, step: int) -> None:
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
