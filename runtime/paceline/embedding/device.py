"""The cache's memory on the device, and the copies between it and the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from paceline.embedding.keys import Ints, Rows, Virtual


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """On CUDA it goes by way of pinned memory, and the host does not wait for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def sum_rows(rows: Tensor, virtual: Virtual) -> Tensor:
    """From a row for each occurrence, their sum for each distinct key.

    The occurrences are sorted already, which `index_add_` and `embedding`'s backward cannot use.
    """
    order, starts = to_device(virtual.order, rows.device), to_device(virtual.starts, rows.device)
    return F.embedding_bag(order, rows.contiguous(), starts, mode="sum")


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _empty(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":  # NumPy asks for huge pages, which suit reads that jump about.
        return torch.from_numpy(np.empty(shape, numpy_type(dtype)))
    return torch.empty(shape, dtype=dtype, device=device)


class DeviceRows:
    """Training works on its own stream. `read` and `write` use another, from any thread."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        # Made during a first evaluation under inference_mode, it must still be trainable.
        with torch.inference_mode(False):
            self._data = _empty((rows, width), dtype, device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._used: torch.cuda.Event | None = None
        self._mark_used()

    def _mark_used(self) -> None:
        """From training: later copies must follow all that it has queued so far."""
        if self._stream:
            self._used = torch.cuda.current_stream(self._data.device).record_event()

    def read(self, slots: Ints, columns: int | None = None) -> Rows:
        with self._copying():
            rows = self._data[:, :columns].index_select(0, to_device(slots, self._data.device))
            if rows.is_cuda:
                host = torch.empty_like(rows, device="cpu", pin_memory=True)
                rows = host.copy_(rows, non_blocking=True)
        return rows.numpy()

    def change(self, slots: Ints, change: Callable[[Tensor], None]) -> None:
        """From training."""
        places = to_device(slots, self._data.device)
        change(rows := self._data.index_select(0, places))
        if self._stream:
            self._data.index_copy_(0, places, rows)
            self._mark_used()
        else:
            self.write(slots, rows.numpy())

    def weights(self, slots: Ints, columns: int) -> Tensor:
        """From training."""
        weights = self._data[:, :columns].index_select(0, to_device(slots, self._data.device))
        self._mark_used()
        return weights

    def write(self, slots: Ints, rows: Rows) -> None:
        if not self._stream:
            self._data.numpy()[slots] = rows
            return
        with self._copying():
            device = self._data.device
            self._data.index_copy_(0, to_device(slots, device), to_device(rows, device))

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Ends when the copy has, so whatever training queues afterwards needs no event."""
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if self._stream and self._used:
                self._stream.wait_event(self._used)
            yield
            if self._stream:
                self._stream.synchronize()
