"""`prepare` and `split`: checking what a script gives, and choosing how to read it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.balance.shares import UNLIMITED
from paceline.collectives.pipeline import check_wire_dtype
from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.compat import fsdp2, shards
from paceline.gradients import ddp
from paceline.guards import checks
from paceline.guards.data import check_same_data, check_same_samples, samplers_differ
from paceline.job import session as sessions
from paceline.job import sharded
from paceline.job.session import Session
from paceline.sampling import by_cost
from paceline.sampling.divider import Sharing, Weight
from paceline.sampling.reading import Reading
from paceline.sampling.source import samplers_of
from paceline.training import stock_loop
from paceline.training.assembly import Assembly, Latest
from paceline.training.loader import Loader, SplitLoader

Models = TypeVar("Models", bound=nn.Module | Sequence[nn.Module])


def prepare(
    model: Models,
    loader: DataLoader[Any],
    *,
    weight: Weight | None = None,
    cost: ArrayLike | Callable[[Any], float] | None = None,
    balance: bool = True,
    max_samples: int | None = None,
    pieces: bool = False,
    find_unused_parameters: bool = True,
    wire_dtype: torch.dtype | None = None,
) -> tuple[Models, Loader]:
    """Spread training over all ranks, each with a share of every batch that fits its speed.

    The loader's batch is the global batch, and the loss must be a mean. Each backward pass then
    leaves on every rank the gradient that one process would have got. With a `DistributedSampler`
    the batch is each rank's, and the gradient is the one that DDP would have got.

    Args:
        model: Or a list of models. Each is changed in place, must already be on its device, and may
            be wrapped in DistributedDataParallel or sharded, with `shard_model` or `fully_shard`.
        weight: For a loss that is a mean over something other than samples, such as tokens. It
            gets this rank's part of a batch, and returns what the loss divides by.
        cost: For samples of unequal length: each one's length, by index or as a function of the
            sample. Samples of like length are then collated together, and dealt by their cost.
        balance: False keeps the shares even.
        max_samples: The most that this rank computes at once. Ranks may differ.
        pieces: Give each share as pieces that fit, so that memory does not cap it. The loop is
            `for share in loader: for batch, fraction in share: (loss * fraction).backward()`.
        find_unused_parameters: False saves a little time if every step uses every parameter.
        wire_dtype: A narrower type in which gradients travel. The result is then not exact.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    checks.check_models(models)
    _check_undivided(loader)
    check_wire_dtype(wire_dtype)
    if max_samples is not None:
        check_whole("max_samples", max_samples, 1)
    if pieces and any(map(sharded.within, models)):
        raise ValueError("embedding tables fetch the rows of a whole share, so leave pieces out")
    if any(map(shards.within, models)) and (pieces or wire_dtype):
        raise ValueError(
            "in a sharded model all ranks meet at every layer, in its own types. Leave out pieces "
            "and wire_dtype, and accumulate over batches."
        )
    session = sessions.current()
    wrapped = any(map(fsdp2.shards, models)) or any(map(ddp.within, models))
    try:
        checks.check_loader(loader)
        reading = _reading(loader, session, wrapped=wrapped)
    except (TypeError, ValueError) as error:
        if not wrapped or weight or pieces or wire_dtype or cost is not None:
            raise
        return model, _lending_only(models if balance else [], loader, error)
    reading = replace(reading, cost=by_cost.checked(cost, loader))
    limit = max_samples or UNLIMITED
    rules = Sharing(
        weight,
        follow_speed=balance,
        converted=reading.per_rank,
        most=UNLIMITED if pieces else limit,
        piece=limit if pieces else None,
        by_cost=cost is not None,
    )
    exchange = ddp.Exchange(find_unused_parameters, wire_dtype)
    parts = Assembly(session, models, loader, reading, rules, exchange, is_plain_loop=True)
    return model, Loader(parts.loop, reading, models if pieces else None, parts)


def _lending_only(models: list[nn.Module], loader: Any, cause: Exception) -> Any:
    """Lending needs nothing of a loader. Only checkpoints do."""
    if sessions.current().peers.rank == 0:
        reason = str(cause).partition(". ")[0]
        logger.warning("the loader is returned as it is, and cannot be checkpointed: %s", reason)
    for model in models:
        stock_loop.follow(model)
    return loader


def split(loader: DataLoader[Any]) -> SplitLoader:
    """Divide an evaluation loader between the ranks, in the shares that training has found.

    Every sample goes to exactly one rank, so sums taken with `all_reduce` are exact. All ranks must
    loop over the result.
    """
    check_loader(loader)
    session = sessions.current()
    check_same_data(loader, session)
    latest = session.part(Latest).loop
    training = latest() if latest else None
    # A run that the script has dropped may have been collected on some ranks only.
    everywhere = all(session.peers.gather(bool(training)))
    return SplitLoader(session, loader, Reading(), training if everywhere else None)


def check_loader(loader: DataLoader[Any]) -> None:
    """For one whose batches must be those of all ranks together."""
    _check_undivided(loader)
    checks.check_loader(loader)
    if _has_distributed_sampler(loader):
        raise ValueError(
            "the loader has a DistributedSampler, so most samples would never be seen. Remove "
            "it, use shuffle=True, and set batch_size to the batch of all ranks together."
        )


def _check_undivided(loader: DataLoader[Any]) -> None:
    if isinstance(loader, Loader | SplitLoader):
        raise ValueError("the loader is already divided between the ranks. Pass the original one.")


def _has_distributed_sampler(loader: DataLoader[Any]) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))


def _reading(loader: DataLoader[Any], session: Session, *, wrapped: bool) -> Reading:
    """Collective. A script for DDP has divided its data already, unless the loader is plain."""
    streamed = isinstance(loader.dataset, IterableDataset)
    if _has_distributed_sampler(loader) or (
        wrapped and (streamed or samplers_differ(loader, session.peers))
    ):
        check_same_samples(loader, session)
        return Reading(per_rank=True)
    check_same_data(loader, session)
    if wrapped and session.peers.rank == 0 and session.peers.size > 1:
        logger.warning(
            "the model uses DDP or FSDP, but the loader has no DistributedSampler, so its "
            "batch_size is taken as that of all ranks together"
        )
    return Reading()
