"""The runtime's only way to a device's streams, events, memory and pinned copies.

`of` gives the `Device` behind a `torch.device`. A CPU does its work as it is asked to, so the base
classes here do next to nothing, and code that is written for a GPU serves both. Tests replace `of`
to get a device that lags its host.

Only `Mark.wait`, and `Mark.since` on a mark that has not been reached, make the host wait.
"""

import contextlib
import ctypes
import functools
import time
from typing import Self

import torch
from torch import Tensor

_CAPTURE_MODE_THREAD_LOCAL = 1


class Mark:
    """A point in the work that a device has been given."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        """Hold the host until the device is here."""

    def since(self, start: Self) -> float:
        """The device's seconds from `start` to here."""
        return self._time - start._time


class Stream:
    """A queue of work on a device. Work in different streams has no order unless it is told to."""

    def mark(self) -> Mark:
        """The end of the work queued so far."""
        return Mark()

    def wait_for(self, mark: Mark) -> None:
        """Hold later work in this stream, but not the host, until `mark` is reached."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Inside, this thread's work goes to this stream."""
        return contextlib.nullcontext()

    def keep(self, tensor: Tensor) -> None:
        """This stream uses memory that another allocated, which must not be reused before then."""


class Device:
    """A CPU, and the base of other devices."""

    is_async = False
    """Whether calls only queue work, which the device does later."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @property
    def name(self) -> str:
        return self.place.type

    def activate(self) -> None:
        """Make this the calling thread's device, or it would use the first GPU."""

    def stand_apart(self) -> None:
        """Let the calling thread look at marks while another captures a CUDA graph."""

    def stream(self) -> Stream:
        """The calling thread's current stream."""
        return Stream()

    def new_stream(self, *, urgent: bool = False) -> Stream:
        """An urgent stream's kernels start before those that wait in others."""
        return Stream()

    def mark(self) -> Mark:
        return self.stream().mark()

    def from_host(self, tensor: Tensor) -> Tensor:
        """`tensor` on this device, copied in the current stream if it is not here."""
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        """A copy on the host. It is whole once a later mark in the current stream is reached."""
        return tensor.detach().to("cpu", copy=True)

    def read(self, tensor: Tensor) -> Tensor:
        """A copy on the host, waited for."""
        copy = self.to_host(tensor)
        self.mark().wait()
        return copy

    def capacity(self) -> int:
        """The bytes that this process could hold here. This and the rest are for GPUs alone."""
        return 0

    def allocated(self) -> int:
        return 0

    def peak(self) -> int:
        """The most that was allocated since `reset_peak`."""
        return 0

    def reset_peak(self) -> None:
        pass


class _GpuMark(Mark):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.event = torch.cuda.Event(enable_timing=True)
        self.event.record(stream)

    def reached(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self.event.synchronize()

    def since(self, start: Self) -> float:
        # They may lie in different streams, so either may be the later.
        start.wait()
        self.wait()
        return max(float(start.event.elapsed_time(self.event)) / 1000, 0.0)


class _GpuStream(Stream):
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def mark(self) -> Mark:
        return _GpuMark(self._stream)

    def wait_for(self, mark: Mark) -> None:
        assert isinstance(mark, _GpuMark)
        self._stream.wait_event(mark.event)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def keep(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            tensor.record_stream(self._stream)


class Gpu(Device):
    """An NVIDIA or AMD device. torch calls both `cuda`."""

    is_async = True

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.place)

    def activate(self) -> None:
        torch.accelerator.set_device_index(self.place)

    def stand_apart(self) -> None:
        # torch's own watchdogs make this call, but torch does not offer it.
        if torch.version.cuda:
            mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def stream(self) -> Stream:
        return _GpuStream(torch.cuda.current_stream(self.place))

    def new_stream(self, *, urgent: bool = False) -> Stream:
        return _GpuStream(torch.cuda.Stream(self.place, priority=-1 if urgent else 0))

    def from_host(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.place, non_blocking=True) if tensor.is_cpu else tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return super().to_host(tensor)
        host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        return host.copy_(tensor.detach(), non_blocking=True)

    def capacity(self) -> int:
        free, total = torch.cuda.mem_get_info(self.place)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.place)
        return int(min(free + torch.accelerator.memory_reserved(self.place), allowed))

    def allocated(self) -> int:
        return torch.accelerator.memory_allocated(self.place)

    def peak(self) -> int:
        return torch.accelerator.max_memory_allocated(self.place)

    def reset_peak(self) -> None:
        torch.accelerator.reset_peak_memory_stats(self.place)


HOST = Device(torch.device("cpu"))


@functools.cache
def of(place: torch.device) -> Device:
    return Gpu(place) if is_gpu(place) else Device(place)


def is_gpu(place: torch.device) -> bool:
    return place.type == "cuda"


def gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def gpu_count() -> int:
    """How many GPUs this process could start on."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def try_gpu(index: int) -> None:
    """Raise unless a kernel runs. torch calls a GPU available that its build has no kernels for."""
    torch.ones(1, device=gpu(index)).add(1).item()


def gpu_in_use() -> torch.device | None:
    """The current GPU, if this process has started on one."""
    return gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def gpu_random_state() -> Tensor | None:
    return torch.cuda.get_rng_state() if gpu_in_use() else None


def set_gpu_random_state(state: Tensor | None) -> None:
    if state is not None and gpu_in_use():
        torch.cuda.set_rng_state(state)


def seed_gpu(seed: int) -> None:
    if gpu_in_use():
        torch.cuda.manual_seed(seed)


def pinned_empty(nbytes: int) -> Tensor:
    """Host memory that a GPU can copy to and from at full speed."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
