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
from paceline.hardware import devices


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    return devices.of(device).from_host(torch.as_tensor(values))


def sum_rows(rows: Tensor, virtual: Virtual) -> Tensor:
    """From a row for each occurrence, their sum for each distinct key.

    The occurrences are sorted already, which `index_add_` and `embedding`'s backward cannot use.
    """
    order, starts = to_device(virtual.order, rows.device), to_device(virtual.starts, rows.device)
    return F.embedding_bag(order, rows.contiguous(), starts, mode="sum")


def put_rows(target: Tensor, places: Ints, rows: Tensor) -> Tensor:
    """In place. On the host, NumPy copies whole rows where torch would copy elements."""
    if devices.of(target.device).is_async:
        return target.index_copy_(0, to_device(places, target.device), rows)
    target.numpy()[places] = rows.numpy()
    return target


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _empty(shape: tuple[int, int], dtype: torch.dtype, device: devices.Device) -> Tensor:
    if device.is_async:
        return torch.empty(shape, dtype=dtype, device=device.place)
    # NumPy asks for huge pages, which suit reads that jump about.
    return torch.from_numpy(np.empty(shape, numpy_type(dtype)))


class CachedRows:
    """Whole rows in distinct slots, for an optimiser to change."""

    def __init__(self, data: Tensor, slots: Ints) -> None:
        self._data, self._slots = data, slots

    def add(self, change: Tensor) -> None:
        """In one pass over the rows."""
        self._data.index_add_(0, to_device(self._slots, change.device), change)

    @contextlib.contextmanager
    def opened(self, dim: int) -> Iterator[tuple[Tensor, ...]]:
        """Copies of the weights and of each state, which are then written back."""
        rows = self._data.index_select(0, to_device(self._slots, self._data.device))
        yield rows.split(dim, dim=1)
        put_rows(self._data, self._slots, rows)


class DeviceRows:
    """Training works on its own stream. `read` and `write` use another, from any thread."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._device = devices.of(device)
        # Made during a first evaluation under inference_mode, it must still be trainable.
        with torch.inference_mode(False):
            self._data = _empty((rows, width), dtype, self._device)
        self._stream = self._device.new_stream()
        self._used = self._device.mark()
        """Copies must follow all that training had queued when it last used the rows."""

    def read(self, slots: Ints, columns: int | None = None) -> Rows:
        with self._copying():
            rows = self._data[:, :columns].index_select(0, self._on_device(slots))
            if self._device.is_async:
                rows = self._device.to_host(rows)
        return rows.numpy()

    def change(self, slots: Ints, change: Callable[[CachedRows], None]) -> None:
        """From training."""
        change(CachedRows(self._data, slots))
        self._used = self._device.mark()

    def weights(self, slots: Ints, columns: int, out: Tensor | None = None) -> Tensor:
        """From training."""
        weights = torch.index_select(self._data[:, :columns], 0, self._on_device(slots), out=out)
        self._used = self._device.mark()
        return weights

    def write(self, slots: Ints, rows: Rows) -> None:
        if not self._device.is_async:
            self._data.numpy()[slots] = rows
            return
        with self._copying():
            self._data.index_copy_(0, self._on_device(slots), self._on_device(rows))

    def _on_device(self, values: NDArray[Any]) -> Tensor:
        return self._device.from_host(torch.as_tensor(values))

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        """Ends when the copy has, so whatever training queues afterwards needs no mark."""
        self._stream.wait_for(self._used)
        with self._stream.current():
            yield
        self._stream.mark().wait()
