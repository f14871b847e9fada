"""MPI, through mpi4py. Import this only after `_launch.mpi_world` has succeeded.

MPI moves data only while it is being called, and its own waits spin without a deadline. So waits
here poll, sleep while nothing arrives, and give up at the timeout.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from mpi4py.run import set_abort_status
from torch import Tensor

from paceline.collectives.transports.base import Transfer, Transport, Wait
from paceline.hardware import devices

CUDA_AWARE = "PACELINE_MPI_CUDA_AWARE"

_NATIVE = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
}
_POLL_SECONDS = 200e-6
_LONGEST_SLEEP = 1e-3
# A poll that takes longer than this has moved data, and more is probably waiting.
_BUSY_POLL = 20e-6


class Mpi(Transport):
    name = "mpi"
    nonblocking_differs = True
    eager_bytes = 60 << 10  # Open MPI's limit over TCP, less room for its header

    def __init__(self, comm: MPI.Intracomm, device: torch.device, timeout: timedelta) -> None:
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RuntimeError(
                "MPI was started without thread support, and gradients travel on a thread. "
                "Leave mpi4py.rc.thread_level at 'multiple'."
            )
        self._timeout = timeout.total_seconds()
        self._blocked_since = 0.0
        threading.Thread(target=self._watchdog, name="paceline-mpi-watchdog", daemon=True).start()
        self._comm, request = comm.Idup()
        self._waiter([request])()
        self.rank, self.size = self._comm.rank, self._comm.size
        aware = devices.is_gpu(device) and _cuda_aware()
        self.carries_cuda = all(row[0] for row in self.gather([aware]))
        self.busy_waits = any(row[0] for row in self.gather([device.type == "cpu"]))
        if self.carries_cuda:
            self.device = device

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        requests = [self._comm.Irecv(_memory(tensor), peer, 0) for peer, tensor in receives]
        requests += [self._comm.Isend(_memory(tensor), peer, 0) for peer, tensor in sends]
        return self._waiter(requests, sends, receives)

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if tensor.is_cuda:
            # Open MPI's non-blocking reductions, and our own operators, add in host memory.
            host = _on_host(tensor)
            return _then_copy(self.start_all_reduce(host), tensor, host)
        kind, op = _sum(tensor.dtype)
        request = self._comm.Iallreduce(MPI.IN_PLACE, (_memory(tensor), kind), op)
        return self._waiter([request], tensor)

    def start_broadcast(self, tensor: Tensor, src: int) -> Wait:
        return self._waiter([self._comm.Ibcast(_memory(tensor), src)], tensor)

    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait:
        if tensor.is_cuda:
            host = devices.pinned_empty(output.nbytes).view(output.dtype)
            return _then_copy(self.start_reduce_scatter(host, _on_host(tensor)), output, host)
        kind, op = _sum(tensor.dtype)
        buffers = (_memory(tensor), kind), (_memory(output), kind)
        return self._waiter([self._comm.Ireduce_scatter_block(*buffers, op)], output, tensor)

    def all_reduce(self, tensor: Tensor) -> None:
        kind, op = _sum(tensor.dtype)
        if op is not MPI.SUM and tensor.is_cuda:
            super().all_reduce(tensor)
        else:
            self._block(self._comm.Allreduce, MPI.IN_PLACE, (_memory(tensor), kind), op)

    def all_reduce_like(self, tensor: Tensor) -> Callable[[Tensor], None]:
        (kind, op), call, in_place = _sum(tensor.dtype), self._comm.Allreduce, MPI.IN_PLACE
        buffer = _memory(tensor), kind
        return lambda _: self._block(call, in_place, buffer, op)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        self._block(self._comm.Bcast, _memory(tensor), src)

    def reduce_scatter(self, output: Tensor, tensor: Tensor) -> None:
        kind, op = _sum(tensor.dtype)
        if op is not MPI.SUM and tensor.is_cuda:
            super().reduce_scatter(output, tensor)
        else:
            buffers = (_memory(tensor), kind), (_memory(output), kind)
            self._block(self._comm.Reduce_scatter_block, *buffers, op)

    def all_gather(self, tensor: Tensor, own: Tensor) -> None:
        self._block(self._comm.Allgather, MPI.IN_PLACE, _memory(tensor))

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        own, rows = np.array(row, dtype=np.float64), np.empty((self.size, len(row)))
        self._waiter([self._comm.Iallgather(own, rows)], own, rows)()
        return [list(map(float, found)) for found in rows]

    def barrier(self) -> None:
        self._waiter([self._comm.Ibarrier()])()

    def abandon(self) -> None:
        set_abort_status(1)  # MPI_Finalize would wait for the peers

    def _waiter(self, requests: list[MPI.Request], *buffers: object) -> Wait:
        """MPI has only the addresses of `buffers`, so they are kept until it is done with them."""
        _unfinished[id(requests)] = buffers

        def wait() -> None:
            started = before = time.perf_counter()
            while not MPI.Request.Testall(requests):
                now = time.perf_counter()
                waited = now - started
                if waited > self._timeout:
                    raise TimeoutError(f"no answer from a peer in {self._timeout:g} s")
                if waited < _POLL_SECONDS:
                    os.sched_yield()
                elif now - before < _BUSY_POLL:
                    time.sleep(min(waited / 8, _LONGEST_SLEEP))
                before = time.perf_counter()
            del _unfinished[id(requests)]

        return wait

    def _block(self, call: Callable[..., None], *args: object) -> None:
        self._blocked_since = time.monotonic()
        try:
            call(*args)
        finally:
            self._blocked_since = 0.0

    def _watchdog(self) -> None:
        """Nothing can interrupt a blocking call, so one that outlasts the timeout ends the job."""
        while True:
            time.sleep(min(1.0, self._timeout / 10))
            since = self._blocked_since
            if since and time.monotonic() - since > self._timeout:
                print(
                    f"paceline: rank {self.rank} got no answer from a peer in {self._timeout:g} s "
                    "inside a blocking MPI call, and is ending the job",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)


_unfinished: dict[int, object] = {}


def _memory(tensor: Tensor) -> MPI.buffer:
    if tensor.is_cuda:
        # MPI knows no streams. Under DDP this holds up the exchange's thread, not training's.
        devices.of(tensor.device).mark().wait()
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)


def _on_host(tensor: Tensor) -> Tensor:
    return devices.of(tensor.device).read(tensor)


def _then_copy(wait: Wait, target: Tensor, host: Tensor) -> Wait:
    return lambda: (wait(), target.copy_(host))


@cache
def _sum(dtype: torch.dtype) -> tuple[MPI.Datatype, MPI.Op]:
    """MPI has no 16-bit floats, and Open MPI's vectorised sums of small integers saturate."""
    if dtype in _NATIVE:
        return _NATIVE[dtype], MPI.SUM

    def add(summand: Any, total: Any, _: MPI.Datatype) -> None:
        if len(total):
            torch.frombuffer(total, dtype=dtype).add_(torch.frombuffer(summand, dtype=dtype))

    return {1: MPI.UINT8_T, 2: MPI.UINT16_T}[dtype.itemsize], MPI.Op.Create(add, commute=True)


def _cuda_aware() -> bool:
    if setting := os.environ.get(CUDA_AWARE):
        if setting not in ("0", "1"):
            raise ValueError(f"{CUDA_AWARE} must be 0 or 1, not {setting!r}")
        return setting == "1"
    # Open MPI and MPICH both have this extension; mpi4py's module links to whichever is in use.
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())
