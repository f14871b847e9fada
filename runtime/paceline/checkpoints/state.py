"""What a script has given to `checkpoint`: reading it out, and loading it back."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoints import divided, format, tables
from paceline.checkpoints.frozen import FrozenBase
from paceline.checkpoints.shard_writer import OwnPart, ShardWriter
from paceline.checkpoints.snapshot import load_state, snapshot, state_of
from paceline.checkpoints.writer import Writer
from paceline.job import sharded
from paceline.job.seams import DataPlace
from paceline.job.session import Session


class State:
    """Paceline's own `Format`. Constructing it is collective."""

    def __init__(self, items: Mapping[str, Any], session: Session, *, save_frozen: bool) -> None:
        self.items, self._peers = items, session.peers
        self.tables = tables.tables_in(items)
        self.is_divided = divided.is_divided(items)
        if self.tables and self.is_divided:
            raise ValueError("embedding tables cannot be saved beside a sharded optimiser or model")
        if self.is_divided:  # It takes seconds, which a save on SIGTERM may not have.
            importlib.import_module("paceline.checkpoints.chunks")
        self.has_shards = bool(self.tables) or self.is_divided
        self._base = None if save_frozen else FrozenBase(items["model"], self._peers)
        self._shards = ShardWriter(session) if self.has_shards else None

    @property
    def is_busy(self) -> bool:
        return bool(self._shards and self._shards.busy)

    def save(self, place: DataPlace, writer: Writer | None) -> None:
        frozen = self._base.unchanged() if self._base else {}
        if self._shards:
            self._shards.wait()
            self._shards.submit(writer, *self.divide(place, frozen), place["step"])
        elif writer:
            writer.submit(self.copy(place, frozen), place["step"])

    def wait(self) -> None:
        if self._shards:
            self._shards.wait()

    def save_alone(self, place: DataPlace, folder: Path) -> format.Contents:
        return self.copy(place, {}, pinned=False)()

    def check(self) -> None:
        """What cannot be saved should fail now, and not at the first save."""
        for name, state in self._state_dicts({}).items():
            snapshot(state, name, replace=(lambda *_: {}) if self.is_divided else None)

    def copy(
        self, place: DataPlace, frozen: dict[str, int], *, pinned: bool = True
    ) -> Callable[[], format.Contents]:
        """Start copying a replica's state as it is now. The function returned waits for that."""
        states = self._state_dicts(frozen).items()
        copies = {name: snapshot(state, name, pinned=pinned) for name, state in states}
        rest = snapshot(place, "the loader").result()
        described = {name: table.describe() for name, table in self.tables.items()}
        graded = self._with_gradients()
        return lambda: format.contents(
            {name: copy.result() for name, copy in copies.items()}, rest, described, frozen, graded
        )

    def divide(
        self, place: DataPlace, frozen: dict[str, int]
    ) -> tuple[OwnPart, Callable[[], format.Contents] | None]:
        """Collective. The same for a state with shards, and this rank's files that go beside it."""
        if self.tables:
            shards = tables.FrozenTables(self.tables)
            return shards, None if self._peers.rank else self.copy(place, frozen)
        states = self._state_dicts(frozen)
        for name, item in self.items.items():
            if owners := sharded.owners_of(item):
                states[name] = owners.divided_state_dict()
        division = divided.Division(states, keeps_rest=self._peers.rank == 0)
        rest = snapshot(place, "the loader").result()
        graded = self._with_gradients()
        return division, lambda: format.contents(division.rest(), rest, {}, frozen, graded)

    def load(self, folder: Path) -> DataPlace:
        contents = format.read(folder, mapped=self.is_divided)
        saved = contents["state"]
        if saved.keys() != self.items.keys():
            raise ValueError(f"it holds {list(saved)}, not {list(self.items)}")
        tables.read(self.tables, contents, folder)
        if (frozen := contents.get("frozen", {})) and not self._base:
            raise ValueError("it was saved without its frozen base, so pass save_frozen=False")
        if self._base:
            self._base.check(frozen)
        has_chunks = (folder / format.CHUNKS_METADATA).exists()
        for name, item in self.items.items():
            state = saved[name]
            if self.is_divided or has_chunks:
                state = divided.fitted(item, state, folder, mapped=self.is_divided)
            if name == "model" and frozen:
                state.update((k, v) for k, v in item.state_dict().items() if k in frozen)
            load_state(item, state)
        for name, numbers in contents.get("with_gradients", {}).items():
            parameters = _parameters(self.items[name])
            for parameter in map(parameters.__getitem__, numbers):
                parameter.grad = torch.zeros_like(parameter, dtype=_gradient_type(parameter))
        place: DataPlace = snapshot(contents["loop"], "the loader").result()
        return place

    def _with_gradients(self) -> dict[str, list[int]]:
        """An optimiser steps a parameter whose gradient was zeroed, and skips one that has none."""
        return {
            name: [
                number
                for number, parameter in enumerate(_parameters(item))
                if parameter.grad is not None and not parameter.grad.is_sparse
            ]
            for name, item in self.items.items()
            if isinstance(item, Optimizer)
        }

    def _state_dicts(self, frozen: Mapping[str, int]) -> dict[str, Any]:
        states = {name: state_of(item) for name, item in self.items.items()}
        for name in frozen:
            del states["model"][name]
        return states


def gradients_held(model: nn.Module) -> list[tuple[bool, bool]]:
    """Whether each parameter trains, and whether it has a gradient, which is zero between steps."""
    return [(p.requires_grad, not (p.grad is None or p.grad.is_sparse)) for p in model.parameters()]


def hold_gradients(model: nn.Module, held: list[tuple[bool, bool]]) -> None:
    for parameter, (trains, has_gradient) in zip(model.parameters(), held, strict=True):
        parameter.requires_grad_(trains)
        if has_gradient:
            parameter.grad = torch.zeros_like(parameter, dtype=_gradient_type(parameter))


def _parameters(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _gradient_type(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype
