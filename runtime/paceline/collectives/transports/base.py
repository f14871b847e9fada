"""What the algorithms need from a communication library."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from paceline.hardware import devices

Wait = Callable[[], object]
"""Ends a call that was started: on the host, or for NCCL in the order of the current stream."""

Gathering = Callable[[], list[list[float]]]
"""Waits for a gather that was started, and returns every rank's row."""

Transfer = tuple[int, Tensor]
"""A peer's rank, and what to send to it or receive from it."""


class Stopwatch:
    """Times a device's work between two points, each in the stream that is current then."""

    _host_seconds = 0.0

    def __init__(self, device: devices.Device, *, beside_compute: bool = False) -> None:
        self._device, self._holds_up_compute = device, beside_compute or device.is_async
        self._host_start = time.thread_time()
        self._start = self._end = device.mark()

    def stop(self) -> Self:
        self._end = self._device.mark()
        if self._holds_up_compute:
            self._host_seconds = time.thread_time() - self._host_start
        return self

    def read(self) -> float:
        """Seconds, or NaN while the device has yet to reach the stop."""
        return self.wait() if self._end.reached() and self._start.reached() else math.nan

    def wait(self) -> float:
        return self._end.since(self._start)

    def cost(self) -> float:
        """`read`, and the processor time that this thread took from training meanwhile.

        A clock alone would favour a plan that starves a device of kernels, or backward of a core.
        """
        return self.read() + self._host_seconds


class Transport(ABC):
    """A private channel between all ranks, for one thread at a time.

    Tensors are contiguous. Messages between two ranks arrive in the order posted. A wait on a
    peer that has died or stalled ends with an error within the timeout.
    """

    name: str
    rank: int
    size: int
    device: torch.device = torch.device("cpu")
    """Where this transport is at home. It may carry other devices' tensors too."""
    carries_cuda = False
    progresses_in_background = False
    """Whether a call that was started goes on in the library's own threads, beside later ones."""
    is_stream_ordered = False
    """Whether calls are only enqueued, so that both ends must `post` a transfer in one group."""
    pods: Sequence[object] = ()
    """Equal for ranks between which the library has links of its own, such as NVLink."""
    busy_waits = False
    """Whether a blocking call keeps busy a core that training needs."""
    nonblocking_differs = False
    """Whether the library's non-blocking calls have an implementation of their own."""
    eager_bytes = 0
    """The largest message that is likely to be sent without a handshake."""

    @abstractmethod
    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait: ...

    @abstractmethod
    def start_all_reduce(self, tensor: Tensor) -> Wait: ...

    @abstractmethod
    def start_broadcast(self, tensor: Tensor, src: int) -> Wait: ...

    @abstractmethod
    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait: ...

    @abstractmethod
    def all_gather(self, tensor: Tensor, own: Tensor) -> None:
        """`own` is this rank's one of the equal parts of `tensor`."""

    @abstractmethod
    def gather(self, row: Sequence[float]) -> list[list[float]]:
        """Every rank's row, by rank. It goes from host to host, and waits for no device."""

    def start_gather(self, row: Sequence[float]) -> Gathering:
        """Other calls may come before the end. Only a stream-ordered transport need not wait."""
        rows = self.gather(row)
        return lambda: rows

    def all_reduce(self, tensor: Tensor) -> None:
        self.start_all_reduce(tensor)()

    def all_reduce_like(self, tensor: Tensor) -> Callable[[Tensor], None]:
        """`all_reduce` for any tensor of this type in this very memory of the host."""
        return self.all_reduce

    def broadcast(self, tensor: Tensor, src: int) -> None:
        self.start_broadcast(tensor, src)()

    def reduce_scatter(self, output: Tensor, tensor: Tensor) -> None:
        self.start_reduce_scatter(output, tensor)()

    def barrier(self) -> None:
        """Later work starts on all ranks together."""
        self.all_reduce(torch.zeros(1, device=self.device))

    def stopwatch(self, *, beside_compute: bool = False) -> Stopwatch:
        """Starts now. It times the host, unless this transport's calls are only enqueued."""
        device = devices.of(self.device) if self.is_stream_ordered else devices.HOST
        return Stopwatch(device, beside_compute=beside_compute)

    def close(self) -> None:  # noqa: B027
        """Collective. Give back what the library holds for this channel."""

    def abandon(self) -> None:  # noqa: B027
        """A call has failed, so the process must be able to exit without its peers."""
