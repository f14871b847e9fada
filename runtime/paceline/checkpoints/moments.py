"""The state between two steps, noted cheaply enough to do so after each.

Large tensors are not copied. They change only from an optimiser's step on, so until then what is
small can be put back beside them.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.compat import internals
from paceline.job import sharded

_SMALL_BYTES = 1 << 20

Values = dict[tuple[Any, ...], Any]
"""By the name of an item of the state, and then the keys that lead to the value."""


class Contents:
    """What the state holds. Walking a model at every step would cost too much."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.modules = {name: item for name, item in state.items() if isinstance(item, nn.Module)}
        self.optimisers = [item for item in state.values() if isinstance(item, Optimizer)]
        self.others = {n: i for n, i in state.items() if not isinstance(i, nn.Module | Optimizer)}
        layers = [layer for module in self.modules.values() for layer in module.modules()]
        self.parameters = [p for layer in layers for p in layer.parameters(recurse=False)]
        self.buffers = [(m, name) for m in layers for name, _ in m.named_buffers(recurse=False)]


class Moment:
    def __init__(self, contents: Contents, *, device_is_async: bool) -> None:
        """On a device that lags, the host may count later steps before this one is done."""
        self._contents = contents
        self._large: list[Tensor] = list(contents.parameters)
        self._small: list[Tensor] = []
        self._buffers = [self._keep(getattr(*buffer)) for buffer in contents.buffers]
        self._others = self._pickle({name: state_of(i) for name, i in contents.others.items()})
        self._groups = [self._pickle(_settings(optimiser)) for optimiser in contents.optimisers]
        self._counts = [self._count(o) for o in contents.optimisers] if device_is_async else []
        self._small = internals.clone_all(self._small)
        self._versions = list(map(internals.version, self._large))

    def is_intact(self) -> bool:
        """Whether no large tensor has been changed since, as far as torch counts changes."""
        return self._versions == list(map(internals.version, self._large))

    def values(self) -> Values:
        """Those of all but modules and optimisers."""
        return dict(_flattened(self._unpickle(self._others), ()))

    def put_back(self, instead: Values) -> None:
        """Make the live state that of this moment, but for the values given."""
        contents, others = self._contents, self._unpickle(self._others)
        for (*parents, key), value in instead.items():
            holder = others
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[key] = value
        for name, item in contents.others.items():
            load_state(item, others[name])
        for buffer, kept in zip(contents.buffers, self._buffers, strict=True):
            setattr(*buffer, self._take(kept))
        for optimiser, groups in zip(contents.optimisers, self._groups, strict=True):
            for group, settings in zip(
                optimiser.param_groups, self._unpickle(groups), strict=False
            ):
                group.update(settings)
        for optimiser, counts in zip(contents.optimisers, self._counts, strict=False):
            optimiser.state.clear()
            for parameter, entries in counts.items():
                optimiser.state[parameter] = {name: self._take(v) for name, v in entries.items()}

    def _count(self, optimiser: Optimizer) -> dict[Tensor, dict[str, Any]]:
        """Its step counts lie on the host, and its moments on the device."""
        return {
            parameter: {
                name: self._keep(value) if isinstance(value, Tensor) and not value.ndim else value
                for name, value in entries.items()
            }
            for parameter, entries in optimiser.state.items()
        }

    def _keep(self, tensor: Tensor | None) -> "_Kept | None":
        if tensor is None:
            return None
        is_small = tensor.layout is torch.strided and tensor.nbytes < _SMALL_BYTES
        among = self._small if is_small else self._large
        among.append(tensor)
        return _Kept(is_small, len(among) - 1)

    def _take(self, value: Any) -> Any:
        if not isinstance(value, _Kept):
            return value
        return (self._small if value.is_small else self._large)[value.number]

    def _pickle(self, value: Any) -> bytes:
        """Pickling is the quickest deep copy of a long list of numbers."""

        def reduce(tensor: Tensor) -> Any:
            kept = self._keep(tensor)
            assert kept is not None
            return _Kept, (kept.is_small, kept.number)

        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {Tensor: reduce, nn.Parameter: reduce}
        pickler.dump(value)
        return file.getvalue()

    def _unpickle(self, pickled: bytes) -> Any:
        return _Unpickler(pickled, lambda *kept: self._take(_Kept(*kept))).load()


class _Kept:
    """Where a tensor is among a moment's."""

    def __init__(self, is_small: bool, number: int) -> None:
        self.is_small, self.number = is_small, number


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensor: Callable[[bool, int], Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensor = tensor

    def find_class(self, module: str, name: str) -> Any:
        is_tensor = (module, name) == (__name__, _Kept.__name__)
        return self._tensor if is_tensor else super().find_class(module, name)


def load_state(item: Any, state: Any) -> None:
    if isinstance(item, dict):
        item.clear()
        item.update(state)
    else:
        item.load_state_dict(state)


def state_of(item: Any) -> Any:
    if owners := sharded.owners_of(item):
        return owners.own_state_dict()
    return item if isinstance(item, dict) else item.state_dict()


def _settings(optimiser: Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimiser.param_groups]


def _flattened(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, (*path, key))
    else:
        yield path, value
