"""Who this process is among the job's processes, whichever launcher started it.

After `init`, torch.distributed has a default group, also for a single process and under
mpiexec, so DDP and `torch.distributed` calls work as usual.
"""

import atexit
import importlib.util
import os
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, cast, get_args

import torch
import torch.distributed as dist

from paceline import _launch
from paceline_core.contract import env

Backend = Literal["nccl", "gloo", "mpi"]

# Long enough for a peer to load a data set or write a checkpoint; NCCL's own default.
DEFAULT_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class World:
    """This process's place in the job. `local_*` count the processes of one pod or host."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    backend: Backend
    timeout: timedelta


_world: World | None = None


def init(*, timeout: float | timedelta = DEFAULT_TIMEOUT) -> World:
    """Join the job, pick this process's device, and return its place.

    `timeout`, in seconds or as a timedelta, bounds the wait for peers, both here and in every
    later collective. A second call returns the same record. A default process group that the
    script made itself is adopted.
    """
    global _world
    if _world is None:
        limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if limit <= timedelta(0):
            raise ValueError(f"timeout must be positive, not {timeout}")
        _world = _join(limit)
    return _world


def current() -> World:
    """The record that `init` returned."""
    if _world is None:
        raise RuntimeError("call paceline.init() first")
    return _world


def _join(timeout: timedelta) -> World:
    backend = _backend()
    place = _launch.locate(os.environ, use_mpi=backend == "mpi")
    if dist.is_initialized():
        place = _launch.adopt(place, dist.get_rank(), dist.get_world_size(), backend == "mpi")
        cuda = "nccl" in dist.get_backend() or torch.cuda.is_initialized()
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    else:
        device = _claim_device(place, backend)
        library = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
        _launch.start_default_group(place, library, timeout)
        atexit.register(_leave)
    return World(
        place.rank, place.size, place.local_rank, place.local_size, device, backend, timeout
    )


def _backend() -> Backend:
    name = os.environ.get(env.BACKEND, "").strip().lower() or "auto"
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    if name == "auto":
        if dist.is_initialized():
            return "nccl" if "nccl" in dist.get_backend() else "gloo"
        if has_nccl:
            return "nccl"
        has_mpi = importlib.util.find_spec("mpi4py") is not None
        return "mpi" if has_mpi and _launch.under_mpiexec(os.environ) else "gloo"
    if name not in get_args(Backend):
        raise ValueError(f"{env.BACKEND} must be auto, nccl, gloo or mpi, not {name!r}")
    if name == "nccl" and not dist.is_nccl_available():
        raise RuntimeError(
            f"{env.BACKEND}=nccl, but torch {torch.__version__} was built without NCCL. "
            "Install a CUDA build of torch (https://pytorch.org/get-started), or use gloo."
        )
    if name == "nccl" and not has_nccl:
        raise RuntimeError(
            f"{env.BACKEND}=nccl, but this process sees no CUDA device. "
            "Request nvidia.com/gpu for the container, or use gloo."
        )
    return cast(Backend, name)


def _claim_device(place: _launch.Place, backend: Backend) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # One visible device may be this process's own: launchers often narrow the list for each rank.
    if backend == "nccl" and 1 < count < place.local_size:
        raise RuntimeError(
            f"{place.local_size} processes share {count} GPUs, and NCCL needs one for each. "
            f"Start fewer processes, or set {env.BACKEND}=gloo."
        )
    device = torch.device("cuda", place.local_rank % count)
    torch.cuda.set_device(device)
    return device


def _leave() -> None:
    # After a crash, an orderly shutdown could wait for calls that the peers will never make.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
        # torch aborts if a Gloo thread lets go of its last tensor while Python shuts down.
        time.sleep(0.1)
