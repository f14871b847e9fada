"""torch's process groups, for a job whose members change: breaking them off and making new ones."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from paceline.compat import internals
from paceline.compat.internals import HashStore, Store

_ALONE = "alone"
_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_UNUSED_TAG = 1 << 30
# Freeing a Gloo group waits for its threads, which should not hold up the next step.
_SECONDS_TO_HOLD = 0.3
_WAIT = dist.Work.wait  # The runtime later wraps it, and would report the timeout as a hang.


def new(backend: str, timeout: timedelta, **options: Any) -> dist.ProcessGroup:
    """Collective. A group of all ranks, or of this one while it is yet to join them."""
    if dist.get_backend() == _ALONE:
        options |= {"ranks": [dist.get_rank()], "use_local_synchronization": True}
    return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout, **options))


@contextlib.contextmanager
def surviving_nccl_errors() -> Iterator[None]:
    """torch leaves a group that is made inside to the caller, and does not end the process."""
    before, os.environ[_HANDLING] = os.environ.get(_HANDLING), "0"
    try:
        yield
    finally:
        del os.environ[_HANDLING]
        os.environ.update({} if before is None else {_HANDLING: before})


def start_default(
    store: Store, rank: int, size: int, nccl_device: torch.device | None, timeout: timedelta
) -> None:
    """Collective. From torch 2.15 NCCL connects here, and would otherwise guess the device."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if nccl_device else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=nccl_device,
    )


def start_alone(rank: int, size: int, timeout: timedelta) -> None:
    """A default group that has no peers yet, but tells the script this rank and size."""

    def backend(store: Store, _rank: int, _size: int, limit: timedelta) -> Any:
        return internals.ProcessGroupGloo(store, 0, 1, limit)

    dist.Backend.register_backend(_ALONE, backend, devices=["cpu", "cuda"])
    dist.init_process_group(
        _ALONE, store=HashStore(), rank=rank, world_size=max(size, rank + 1), timeout=timeout
    )


def restart_default(
    store: Store, rank: int, size: int, nccl_device: torch.device | None, timeout: timedelta
) -> None:
    """Collective for the new members. All earlier groups go, and must have been severed."""
    hook = sys.excepthook  # torch would wrap it once more each time.
    if dist.is_initialized():
        dist.destroy_process_group()
    try:
        start_default(store, rank, size, nccl_device, timeout)
    finally:
        sys.excepthook = hook


def set_timeout(timeout: timedelta) -> None:
    for group in internals.process_groups():
        internals.set_timeout(group, timeout)


def sever(groups: Iterable[dist.ProcessGroup]) -> None:
    """From any thread. Calls that wait in these groups soon end, and no later one works."""
    aborting = []
    for backend in (each for group in groups for each in internals.backends_of(group)):
        if isinstance(backend, internals.ProcessGroupGloo):
            threading.Thread(target=_close_connections, args=(backend,)).start()
        else:  # One NCCL communicator's abort may wait for another's.
            aborting.append(threading.Thread(target=backend.abort, daemon=True))
            aborting[-1].start()
    for thread in aborting:
        thread.join()


def _close_connections(gloo: Any) -> None:
    """Gloo cannot abort, but it closes all of a group's connections when one wait times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            nothing = gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            _WAIT(nothing, timedelta(milliseconds=1))
    time.sleep(_SECONDS_TO_HOLD)
