"""The loaders that Accelerate prepares, which the Hugging Face Trainer uses too."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import synchronize_rng_states
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from paceline.common.attributes import replaced
from paceline.compat import libraries
from paceline.sampling import resizing
from paceline.sampling.reading import Reading
from paceline.sampling.source import length
from paceline.trainers.run import Run, lone_process

_NEEDS = "_custom_objects _dataloaders _models _optimizers _schedulers"
_REPLICATED = DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU


def accelerator_obstacle(accelerator: Any) -> str | None:
    """Why Paceline cannot work under it."""
    if unfit := libraries.obstacle("accelerate", accelerator, _NEEDS):
        return unfit
    parallelism = getattr(accelerator, "parallelism_config", None)
    if accelerator.distributed_type not in _REPLICATED and not accelerator.is_fsdp2:
        kind = accelerator.distributed_type.value.replace("FSDP", "FSDP1")
        return f"it runs on {kind}, and not on plain replicas or FSDP2"
    if parallelism and parallelism.total_size != parallelism.data_parallel_size:
        return "it uses tensor or context parallelism"
    if accelerator.use_stateful_dataloader:
        return "its loaders keep their own state, with use_stateful_dataloader"
    return lone_process(accelerator.num_processes)


@contextlib.contextmanager
def as_only_process(accelerator: Any) -> Iterator[None]:
    """Inside, Accelerate and the Trainer write all files here, and wait for no peer."""
    alone = {"process_index": 0, "local_process_index": 0, "num_processes": 1}
    with (
        replaced(PartialState(), distributed_type=DistributedType.NO, **alone),
        replaced(accelerator.state, distributed_type=DistributedType.NO, **alone),
        replaced(dist, is_initialized=lambda: False),
    ):
        yield


def obstacle(run: Run, models: Sequence[nn.Module], loader: Any) -> str | None:
    """Collective. Why these cannot be taken over."""
    return _loader_obstacle(loader) or run.obstacle(models, loader.base_dataloader)


def _loader_obstacle(loader: Any) -> str | None:
    if not isinstance(loader, DataLoaderShard | DataLoaderDispatcher):
        return "its loader is not one that Accelerate prepared"
    if isinstance(loader, DataLoaderDispatcher) and (loader.split_batches or not _streams(loader)):
        return "dispatch_batches is set, with split_batches or for a data set that is no stream"
    return libraries.obstacle("accelerate", loader, "_non_blocking")


def keep_global_batch(
    run: Run, loader: Any, accelerator: Any, accumulated: int = 1, *, is_declared: bool = False
) -> None:
    """Collective. If the run began on another number of ranks, the loader is changed in place."""
    if _loader_obstacle(loader):
        return
    base, batches = loader.base_dataloader, loader.base_dataloader.batch_sampler
    size = getattr(batches, "batch_size", None)
    if accelerator.split_batches and size and not _streams(loader):
        size //= accelerator.num_processes
    if _streams(loader):
        can_resize = isinstance(loader, DataLoaderDispatcher) and length(loader.dataset) is None
    else:
        can_resize = size is not None
    run.keep_global_batch(
        size and size * accumulated, can_resize=can_resize, is_declared=is_declared
    )
    whole = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    _shuffle_as_before(run, loader, getattr(whole, "sampler", None))
    if run.ranks == run.peers.size or _streams(loader):
        return

    def shard(whole: Any, rank: int) -> Any:
        if run.ranks == 1:  # One process pads nothing.
            return whole
        return BatchSamplerShard(whole, run.ranks, rank, even_batches=accelerator.even_batches)

    joined = resizing.of_shards(whole, run.ranks, shard)
    loader.base_dataloader = resizing.with_batch_sampler(base, joined)


def _shuffle_as_before(run: Run, loader: Any, sampler: Any) -> None:
    """Accelerate gives a sampler a generator of its own only if there are several processes."""
    if run.saved and type(sampler) is RandomSampler:
        had_one = run.saved["place"]["random"][0]["generators"]
        if had_one and sampler.generator is None:
            sampler.generator = torch.Generator()
        elif not had_one and run.ranks != run.peers.size:  # Only rank 0 draws then.
            sampler.generator = loader.synchronized_generator = loader.rng_types = None


def reading_of(run: Run, loader: Any, accumulated: int = 1) -> tuple[DataLoader[Any], Reading]:
    """The plain loader inside, and how Accelerate would have read it."""
    base = loader.base_dataloader
    if isinstance(loader, DataLoaderDispatcher):
        return base, Reading(dispatched_to=run.ranks, accumulated=accumulated)
    per_rank = not isinstance(base.batch_sampler, resizing.EarlierRanks)
    return base, Reading(per_rank=per_rank, accumulated=accumulated, preloads=accumulated == 1)


def begin_epoch(loader: Any, epoch: int) -> None:
    """Collective. What Accelerate does before a pass."""
    if isinstance(loader, DataLoaderShard) and loader.rng_types is not None:
        synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
    loader.set_epoch(epoch)
    # The Trainer does this for a batch sampler of the script's own.
    inner: Any = getattr(loader.batch_sampler, "batch_sampler", None)
    if hasattr(inner, "set_epoch"):
        inner.set_epoch(epoch)


def _streams(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)
