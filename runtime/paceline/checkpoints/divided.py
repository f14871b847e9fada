"""State that is divided between the ranks, by FSDP or among owners.

In `state.pt`, a stub stands where each such tensor would be, and names it in the ranks' files. Any
checkpoint loads into any script: a stub into a whole tensor, or a whole tensor into a shard.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoints.snapshot import snapshot, state_of
from paceline.common.nested import tensors_in
from paceline.compat import shards
from paceline.compat.shards import Chunk
from paceline.hardware import devices
from paceline.job import sharded
from paceline.job.peers import Peers

_STUB = "paceline.divided"


def is_divided(state: Mapping[str, Any]) -> bool:
    items = state.values()
    return any(map(sharded.owners_of, items)) or any(
        map(shards.is_divided, tensors_in([_tensors_of(item) for item in items]))
    )


class Division:
    """A snapshot of state dicts, in which each rank copies only its own chunks."""

    def __init__(self, states: Mapping[str, Any], *, keeps_rest: bool) -> None:
        self._chunks: dict[str, Chunk] = {}
        self._stubs: dict[object, dict[str, Any]] = {}
        self._keeps_rest = keeps_rest
        self._copies = {name: snapshot(s, name, replace=self._stub) for name, s in states.items()}
        self._arrivals = [devices.of(place).mark() for place in _places(states)]

    def write(self, folder: Path, peers: Peers) -> dict[str, str] | OSError:
        """From any thread. It waits until the chunks have reached the host."""
        from paceline.checkpoints import chunks  # It takes seconds to import.

        for arrival in self._arrivals:
            arrival.wait()
        return chunks.write(folder, self._chunks, peers)

    def close(self) -> None:
        self._chunks.clear()

    def rest(self) -> dict[str, Any]:
        """Rank 0's is whole."""
        return {name: copy.result() for name, copy in self._copies.items()}

    def _stub(self, tensor: Tensor, where: str) -> dict[str, Any] | None:
        if not shards.is_divided(tensor):
            return None if self._keeps_rest else {}
        identity = shards.identity(tensor)
        if identity not in self._stubs:  # Tied weights are stored once.
            self._stubs[identity] = {_STUB: where, "shape": tensor.shape, "dtype": tensor.dtype}
            chunk = shards.chunk_of(tensor)
            if chunk.values.numel() and shards.is_first_replica(tensor):
                copy = devices.of(chunk.values.device).to_host(chunk.values)
                self._chunks[where] = chunk._replace(values=copy)
        return self._stubs[identity]


def fitted(item: Any, saved: Any, folder: Path, *, mapped: bool) -> Any:
    """What `item` can load, given what was saved for it. `mapped` tensors lie in a file."""
    filling = _Filling(folder, in_place=isinstance(item, nn.Module), mapped=mapped)
    if isinstance(item, Optimizer):
        return filling.done(_for_optimiser(item, saved, filling.fit))
    return filling.done(filling.fit(saved, state_of(item)))


def whole(saved: Any, folder: Path) -> Any:
    filling = _Filling(folder, in_place=False, mapped=True)
    return filling.done(filling.fit(saved, None))


class _Filling:
    def __init__(self, folder: Path, *, in_place: bool, mapped: bool) -> None:
        self._folder, self._in_place, self._mapped = folder, in_place, mapped
        self._rounds: list[dict[str, Chunk]] = []
        """A tensor that was tied may now be read into several."""

    def fit(self, saved: Any, like: Any) -> Any:
        """`like` is the live value in the same place, if there is one."""
        if isinstance(saved, dict) and _STUB in saved:
            target = self._target(saved["shape"], saved["dtype"], like)
            if not (free := [chunks for chunks in self._rounds if saved[_STUB] not in chunks]):
                self._rounds += (free := [{}])
            free[0][saved[_STUB]] = shards.chunk_of(target)
            return target
        if isinstance(saved, Tensor):
            return self._fit_tensor(saved, like)
        if isinstance(saved, dict):
            for key, value in saved.items():
                saved[key] = self.fit(value, like.get(key) if isinstance(like, Mapping) else like)
        elif type(saved) in (list, tuple) and any(isinstance(v, Tensor | dict) for v in saved):
            alike = isinstance(like, list | tuple) and len(like) == len(saved)
            return type(saved)(map(self.fit, saved, like if alike else [like] * len(saved)))
        return saved

    def done(self, fitted: Any) -> Any:
        if self._rounds:
            from paceline.checkpoints import chunks  # It takes seconds to import.

            for wanted in self._rounds:
                chunks.read(self._folder, wanted)
        return fitted

    def _fit_tensor(self, saved: Tensor, like: Any) -> Tensor:
        if not (shards.is_divided(like) and like.shape == saved.shape and saved.ndim):
            return saved.clone() if self._mapped and not self._in_place else saved
        target = self._target(saved.shape, saved.dtype, like)
        values, offsets, _ = shards.chunk_of(target)
        spans = zip(offsets, values.shape, strict=True)
        values.copy_(saved[tuple(slice(start, start + length) for start, length in spans)])
        return target

    def _target(self, shape: torch.Size, dtype: torch.dtype, like: Any) -> Tensor:
        fits = isinstance(like, Tensor) and like.shape == shape
        if fits and self._in_place:
            return like  # type: ignore[no-any-return]
        if fits and shards.is_divided(like):
            return torch.empty_like(like.detach(), dtype=dtype)
        return torch.empty(shape, dtype=dtype)


def _for_optimiser(optimiser: Optimizer, saved: Any, fit: Callable[[Any, Any], Any]) -> Any:
    """An entry that has its parameter's shape is sharded like it."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    live = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    if len(numbers) != len(live):
        raise ValueError(f"its optimiser has {len(numbers)} parameters, and not {len(live)}")
    held = {n: parameter for n, parameter in zip(numbers, live, strict=True) if n in saved["state"]}
    owners = sharded.owners_of(optimiser)
    own = owners.own_among([*held.values()]) if owners else [True] * len(held)
    state = {
        n: fit(saved["state"][n], held[n]) for n, is_own in zip(held, own, strict=True) if is_own
    }
    return fit(saved | {"state": {}}, None) | {"state": state}


def _tensors_of(item: Any) -> Any:
    return item.param_groups if isinstance(item, Optimizer) else state_of(item)


def _places(states: Mapping[str, Any]) -> set[torch.device]:
    return {shards.local(tensor).device for tensor in tensors_in(states)}
