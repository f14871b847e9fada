"""Who this process is among the job's processes, whichever launcher started it.

After `init`, torch.distributed has a default group, also for a single process and under
mpiexec, so DDP and `torch.distributed` calls work as usual.
"""

import functools
import importlib.util
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, cast, get_args

import torch
import torch.distributed as dist

from paceline.common import shutdown
from paceline.common.log import logger
from paceline.compat.internals import Store
from paceline.hardware import devices, gpu_check
from paceline.startup import addresses, groups, launchers
from paceline_core.contract import env

Backend = Literal["nccl", "gloo", "mpi"]

_CPU = torch.device("cpu")

launchers.take_seat()


class JoinError(RuntimeError):
    """The job cannot start as it is set up."""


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
    is_newcomer: bool = False
    """Whether it came to a job that was running. It is alone until its training loop begins."""


def join(timeout: timedelta) -> World:
    """Collective."""
    wanted = _wanted_backend()
    backend = _backend(wanted)
    seat = launchers.seat_of_newcomer(os.environ)
    if dist.is_initialized():
        place = launchers.adopt(
            os.environ, dist.get_rank(), dist.get_world_size(), backend == "mpi"
        )
        device = _adopted_device(place, backend)
    else:
        place = seat or launchers.locate(os.environ, use_mpi=backend == "mpi")
        device = _own_device(place)
    problem = _nccl_problem(place) if backend == "nccl" else None
    if unusable := gpu_check.problem(os.environ, device.index):
        device = _CPU
        if wanted == "gloo":
            logger.warning("rank %d trains on the CPU. It %s.", place.rank, unusable)
        else:
            problem = f"{unusable}. To train on the CPU instead, set {env.BACKEND}=gloo."
    if seat and problem:
        raise JoinError(f"rank {seat.rank} {problem}")
    store = None if seat else _meet(place, backend, problem, timeout)
    devices.of(device).activate()
    # torch aborts if a Gloo thread lets go of its last tensor while Python shuts down.
    shutdown.at_exit(functools.partial(time.sleep, 0.1))
    if not dist.is_initialized():
        if store:
            nccl_device = device if backend == "nccl" else None
            groups.start_default(store, place.rank, place.size, nccl_device, timeout)
        else:
            groups.start_alone(place.rank, place.size, timeout)
        shutdown.at_exit(_leave)
    where = place.rank, place.size, place.local_rank, place.local_size
    return World(*where, device, backend, timeout, is_newcomer=bool(seat))


def _wanted_backend() -> Backend | None:
    name = os.environ.get(env.BACKEND, "").strip().lower() or "auto"
    if name not in ("auto", *get_args(Backend)):
        raise ValueError(f"{env.BACKEND} must be auto, nccl, gloo or mpi, not {name!r}")
    return None if name == "auto" else cast(Backend, name)


def _backend(wanted: Backend | None) -> Backend:
    if wanted:
        return wanted
    if dist.is_initialized():
        # `get_backend` says "undefined" after a bare `init_process_group()`.
        return "nccl" if "nccl" in dist.get_backend_config() else "gloo"
    if dist.is_nccl_available() and devices.gpu_count():
        return "nccl"
    has_mpi = importlib.util.find_spec("mpi4py") is not None
    return "mpi" if has_mpi and launchers.under_mpiexec(os.environ) else "gloo"


def _nccl_problem(place: launchers.Place) -> str | None:
    """Why this process cannot use NCCL, as the rest of a sentence that starts with its rank."""
    if not dist.is_nccl_available():
        return (
            f"has {env.BACKEND}=nccl, but torch {torch.__version__} was built without NCCL. "
            "Install a CUDA build of torch (https://pytorch.org/get-started), or use gloo."
        )
    if not (count := devices.gpu_count()):
        return (
            "is to use NCCL, but sees no CUDA device. "
            f"Request a GPU for the container, or set {env.BACKEND}=gloo."
        )
    # One visible device may be this process's own: launchers often narrow the list for each rank.
    if 1 < count < place.local_size and not dist.is_initialized():
        return (
            f"is one of {place.local_size} processes that share {count} GPUs, and NCCL needs one "
            f"for each. Start fewer processes, or set {env.BACKEND}=gloo."
        )
    return None


def _own_device(place: launchers.Place) -> torch.device:
    count = devices.gpu_count()
    return devices.gpu(place.local_rank % count) if count else _CPU


def _adopted_device(place: launchers.Place, backend: Backend) -> torch.device:
    """The GPU that the script has chosen, or if it has not, that of the local rank."""
    if dist.group.WORLD and dist.group.WORLD.bound_device_id:
        return dist.group.WORLD.bound_device_id
    current = devices.gpu_in_use()
    if current is None:
        return _own_device(place) if backend == "nccl" or gpu_check.given(os.environ) else _CPU
    if current.index:
        return current
    # The first GPU is current in a script that never calls `set_device`, wherever its model lies.
    fullest = max(map(devices.gpu, range(devices.gpu_count())), key=_allocated)
    return fullest if _allocated(fullest) else _own_device(place)


def _allocated(device: torch.device) -> int:
    return devices.of(device).allocated()


def _meet(
    place: launchers.Place, backend: Backend, problem: str | None, timeout: timedelta
) -> Store:
    """Collective. It comes before any group, since NCCL would wait for a rank that cannot join."""
    try:
        store = launchers.open_store(place, timeout)
        host = launchers.host_of(store)
        answers = launchers.gather(
            store, place, (backend, problem, host and addresses.towards(host))
        )
    except Exception as error:
        if problem:
            raise JoinError(f"rank {place.rank} {problem}") from error
        raise
    backends, problems, routes = zip(*answers, strict=True)
    _agree(backends, problems)
    # On rank 0's own host its name may lead to loopback, so another rank shows the way.
    if peer := next(filter(None, (routes[place.rank], *routes)), None):
        addresses.steer_gloo(peer)
    return store


def _agree(backends: Sequence[Backend], problems: Sequence[str | None]) -> None:
    """Raise the same error on every rank, if any has a problem or two disagree."""
    for rank, problem in enumerate(problems):
        if problem:
            raise JoinError(f"rank {rank} {problem}")
    for rank, backend in enumerate(backends):
        if backend != backends[0]:
            raise JoinError(
                f"rank 0 uses {backends[0]}, but rank {rank} uses {backend}. Give every rank a GPU "
                f"or none, and the same {env.BACKEND}. With gloo, GPUs and CPUs can work together."
            )


def _leave() -> None:
    # After a crash, an orderly shutdown could wait for calls that the peers will never make.
    if dist.is_initialized() and not shutdown.crash():
        dist.destroy_process_group()
