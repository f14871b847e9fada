"""What the kinds of data set have in common."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw the number that a DataLoader draws for its workers at the start of a pass."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def batches_of(loader: DataLoader[Any], stream: Any, **options: Any) -> Iterator[list[Any]]:
    """A stream's samples as `loader` would read them, but not yet collated."""
    options = {"batch_size": loader.batch_size, "drop_last": loader.drop_last, **options}
    options |= worker_options(loader)
    return iter(DataLoader(stream, collate_fn=list, generator=loader.generator, **options))


def samplers_of(loader: DataLoader[Any]) -> Iterator[Any]:
    """Its batch sampler, and each sampler that the one before wraps."""
    sampler: Any = loader.batch_sampler
    for _ in range(8):
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments with which a new DataLoader runs its workers as `loader` would."""
    return {
        "num_workers": loader.num_workers,
        "timeout": loader.timeout,
        "worker_init_fn": functools.partial(_start_worker, loader.worker_init_fn),
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
        "persistent_workers": loader.persistent_workers,
    }


def _start_worker(own_init: Callable[[int], None] | None, worker: int) -> None:
    # torchrun sends SIGTERM to a rank's whole process group. A loader worker that died of it would
    # take its rank down before the save. Workers still exit when their rank does.
    os.setpgid(0, 0)
    if own_init is not None:
        own_init(worker)
