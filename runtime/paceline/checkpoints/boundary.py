"""The small state as it was between two steps, for a rank that must save in the middle of the next.

The weights and the optimisers' moments need no copy, since they change only behind the gate.
"""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoints.snapshot import load_state, state_of
from paceline.common.nested import leaves
from paceline.compat import internals

_SMALL_BYTES = 1 << 20
_PLAIN = {int, float, bool, str, type(None)}


class _Secured(NamedTuple):
    copies: dict[Tensor, Tensor]
    sums: list[float]


class Boundary:
    """Counters, schedules, learning rates and buffers. A forward pass may change any of them."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = items
        modules = [item for item in items.values() if isinstance(item, nn.Module)]
        layers = [layer for module in modules for layer in module.modules()]
        self._parameters = [p for layer in layers for p in layer.parameters(recurse=False)]
        self._buffers = [(m, name) for m in layers for name, _ in m.named_buffers(recurse=False)]
        self._groups = [
            g for i in items.values() if isinstance(i, Optimizer) for g in i.param_groups
        ]
        self._others = {n: i for n, i in items.items() if not isinstance(i, nn.Module | Optimizer)}
        self._large: list[Tensor] = []
        self._versions: list[int] = []
        self._secured: _Secured | None = None

    def note(self) -> None:
        self._large = list(self._parameters)
        scalers = {name: internals.tensors_of_scaler(item) for name, item in self._others.items()}
        self._scales = [(tensor, tensor.clone()) for each in scalers.values() for tensor in each]
        states = {name: state_of(item) for name, item in self._others.items() if not scalers[name]}
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._groups]
        self._states, self._settings = self._copy([states, groups])
        buffers = {place: getattr(*place) for place in self._buffers}
        small = {p: b for p, b in buffers.items() if b is not None and self._is_small(b)}
        # One kernel for all, since a model may have hundreds.
        self._values = buffers | dict(
            zip(small, internals.clone_all([*small.values()]), strict=True)
        )
        self._originals, self._secured = buffers, None
        self._versions = [*map(internals.version, self._large)]

    def secure(self) -> None:
        """The script is to go on with a step that does not count, and may change anything.

        No optimiser changes the model's parameters then, so their sums are enough.
        """
        if self.is_intact():
            own = set(self._items["model"].parameters())
            copies = {t: t.detach().to("cpu", copy=True) for t in self._large if t not in own}
            self._secured = _Secured(copies, self._sums())

    def is_intact(self) -> bool:
        """Whether what was too large to copy is unchanged, as far as torch counts changes."""
        if self._secured:
            return self._secured.sums == self._sums()
        return self._versions == [*map(internals.version, self._large)]

    def put_back(self) -> None:
        for name, state in self._states.items():
            load_state(self._others[name], state)
        for tensor, kept in self._scales:
            tensor.copy_(kept)
        for tensor, kept in self._secured.copies.items() if self._secured else ():
            tensor.data.copy_(kept)
        for place, value in self._values.items():
            # The script may hold on to a buffer, and two modules may share one.
            buffer = self._originals[place]
            if buffer is not value and buffer.shape == value.shape and all(buffer.stride()):
                buffer.data.copy_(value)
                value = buffer
            setattr(*place, value)
        for group, settings in zip(self._groups, self._settings, strict=True):
            group.update(settings)

    def digests(self) -> dict[str, bytes]:
        """Of each item that no exchange keeps equal on all ranks."""
        own = {
            n: i for n, i in self._items.items() if n != "model" and not isinstance(i, Optimizer)
        }
        return {name: _digest(item) for name, item in own.items()}

    def _sums(self) -> list[float]:
        trained = (p for p in self._items["model"].parameters() if p.requires_grad)
        sums: list[float] = torch.stack([p.detach().sum().real.float() for p in trained]).tolist()
        return sums

    def _is_small(self, tensor: Tensor) -> bool:
        """One that is not is watched for changes."""
        if not (small := tensor.layout is torch.strided and tensor.nbytes < _SMALL_BYTES):
            self._large.append(tensor)
        return small

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone() if self._is_small(value) else value
        if isinstance(value, dict):
            other = copy.copy(value)
            for key, item in value.items():
                other[key] = self._copy(item)
            return other
        if type(value) in (list, tuple, set):
            plain = set(map(type, value)) <= _PLAIN
            return type(value)(value if plain else map(self._copy, value))
        return value


def _digest(item: Any) -> bytes:
    def plain(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            return leaf.detach().sum().item()
        return leaf if isinstance(leaf, int | float | str) else None

    state = [*item.parameters()] if isinstance(item, nn.Module) else state_of(item)
    return hashlib.sha256(repr([*map(plain, leaves(state))]).encode()).digest()
