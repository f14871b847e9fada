"""Copying live state into plain data on the host, which training can no longer change.

Only what loads without running code is let through, so that a checkpoint which could not be read
back is refused before it is needed.

A GPU's tensors go to pinned memory, and the host does not wait for them. They are copied in
training's own stream: in another, any later kernel that changes one could tear the checkpoint.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.hardware import devices
from paceline.job import sharded

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


Replacer = Callable[[torch.Tensor, str], Any]
"""Given a tensor and where it is, what is to stand for it, or None to have it copied."""


class _Copies(dict[Any, tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, pinned: bool, replace: Replacer | None) -> None:
        self.pinned, self.replace = pinned, replace


@dataclass(frozen=True)
class Snapshot:
    """Data whose tensors may still be on their way to the host."""

    _value: Any
    _arrivals: list[devices.Mark]

    def result(self) -> Any:
        """From any thread. It waits until the data is whole."""
        for arrival in self._arrivals:
            arrival.wait()
        return self._value


def state_of(item: Any) -> Any:
    if owners := sharded.owners_of(item):
        return owners.own_state_dict()
    return item if isinstance(item, dict) else item.state_dict()


def load_state(item: Any, state: Any) -> None:
    if isinstance(item, dict):
        item.clear()
        item.update(state)
    else:
        item.load_state_dict(state)


def snapshot(
    value: Any, name: str, *, pinned: bool = True, replace: Replacer | None = None
) -> Snapshot:
    """Pinning memory can wait for a device that is stuck. Without it, the copies are waited for."""
    copies = _Copies(pinned, replace)
    copy = _copy(value, name, copies)
    places = {original.device for original, _ in copies.values() if pinned}
    return Snapshot(copy, [devices.of(place).mark() for place in places])


def _copy(value: Any, where: str, tensors: _Copies) -> Any:
    if type(value) in _PLAIN:
        return value
    replace = tensors.replace if isinstance(value, torch.Tensor) else None
    if replace and (stand_in := replace(value, where)) is not None:
        return stand_in
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return _copy_tensor(value, tensors)
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, Mapping):
        kind = type(value) if type(value) in (OrderedDict, Counter) else dict
        copy: Any = kind()
        for key, item in value.items():
            copy[_copy(key, where, tensors)] = _copy(item, f"{where}[{key!r}]", tensors)
        if kind is OrderedDict and hasattr(value, "_metadata"):  # Modules' format versions.
            copy._metadata = _copy(value._metadata, where, tensors)
        return copy
    if type(value) in (list, tuple, set):
        copies = (_copy(item, f"{where}[{index}]", tensors) for index, item in enumerate(value))
        return type(value)(value if set(map(type, value)).issubset(_PLAIN) else copies)
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold, because loading "
        "it would run code. Use tensors, numbers, strings, and lists, tuples and dicts of them."
    )


def _copy_tensor(tensor: torch.Tensor, tensors: _Copies) -> torch.Tensor:
    """Tied weights are copied, and so stored, once."""
    if tensor.layout is not torch.strided:
        return tensor.detach().to("cpu", copy=True)
    key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    if key not in tensors:
        # Holding the original keeps its address from being used again.
        device = devices.of(tensor.device) if tensors.pinned else devices.HOST
        tensors[key] = tensor, device.to_host(tensor)
    return tensors[key][1]
