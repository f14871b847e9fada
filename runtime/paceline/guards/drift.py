"""Checking that the replicas are still one model."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from paceline.balance.speed import Floats
from paceline.common.log import logger
from paceline.gradients.checksums import ROUNDING, checksum
from paceline.gradients.replication import copy_from
from paceline.hardware import devices
from paceline.job.peers import Peers
from paceline.job.seams import StepParticipant

PERIOD = 256
EARLY_STEPS = (3, 20)
"""A script that steps on local gradients does so from its start, and should hear of it at once."""

_STEPS_FOR_THE_DEVICE = 8
"""A periodic check's sums are read so much later, so that the host does not wait for them."""

TOLERANCE = 1e-3
"""Of a parameter's norm. Rounding in an optimiser on different hardware stays far below it."""

_Named = list[tuple[str, torch.Tensor]]


class DriftError(RuntimeError):
    pass


class DriftCheck(StepParticipant):
    """Raises on every rank if replicas differ. Differences from rounding alone are undone."""

    def __init__(self, model: nn.Module, peers: Peers, exchanges: Callable[[], int]) -> None:
        """`exchanges` counts the times that gradients have been summed."""
        self._model, self._peers, self._exchanges = model, peers, exchanges
        self._exchanges_before = 0
        self._others: dict[str, torch.Tensor] = {}
        self._finite_at: int | None = 0
        self._running: Iterator[None] = iter(())
        self._steps_run = 0

    def follow(self, parameters: dict[str, torch.Tensor]) -> None:
        """Check these too, which are trained beside the model."""
        self._others |= parameters

    def after_step(self, step: int) -> None:
        self._steps_run += 1
        early = self._steps_run in EARLY_STEPS
        if self._peers.size > 1 and (early or self._steps_run % PERIOD == 0):
            self._conclude()
            self._running = self._check(step)
        if early:
            self._conclude()
        next(self._running, None)

    def after_regroup(self) -> None:
        self._running, self._steps_run = iter(()), 0
        self._exchanges_before = self._exchanges()

    def end_pass(self) -> None:
        self._conclude()

    def _conclude(self) -> None:
        """Finish the check that is under way."""
        for _ in self._running:
            pass

    def _check(self, step: int) -> Iterator[None]:
        """Each `yield` lets a step pass."""
        everything = (*self._model.named_parameters(), *self._others.items())
        named: _Named = [(name, p) for name, p in everything if p.requires_grad and p.numel()]
        # With no exchange, a difference cannot be rounding, however small it is.
        tolerance = TOLERANCE if self._exchanges() > self._exchanges_before else 0.0
        self._exchanges_before = self._exchanges()
        if not named:
            return
        sums = torch.stack([checksum(p).to(named[0][1].device) for _, p in named])
        device = devices.of(sums.device)
        mine, arrived = device.to_host(sums), device.mark()
        yield from [None] * _STEPS_FOR_THE_DEVICE
        arrived.wait()
        rows = self._peers.start_gather(mine.numpy().ravel())
        yield
        table = rows().reshape(self._peers.size, len(named), 2)
        self._note_divergence(named, table, step)
        _compare(named, table, step, tolerance)

    def _note_divergence(self, named: _Named, table: Floats, step: int) -> None:
        broken = np.flatnonzero(np.isnan(table[0, :, 1]))
        if len(broken) and self._finite_at is not None and self._peers.rank == 0:
            logger.error(
                "training diverged between steps %d and %d: %r holds NaN",
                *(self._finite_at, step, named[broken[0]][0]),
            )
        self._finite_at = None if len(broken) else step


def _compare(named: _Named, table: Floats, step: int, tolerance: float) -> None:
    table = np.nan_to_num(table, nan=0.0, posinf=0.0, neginf=0.0)
    norms = np.maximum(table[:, :, 1].max(axis=0), 1e-30)
    apart = np.abs(table - table[0]).max(axis=2) / norms
    differing = np.flatnonzero(apart.max(axis=0) > ROUNDING)
    for index in differing:
        name, parameter = named[index]
        if not tolerance or apart[:, index].max() > max(
            tolerance, torch.finfo(parameter.dtype).eps
        ):
            raise DriftError(
                f"after step {step}, parameter {name!r} differs between rank 0 and rank "
                f"{apart[:, index].argmax()}. All ranks must make the same update. Take "
                "gradients from backward outside no_sync, draw no random numbers for the update, "
                "and base the learning rate only on values summed with paceline.all_reduce."
            )
    copy_from(0, [named[index][1] for index in differing])
