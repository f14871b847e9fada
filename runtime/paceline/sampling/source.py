"""What the two kinds of data set have in common."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.balance.shares import Shares

Cut = Callable[[int], Shares]
"""Gives the shares of a batch of so many samples."""


def own_samples(batch: list[Any], shares: Shares, rank: int, least: int) -> list[Any]:
    """A rank with no share borrows from the start: it must still run, at weight zero."""
    start = sum(shares[:rank])
    return batch[start : start + shares[rank]] or batch[:least]


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw the number that a DataLoader draws for its workers at the start of a pass."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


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
