"""`prepare` and `split`: putting the parts together."""

import os
import socket
import weakref
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import devices, sharded
from paceline import session as sessions
from paceline._arguments import check_whole
from paceline._compat import BatchNorm
from paceline.balance.shares import UNLIMITED
from paceline.clock import Clock
from paceline.collectives.pipeline import check_wire_dtype
from paceline.gradients.alone import Alone
from paceline.gradients.replication import start_alike
from paceline.guards import checks
from paceline.guards.data import check_same_data
from paceline.guards.drift import DriftCheck
from paceline.guards.variables import make_alike
from paceline.reporting.log import logger
from paceline.reporting.progress import gradient_bytes
from paceline.sampling.collation import may_drop
from paceline.sampling.divider import SampleDivider, Weight, open_source
from paceline.sampling.source import length
from paceline.seams import GradientStrategy, StepParticipant
from paceline.session import Session
from paceline.training.loader import Loader, SplitLoader
from paceline.training.loop import Loop
from paceline.training.pace import Pace
from paceline.training.turn import Turn
from paceline.training.waiting import OwnCollectives
from paceline_core.contract import env

Model = TypeVar("Model", bound=nn.Module)


class _Latest:
    """The loop whose shares `split` follows."""

    def __init__(self, session: Session) -> None:
        self.loop: weakref.ref[Loop] | None = None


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
    checks.check_model(model)
    check_loader(loader)
    check_wire_dtype(wire_dtype)
    if max_samples is not None:
        check_whole("max_samples", max_samples, 1)
    session = sessions.current()
    peers, device = session.peers, device_of(model, session)
    check_same_data(loader, session)
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and peers.size > 1]
    balance = balance and not any(isinstance(layer, nn.SyncBatchNorm) for layer in norms)
    least = 2 if norms else 1  # BatchNorm refuses a batch of one.
    start_reporting(session, model, device, balance)
    limit, clock = max_samples or UNLIMITED, Clock(device)
    divider = SampleDivider(
        session,
        device,
        weight=weight,
        may_drop=may_drop(loader.collate_fn),
        follow_speed=balance,
        limit=limit,
        least=least,
    )
    if batch := full_batch(loader):
        divider.cut(batch)
    turn = Turn(Pace(session, clock, divider))
    source = open_source(loader, peers, divider.cut, least=least)
    gradients, guards = _strategy(session, model, turn, find_unused_parameters, wire_dtype)
    loop = Loop(model, loader, turn, sharded.supplied(model, source, turn, clock), gradients)
    loop.participants += guards
    if peers.rank == 0:
        _announce(peers.size, batch, balance, norms)
    session.part(_Latest).loop = weakref.ref(loop)
    return model, Loader(loop)


def split(loader: DataLoader[Any]) -> SplitLoader:
    """Divide an evaluation loader between the ranks, in the shares that training has found.

    Every sample goes to exactly one rank, so sums taken with `all_reduce` are exact. All ranks must
    loop over the result.
    """
    check_loader(loader)
    session = sessions.current()
    check_same_data(loader, session)
    latest = session.part(_Latest).loop
    training = latest() if latest else None
    # A run that the script has dropped may have been collected on some ranks only.
    everywhere = all(session.peers.gather(bool(training)))
    return SplitLoader(session, loader, training if everywhere else None)


def check_loader(loader: DataLoader[Any]) -> None:
    if isinstance(loader, Loader | SplitLoader):
        raise ValueError("the loader is already divided between the ranks. Pass the original one.")
    checks.check_loader(loader)


def device_of(model: nn.Module, session: Session) -> devices.Device:
    device = devices.of(next(p.device for p in model.parameters() if p.requires_grad))
    if session.device.lags and not device.lags:
        logger.warning(
            "rank %d has %s, but its model is on the CPU and trains there. Move the model to "
            "paceline.init().device before prepare.",
            *(session.peers.rank, session.device.place),
        )
    return device


def _strategy(
    session: Session,
    model: nn.Module,
    turn: Turn,
    find_unused_parameters: bool,
    wire_dtype: torch.dtype | None,
) -> tuple[GradientStrategy, list[StepParticipant]]:
    """And the guards that it needs."""
    if session.peers.size == 1:
        return Alone(model), []
    # Loading torch.compile's machinery takes seconds, which `import paceline` should not.
    from paceline.gradients.replica import Replica
    from paceline.guards.carried import CarriedState
    from paceline.guards.updates import UpdateGuard

    start_alike(model, session.peers)
    make_alike(model, session.peers)
    session.part(OwnCollectives)
    replica = Replica(
        model,
        session,
        batch=turn,
        clock=turn.pace.clock,
        find_unused_parameters=find_unused_parameters,
        wire_dtype=wire_dtype,
    )
    drift = DriftCheck(model, session.peers, lambda: replica.exchanges)
    carried = CarriedState(model, replica, turn, session.peers.rank)
    return replica, [drift, UpdateGuard(session, replica, turn, drift), carried]


def start_reporting(
    session: Session, model: nn.Module, device: devices.Device, balance: bool
) -> None:
    """Collective. Begin the progress record afresh."""
    pod = socket.gethostname(), os.environ.get(env.METRICS_PORT)
    members = session.peers.gather((pod, device.name))
    progress = session.progress
    progress.step, progress.ranks, progress.mean_loss = 0, (), None
    progress.global_batch = None
    progress.gradient_bytes, progress.balanced = gradient_bytes(model), balance
    progress.devices = {rank: name for rank, (at, name) in enumerate(members) if at == pod}


def full_batch(loader: DataLoader[Any]) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    samples = length(getattr(loader.batch_sampler, "sampler", None))
    return min(size, samples or size) if isinstance(size, int) else None


def _announce(ranks: int, batch: int | None, balance: bool, norms: list[BatchNorm]) -> None:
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
