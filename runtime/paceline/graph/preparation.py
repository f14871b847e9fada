"""`prepare`: putting the parts together."""

import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.utils.data import DataLoader

from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.compat import shards
from paceline.gradients import ddp
from paceline.gradients.attached import attach
from paceline.gradients.replication import copy_from
from paceline.graph import metrics
from paceline.graph.balance.assignment import regroup
from paceline.graph.catalogue import Catalogue
from paceline.graph.divider import GroupDivider
from paceline.graph.team import GraphStrategy
from paceline.graph.worker import Worker
from paceline.guards import checks
from paceline.guards.data import check_same_data
from paceline.guards.drift import DriftCheck
from paceline.guards.variables import make_alike
from paceline.hardware.clock import Clock
from paceline.job import session as sessions
from paceline.job import sharded
from paceline.job.peers import Peers
from paceline.sampling.reading import Reading
from paceline.training.assembly import device_of, start_reporting
from paceline.training.current_batch import CurrentBatch
from paceline.training.loader import Loader
from paceline.training.loop import Loop
from paceline.training.preparation import check_loader
from paceline.training.step_stats import StepStatsExchange
from paceline.training.watchdog import watch

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    loader: DataLoader[Any],
    *,
    balance: bool = True,
    lanes: int | None = None,
    cache_bytes: int = 256 << 20,
    regroup_steps: int = 1,
) -> tuple[Model, Loader]:
    """Spread the loader's snapshot groups over all ranks, so that they finish each step together.

    The loader's batch is the global batch. The returned loader gives batches on which every rank
    calls `backward(loss)`. The model must already be on its device, and stays a plain module.

    Args:
        balance: False gives every rank the same number of groups.
        lanes: 1 or 2. By default each rank times both, and keeps the faster.
        cache_bytes: The most that this rank keeps on its device between steps. With 0, windows
            share no work, not even within a step.
        regroup_steps: Sort the groups of so many steps by size, and cut them into steps anew.
            Above 1, steps are no longer those that the loader would have made.
    """
    _check_model(model)
    check_loader(loader)
    if lanes not in (None, 1, 2):
        raise ValueError(f"lanes must be 1, 2 or None, not {lanes!r}")
    check_whole("cache_bytes", cache_bytes, 0)
    check_whole("regroup_steps", regroup_steps, 1)
    catalogue = Catalogue(loader.dataset)
    session = sessions.current()
    peers, device = session.peers, device_of(model, session)
    _check_same_setup(peers, model, catalogue, balance=balance, sharing=bool(cache_bytes))
    check_same_data(loader, session)
    copy_from(0, [*model.parameters(), *model.buffers()])
    make_alike(model, peers)
    attach(model, "no_sync", contextlib.nullcontext)  # The mark of a prepared model.
    worker = Worker(model, catalogue, device, lanes=lanes, cache_bytes=cache_bytes)
    start_reporting(session, model, device, balance)
    team = GraphStrategy(worker, peers, Clock(device), balance=balance)
    metrics.collector().follow(team)
    batch = session.progress.global_batch = Reading().full_batch(loader, peers.size)
    if peers.rank == 0:
        logger.info(
            "%d snapshot groups, %s per step, dealt to %d rank(s) %s",
            len(catalogue.groups),
            batch or "as many as the batch sampler gives",
            peers.size,
            "by their cost" if balance else "in equal counts",
        )
    loader = _own_loader(loader, catalogue, regroup_steps)
    divider = GroupDivider(session, loader, team)
    loop = Loop(
        model, loader, CurrentBatch(StepStatsExchange(session, team.clock, divider)), divider, team
    )
    loop.participants.append(DriftCheck(model, peers, lambda: loop.step))
    watch(loop)
    return model, Loader(loop, Reading())


def _check_model(model: nn.Module) -> None:
    checks.check_models([model])
    if shards.within(model):
        raise ValueError("each rank trains other groups, so a graph model cannot use FSDP")
    if ddp.within(model):
        raise ValueError("the model is wrapped in DDP. Remove the wrapper: prepare does its work.")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise ValueError(
            "SyncBatchNorm needs all ranks in the same layer at once, but each trains other "
            "groups. Use LayerNorm or GraphNorm."
        )
    if sharded.within(model):
        raise ValueError("a graph model cannot hold a paceline.embedding table; use nn.Embedding")


def _check_same_setup(
    peers: Peers, model: nn.Module, catalogue: Catalogue, **options: bool
) -> None:
    """Ranks that differ would deal the groups differently, and train some twice in silence."""
    starts = [group.start for group in catalogue.groups]
    parameters = [(p.shape, p.dtype, p.requires_grad) for p in model.parameters()]
    mine = {
        "snapshot groups": (starts, catalogue.windows, catalogue.sizes),
        "model": parameters,
        "balance, or a cache_bytes of 0": options,
    }
    table = peers.gather({name: zlib.crc32(repr(part).encode()) for name, part in mine.items()})
    for (rank, theirs), name in itertools.product(enumerate(table), mine):
        if theirs[name] != table[0][name]:
            raise ValueError(
                f"ranks 0 and {rank} differ in their {name}. Give every rank the same, and seed "
                "whatever generates or splits the data."
            )


def _own_loader(loader: DataLoader[Any], catalogue: Catalogue, steps: int) -> DataLoader[Any]:
    """One that gives the same order, and under `no_grad` lists of groups."""
    if steps > 1:
        batches = _Regrouped(loader.batch_sampler, catalogue, steps)
        return DataLoader(
            loader.dataset, batch_sampler=batches, collate_fn=list, generator=loader.generator
        )
    own = copy.copy(loader)
    own.collate_fn, own.pin_memory = list, False
    return own


class _Regrouped:
    """Goes by sizes, not by measured times, so that the steps do not depend on the cluster."""

    def __init__(self, batches: Any, catalogue: Catalogue, steps: int) -> None:
        self._batches, self._steps = batches, steps
        self._costs = [sum(sum(catalogue.sizes[s]) for s in window) for window in catalogue.windows]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)  # Checkpoints look for the sampler's generator.

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches = (list(map(int, batch)) for batch in self._batches if len(batch))
        while pool := list(itertools.islice(batches, self._steps)):
            yield from regroup(pool, self._costs)
