"""Putting the runtime's parts together, for `prepare` and for the trainers."""

import os
import socket
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.data import DataLoader

from paceline.common.log import logger
from paceline.compat import fsdp2, shards
from paceline.compat.internals import BatchNorm
from paceline.gradients import batch_norm, ddp
from paceline.gradients.alone import Alone
from paceline.gradients.ddp import Exchange
from paceline.gradients.replication import start_alike
from paceline.gradients.whole_batch_norm import WholeBatchNorm
from paceline.guards import variables
from paceline.guards.coupling import CouplingGuard, refuse
from paceline.guards.drift import DriftCheck
from paceline.guards.mixing import MixingGuard, Replay, Tell
from paceline.guards.rebalancing import Rebalancing
from paceline.guards.same_loss import SameLoss
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job import sharded
from paceline.job.seams import GradientStrategy, Source, StepParticipant
from paceline.job.session import Session
from paceline.job.waiting import OwnCollectives
from paceline.lending import fitting
from paceline.lending.divider import LendingDivider
from paceline.lending.lender import release
from paceline.reporting import verdict
from paceline.reporting.progress import gradient_bytes
from paceline.sampling import resizing
from paceline.sampling.collation import may_drop
from paceline.sampling.divider import Sharing
from paceline.sampling.reading import Reading, open_source
from paceline.training.converted import ConvertedBatch
from paceline.training.current_batch import CurrentBatch
from paceline.training.loop import Loop
from paceline.training.step_stats import StepStatsExchange
from paceline.training.watchdog import watch
from paceline_core.contract import env

if TYPE_CHECKING:
    from paceline.gradients.replica import Replica

_Root = tuple[nn.Module, Callable[[], bool]]


class Latest:
    """A part of the session: the loop whose shares `split` follows."""

    def __init__(self, session: Session) -> None:
        self.loop: weakref.ref[Loop] | None = None


class Assembly:
    """Models that train on one loader, and the loop around them. Constructing it is collective."""

    def __init__(
        self,
        session: Session,
        models: Sequence[nn.Module],
        loader: DataLoader[Any],
        reading: Reading,
        rules: Sharing,
        exchange: Exchange,
        *,
        is_plain_loop: bool = False,
    ) -> None:
        self._session, peers = session, session.peers
        whole = models[0] if len(models) == 1 else nn.ModuleList(models)
        self._seek_obstacles(whole, rules, is_plain_loop)
        has_peers = session.has_peers
        norms = [m for m in whole.modules() if isinstance(m, BatchNorm)]
        norms = norms if rules.is_declared and (has_peers or rules.piece) else []
        rules, held = _with_batch_norm(rules, norms)
        device = device_of(whole, session)
        start_reporting(session, whole, device, rules.follow_speed)
        self._rules, self._roots, self._device = rules, list[_Root](), device
        self.divider = LendingDivider(session, device, rules, may_drop=may_drop(loader.collate_fn))
        if batch := reading.full_batch(loader, peers.size):
            self.divider.expect(batch)
        deals = rules.is_declared and rules.follow_speed and has_peers
        self.rebalancing = Rebalancing(session.progress, converted=rules.converted, deals=deals)
        stats = StepStatsExchange(session, Clock(device), self.divider)
        self.current = CurrentBatch(stats)
        if rules.converted and peers.size > 1:
            self.current = ConvertedBatch(stats, self.rebalancing, rules)
        self._coupling = CouplingGuard(self.current, session)
        self._participants: list[StepParticipant] = [self.rebalancing]
        if deals:
            self._participants.append(self._coupling)
        if held:
            verdict.holds(session.progress, *held)
            session.obstacles.add(held[0])
        elif norms and batch_norm.is_exact() and not rules.converted and has_peers:
            self._participants.append(WholeBatchNorm(whole, session, self.current, stats.clock))
        source, self._reading = self._open(whole, loader, reading), reading
        self._replicas: list[Replica] = []
        gradients = _Each([self._strategy(model, exchange, rules) for model in models])
        self.loop = Loop(whole, loader, self.current, source, gradients)
        self.loop.converted = rules.converted
        if session.obstacles.allow_changes and is_plain_loop:
            self.loop.team = self
        self.loop.participants += self._participants
        if deals and not sharded.within(whole):
            self._seek_mixing(lambda fault: refuse(f"{fault}."), on_doubt=None)
        session.part(Latest).loop = weakref.ref(self.loop)
        watch(self.loop)
        if peers.rank == 0:
            logger.info(
                "global batch %s, %s",
                batch or "as the batch sampler gives it",
                f"divided between {peers.size} ranks" if peers.size > 1 else "on one process",
            )
        if rules.converted and rules.follow_speed and has_peers:
            fitting.fit(session, [root for root, _ in self._roots], device, rules.most)
        if not (rules.is_declared or rules.whole_pieces):
            self.lend()

    @property
    def is_declared(self) -> bool:
        return self._rules.is_declared

    def lend(self) -> None:
        """Collective. From now on, slow ranks lend rows inside the models' calls."""
        if self._rules.follow_speed and self._rules.converted:
            lending = self.divider.lend(self.current.stats.clock)
            if isinstance(self.current, ConvertedBatch):
                self.current.lending = lending
            for root in self._roots:
                lending.follow(*root)

    def watch_loss(self, tell: Callable[[str], None], *, may_resize: bool) -> SameLoss | None:
        """`tell` hears why a resize would change the loss. A declared one holds at any size."""
        if self.is_declared:
            return None
        guard = SameLoss(self.loop.model, self.current, self._session, tell)
        self.loop.participants.append(guard)
        if may_resize:
            self._seek_mixing(guard.note_fault, guard.note_fault, lambda: guard.keeps_batches)
        return guard

    def read(self, loader: DataLoader[Any], reading: Reading) -> None:
        """Collective. Later passes are over this loader."""
        self.loop.change_loader(loader, self._open(self.loop.model, loader, reading))

    def read_as(self, ranks: int) -> None:
        """Collective. A step has the batches that so many ranks' DistributedSamplers give."""
        loader = self.loop.loader
        batches = resizing.of_distributed_sampler(loader.batch_sampler, ranks)
        reading = replace(self._reading, per_rank=False)
        self.read(resizing.with_batch_sampler(loader, batches), reading)
        self.divider.expect(batches.batch_size)

    def fits_without(self, ranks: Collection[int]) -> bool:
        return self.divider.fits_without(ranks)

    def can_spare_any(self) -> bool:
        return self.divider.can_spare_any()

    def regroup(self) -> bool:
        loop = self.loop
        if not self.divider.regroup():
            return False
        loop.session.progress.ranks = ()
        _name_devices(loop.session, self.divider.device)
        self.current.stats.regroup()
        self.read(loop.loader, replace(self._reading, has_begun=True))
        for replica in self._replicas:
            replica.regroup()
        for participant in loop.participants:
            participant.after_regroup()
        return True

    def _seek_mixing(
        self, on_fault: Tell, on_doubt: Tell | None, rests: Callable[[], bool] = bool
    ) -> None:
        roots = [root for root, _ in self._roots]
        replay = Replay(roots, self._session, self._device, self._rules.weight)
        replay.may_pad = bool(on_doubt) and may_drop(self.loop.loader.collate_fn)
        self.loop.participants.append(MixingGuard(replay, self.current, on_fault, on_doubt, rests))

    def _seek_obstacles(self, model: nn.Module, rules: Sharing, is_plain_loop: bool) -> None:
        """Collective."""
        session, obstacles = self._session, self._session.obstacles
        self.variables: dict[str, float] = {}
        if shards.within(model) or sharded.within(model):
            obstacles.add("each rank holds a part of the model")
        if not (obstacles.are_sought and is_plain_loop):
            return
        obstacles.expect_plain_loop()
        if session.part(Latest).loop:
            obstacles.insist("the script prepares more than one loop")
        for reason, holds in {
            "each rank has a batch of its own": rules.converted or ddp.within(model),
            "the script passes balance=False": not rules.follow_speed,
        }.items():
            if holds:
                obstacles.add(reason)
        self.variables = {} if obstacles.reason else variables.summaries(model)
        if name := variables.differ(self.variables, session.peers):
            obstacles.add(f"each rank makes other values for {name}")

    def _open(self, model: nn.Module, loader: DataLoader[Any], reading: Reading) -> Source:
        ahead, deal = bool(sharded.within(model)), self.divider.deal
        reading = replace(reading, as_stock=not self._rules.is_declared)
        source = open_source(loader, self._session.peers, deal, reading, ahead=ahead)
        return sharded.supplied(model, source, self.current, self.current.stats.clock)

    def _strategy(self, model: nn.Module, exchange: Exchange, rules: Sharing) -> GradientStrategy:
        session, peers, current = self._session, self._session.peers, self.current
        release(session, model)
        if not session.has_peers:
            if wrapper := ddp.within(model):
                ddp.take_over(wrapper, exchange)
            self._roots += [] if fsdp2.shards(model) else [(model, lambda: True)]
            return Alone(model)
        # Loading torch.compile's machinery takes seconds, which `import paceline` should not.
        from paceline.gradients.replica import Replica
        from paceline.guards.carried import CarriedState
        from paceline.guards.unsharded import UnshardedGuard
        from paceline.guards.updates import UpdateGuard
        from paceline.sharding.fsdp import FullySharded
        from paceline.sharding.strategy import OwnedModel

        if shards.within(model):
            session.part(OwnCollectives)
            strategy: FullySharded | OwnedModel
            if roots := fsdp2.roots_of(model):
                strategy = FullySharded(model, session, batch=current, clock=current.stats.clock)
            else:
                strategy = OwnedModel(model, session, current)
                self._coupling.replicas.append(strategy)
                self._coupling.fence = strategy.fenced
            self._participants.append(UnshardedGuard(session, current))
            if rules.is_declared:
                self._participants.append(
                    CarriedState(model, strategy, current, peers, self.rebalancing)
                )
            self._roots += ((root, lambda: True) for root in roots or [model])
            return strategy
        if wrapper := ddp.within(model):
            model, exchange = wrapper, ddp.take_over(wrapper, exchange)
        else:
            start_alike(model, peers)
            variables.make_alike(model, peers)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return Alone(model)
        session.part(OwnCollectives)
        replica = Replica(model, session, exchange, batch=current, clock=current.stats.clock)
        drift = DriftCheck(model, peers, lambda: replica.exchanges)
        updates = UpdateGuard(
            session, replica, current, drift, self.rebalancing if rules.converted else None
        )
        self._participants += drift, updates
        if rules.is_declared:
            self._participants.append(
                CarriedState(model, replica, current, peers, self.rebalancing)
            )
        self._coupling.replicas.append(replica)
        self._replicas.append(replica)
        self._roots.append((model, replica.wants_exchange))
        return replica


class _Each:
    """The strategies of several models as one."""

    def __init__(self, strategies: list[GradientStrategy]) -> None:
        self._strategies = strategies

    def before_step(self) -> None:
        for strategy in self._strategies:
            strategy.before_step()

    def share_buffers(self, src: int) -> None:
        for strategy in self._strategies:
            strategy.share_buffers(src)


def device_of(model: nn.Module, session: Session) -> devices.Device:
    # FSDP may keep its shards on the host.
    places = [group.device for group in fsdp2.groups_of(model)]
    device = devices.of(
        next(iter(places or (p.device for p in model.parameters() if p.requires_grad)))
    )
    if session.device.is_async and not device.is_async:
        logger.warning(
            "rank %d has %s, but its model is on the CPU and trains there. Move the model to "
            "paceline.init().device before prepare.",
            *(session.peers.rank, session.device.place),
        )
    return device


def start_reporting(
    session: Session, model: nn.Module, device: devices.Device, balance: bool
) -> None:
    """Collective. Begin the progress record afresh."""
    _name_devices(session, device)
    progress = session.progress
    progress.step, progress.ranks, progress.mean_loss = 0, (), None
    progress.global_batch, progress.tokens = None, (0.0, 0.0)
    progress.gradient_bytes, progress.balanced = gradient_bytes(model), balance
    if divided := [p for p in model.parameters() if fsdp2.is_distributed(p)]:
        # With a gradient and, as under Adam, two moments for each that trains.
        copies = (p.numel() * p.itemsize * (4 if p.requires_grad else 1) for p in divided)
        progress.sharded_bytes = sum(copies)


def _name_devices(session: Session, device: devices.Device) -> None:
    """Collective."""
    pod = socket.gethostname(), os.environ.get(env.METRICS_PORT)
    members = session.peers.gather((pod, session.world.rank, device.name))
    session.progress.devices = {seat: name for at, seat, name in members if at == pod}


def _with_batch_norm(rules: Sharing, norms: list[BatchNorm]) -> tuple[Sharing, tuple[str, ...]]:
    """The rules for dealing samples to such layers, and why and how to if they must stay even."""
    held: tuple[str, ...] = ()
    if norms and batch_norm.is_exact() and rules.by_cost:
        raise ValueError(
            "BatchNorm's statistics count the padding, which cost changes. Leave cost out, or set "
            f"{batch_norm.LOCAL}."
        )
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in norms):
        held = "SyncBatchNorm weighs all ranks alike", "Plain BatchNorm lets them follow speed."
    elif norms and batch_norm.is_exact() and rules.converted and rules.follow_speed:
        held = (
            "BatchNorm needs each rank's own batch",
            f"Pass no weight, or set {batch_norm.LOCAL}.",
        )
    elif norms and batch_norm.is_exact() and rules.piece and not rules.converted:
        raise ValueError(
            "BatchNorm needs the whole batch at once, so leave pieces out. For each piece's own "
            f"statistics, set {batch_norm.LOCAL}."
        )
    least = max(rules.least, 2 if norms else 1)  # By itself it refuses a batch of one.
    return replace(rules, least=least, follow_speed=rules.follow_speed and not held), held
