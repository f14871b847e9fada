"""Lending for a script that keeps its own loop, loader and reducer."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.balance.shares import UNLIMITED
from paceline.compat import fsdp2, internals
from paceline.gradients import ddp
from paceline.gradients.attached import attach
from paceline.guards import checks
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job import session as sessions
from paceline.job.seams import Part, Request
from paceline.job.session import Session
from paceline.lending import fitting
from paceline.lending.divider import LendingDivider
from paceline.lending.lender import Lending, is_spoken_for
from paceline.reporting import verdict
from paceline.sampling.divider import Sharing
from paceline.training.assembly import device_of, start_reporting
from paceline.training.step_stats import StepStatsExchange


def follow(model: nn.Module) -> bool:
    """Collective. Whether the model is under DDP or FSDP2, on several ranks."""
    roots = [wrapper] if (wrapper := ddp.within(model)) else fsdp2.roots_of(model)
    if not roots or dist.get_world_size() == 1:
        return False
    for root in roots:
        sessions.current().part_of_members(_StockLoop).add(root)
    return True


def _obstacle(root: nn.Module) -> str | None:
    if not getattr(getattr(root, "module", root), "automatic_optimization", True):
        return "the Lightning module runs backward inside its own call"
    try:
        checks.check_reduction(root)
    except ValueError as error:
        return str(error).partition(". ")[0]
    return None


class _StockLoop:
    """A part of the session. Its step is a backward pass that exchanges gradients."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._parts: tuple[Lending, StepStatsExchange] | None = None
        self._steps = self._told = 0

    def close(self) -> None:
        self._parts = None

    def add(self, root: nn.Module) -> None:
        trains = any(parameter.requires_grad for parameter in root.parameters())
        if is_spoken_for(self._session, root) or not trains:
            return
        if reason := _obstacle(root):
            verdict.holds(self._session.progress, reason)
            return
        lending, stats = self._parts = self._parts or self._start(root)
        if isinstance(root, DistributedDataParallel):
            fitting.fit(
                self._session, [root], devices.of(next(root.parameters()).device), UNLIMITED
            )
            lending.follow(root, functools.partial(self._exchanges, root, lending))
            waits = stats.clock.pause()(getattr(root, internals.DDP_WAITS_IN))
            attach(root, internals.DDP_WAITS_IN, torch.compiler.disable(waits))
        else:
            lending.follow(root, lambda: True)
            for group in fsdp2.groups_of(root):
                pause = functools.partial(stats.clock.pause, exchange=True)
                vars(group).update(fsdp2.waits_inside(group, pause))

    def _start(self, root: nn.Module) -> tuple[Lending, StepStatsExchange]:
        session, device = self._session, device_of(root, self._session)
        start_reporting(session, root, device, balance=True)
        # A sharded model is found in its first step, too late to follow that one.
        self._told = session.progress.step = int(fsdp2.shards(root))
        divider = LendingDivider(session, device, Sharing(converted=True), may_drop=False)
        stats = StepStatsExchange(session, Clock(device), divider)
        lending = divider.lend(stats.clock)
        lending.on_step = functools.partial(self._end_step, lending, stats)
        return lending, stats

    def _exchanges(self, root: DistributedDataParallel, lending: Lending) -> bool:
        if internals.is_joining(root):
            lending.stop("the ranks may have different numbers of batches, under DDP's join")
            lending.on_step = lambda: None
        elif not self._steps and (reason := _obstacle(root)):  # A hook comes after the wrapping.
            lending.stop(reason)
        return bool(root.require_backward_grad_sync)

    def _end_step(self, lending: Lending, stats: StepStatsExchange) -> None:
        progress, peers = self._session.progress, self._session.peers
        if progress.step == self._told:  # Or the script or its trainer reports its own.
            self._told += 1
            progress.reach(self._told)
        if self._steps:
            stats.finish_step()
            stats.receive()
        self._steps += 1
        shares = lending.pacing.rows(()) if lending.pacing else (1,) * peers.size
        progress.global_batch = sum(shares) if lending.pacing else None
        self._session.clock = stats.clock
        stats.start_step(new_pass=False)
        stats.send(self._steps, Part(None, shares), Request.NONE)
