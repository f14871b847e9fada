"""`prepare` and `split`: putting the parts together."""

import contextlib
import os
import socket
import weakref
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import devices, world
from paceline._arguments import check_whole
from paceline.collectives.pipeline import check_wire_dtype
from paceline.reporting import session
from paceline.reporting.log import logger
from paceline.reporting.progress import gradient_bytes
from paceline.training import batch_norm, checks
from paceline.training.attached import attach
from paceline.training.clock import Clock
from paceline.training.loader import Loader, SplitLoader
from paceline.training.loop import Loop, Weight
from paceline.training.memory import UNLIMITED, Memory
from paceline.training.pace import Pace
from paceline.training.peers import peers
from paceline.training.replication import start_alike
from paceline.training.source import length
from paceline_core.contract import env

Model = TypeVar("Model", bound=nn.Module)

_latest: weakref.ref[Loop] | None = None


def prepare(
    model: Model,
    loader: DataLoader[Any],
    *,
    weight: Weight | None = None,
    balance: bool = True,
    max_samples: int | None = None,
    find_unused_parameters: bool = True,
    wire_dtype: torch.dtype | None = None,
) -> tuple[Model, Loader]:
    """Spread training over all ranks, each with a share of every batch that fits its speed.

    The loader's batch is the global batch, and the loss must be a mean. Each backward pass then
    leaves on every rank the gradient that one process would have got. The model is changed in
    place, and must already be on its device.

    Args:
        weight: For a loss that is a mean over something other than samples, such as tokens. It
            gets this rank's part of a batch, and returns what the loss divides by.
        balance: False keeps the shares even.
        max_samples: The most that this rank takes from one batch. Ranks may differ.
        find_unused_parameters: False saves a little time if every step uses every parameter.
        wire_dtype: A narrower type in which gradients travel. The result is then not exact.
    """
    global _latest
    checks.check_model(model)
    checks.check_loader(loader)
    check_wire_dtype(wire_dtype)
    if max_samples is not None:
        check_whole("max_samples", max_samples, 1)
    checks.check_same_data(loader, peers())
    norms = batch_norm.layers(model) if peers().size > 1 else []
    balance = balance and not any(isinstance(layer, nn.SyncBatchNorm) for layer in norms)
    least = 2 if norms else 1  # BatchNorm refuses a batch of one.
    pace = _start_pace(model, balance=balance, limit=max_samples or UNLIMITED, least=least)
    if batch := full_batch(loader):
        pace.cut(batch)
    loop = Loop(model, loader, pace, weight=weight, least=least)
    if peers().size > 1:
        # Loading torch.compile's machinery takes seconds, which `import paceline` should not.
        from paceline.training.replica import Replica

        start_alike(model, peers())
        Replica(
            model,
            peers(),
            weights=loop,
            clock=pace.clock,
            find_unused_parameters=find_unused_parameters,
            wire_dtype=wire_dtype,
        )
    else:
        attach(model, "no_sync", contextlib.nullcontext)
    if peers().rank == 0:
        _announce(batch, balance, norms)
    _latest = weakref.ref(loop)
    return model, Loader(loop)


def split(loader: DataLoader[Any]) -> SplitLoader:
    """Divide an evaluation loader between the ranks, in the shares that training has found.

    Every sample goes to exactly one rank, so sums taken with `all_reduce` are exact. All ranks must
    loop over the result.
    """
    checks.check_loader(loader)
    checks.check_same_data(loader, peers())
    training = _latest() if _latest else None
    # A run that the script has dropped may have been collected on some ranks only.
    return SplitLoader(loader, training if all(peers().gather(bool(training))) else None)


def _start_pace(model: nn.Module, *, balance: bool, limit: int, least: int) -> Pace:
    device = devices.of(next(p.device for p in model.parameters() if p.requires_grad))
    if not device.lags and devices.is_gpu(own := world.current().device):
        logger.warning(
            "rank %d has %s, but its model is on the CPU and trains there. Move the model to "
            "paceline.init().device before prepare.",
            *(peers().rank, own),
        )
    memory = Memory(device, sharers=world.current().local_size)
    # Before any step has shown what fits, a GPU's memory is the safest guide to its share.
    gibibytes, limits = zip(*peers().gather((round(device.capacity() / 2**30), limit)), strict=True)
    return Pace(
        peers(),
        start_reporting(model, device, balance),
        memory,
        session.current(),
        limits=limits,
        start_weights=gibibytes if balance and all(gibibytes) else [1] * len(limits),
        least=least,
        follow_speed=balance,
    )


def start_reporting(model: nn.Module, device: devices.Device, balance: bool) -> Clock:
    """Collective. Begin the progress record afresh, and give the clock that will feed it."""
    pod = socket.gethostname(), os.environ.get(env.METRICS_PORT)
    members = peers().gather((pod, device.name))
    progress = session.current()
    progress.step, progress.ranks, progress.mean_loss = 0, (), None
    progress.gradient_bytes, progress.balanced = gradient_bytes(model), balance
    progress.devices = {rank: name for rank, (at, name) in enumerate(members) if at == pod}
    return Clock(device)


def full_batch(loader: DataLoader[Any]) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    samples = length(getattr(loader.batch_sampler, "sampler", None))
    return min(size, samples or size) if isinstance(size, int) else None


def _announce(batch: int | None, balance: bool, norms: list[nn.Module]) -> None:
    ranks = peers().size
    shares = "in shares that follow their speed" if balance else "in even shares"
    logger.info(
        "global batch %s, %s",
        batch or "as the batch sampler gives it",
        f"divided between {ranks} ranks {shares}" if ranks > 1 else "on one process",
    )
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in norms):
        logger.warning(
            "SyncBatchNorm makes the ranks wait for each other in every layer and weighs them "
            "alike, so shares stay even. GroupNorm or LayerNorm would let them follow speed."
        )
    elif norms:
        logger.warning(
            "BatchNorm normalises over each rank's share rather than the global batch, so the "
            "result differs from that of one process. GroupNorm and LayerNorm are exact."
        )
