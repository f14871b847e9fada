"""The random state of a process and of its loader, as plain data that a checkpoint can hold."""

import contextlib
import hashlib
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline.hardware import devices
from paceline.sampling.source import samplers_of

State = dict[str, Any]

GLOBAL = "python", "numpy", "torch"
"""The host's global generators, by their names in a `State`."""

PRELOAD = "preload"
"""A saved `State` may have another under this name, in which the next batch was loaded."""


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    """The torch generators that decide the loader's order, beside the global one."""
    found = [getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader))]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def capture(generators: Sequence[torch.Generator]) -> State:
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state(),
        "cuda": devices.gpu_random_state(),
        "generators": [generator.get_state() for generator in generators],
    }


def restore(state: State, generators: Sequence[torch.Generator]) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    devices.set_gpu_random_state(state["cuda"])
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)


def presumed(theirs: State, own_then: State, own_now: State) -> State:
    """Another rank's state now, from what both had earlier and what this one has drawn since.

    A stream of its own that has moved on cannot be followed. It is marked, to be seeded afresh.
    """
    # Only a rank itself knows the state in which it loaded its next batch.
    marked = theirs.get("stale", ())
    theirs = {name: state for name, state in theirs.items() if name not in (PRELOAD, "stale")}
    alike = [name for name in theirs if _is_same(theirs[name], own_then[name])]
    moved = [name for name in theirs if not _is_same(own_now[name], own_then[name])]
    stale = [name for name in theirs if name in (*moved, *marked) and name not in alike]
    return theirs | {name: own_now[name] for name in alike} | {"stale": stale}


def refresh(state: State, rank: int, step: int) -> None:
    """After `restore`, or a stream that `presumed` has marked would repeat its numbers."""
    seed, stale = derive_seed(torch.initial_seed(), rank, step), state.get("stale", ())
    if "python" in stale:
        random.seed(seed)
    if "numpy" in stale:
        np.random.seed(seed % 2**32)
    if "torch" in stale:
        torch.default_generator.manual_seed(seed)
    if "cuda" in stale:
        devices.seed_gpu(seed)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.equal(other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is type(other) and bool(one == other)


@contextlib.contextmanager
def kept(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace."""
    before = capture(generators)
    try:
        yield
    finally:
        restore(before, generators)


@contextlib.contextmanager
def aside(*occasion: int) -> Iterator[None]:
    """Inside, torch draws from another stream. Ranks whose own were alike stay so."""
    host, gpu = torch.get_rng_state(), devices.gpu_random_state()
    torch.default_generator.manual_seed(seed := derive_seed(torch.initial_seed(), *occasion))
    devices.seed_gpu(seed)
    try:
        yield
    finally:
        torch.set_rng_state(host)
        devices.set_gpu_random_state(gpu)


def seed_all(seed: int) -> None:
    """The host's global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def fingerprints() -> tuple[int, ...]:
    """For each of `GLOBAL`, a number that is equal in processes where it would draw the same."""
    state = capture(())
    state["torch"] = state["torch"].tolist()
    return tuple(zlib.crc32(repr(state[name]).encode()) for name in GLOBAL)


def derive_seed(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def diverge(rank: int, step: int) -> None:
    """Give this rank its own torch stream, or ranks seeded alike would draw the same dropout."""
    torch.manual_seed(derive_seed(torch.initial_seed(), rank, step))
