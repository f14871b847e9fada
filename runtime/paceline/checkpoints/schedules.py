"""Keeping a learning rate's curve when a run is resized.

A checkpoint holds all of a schedule but a `LambdaLR`'s functions. Scripts compute those from the
number of processes, so a run's first attempt writes down their values.
"""

import contextlib
import functools
import io
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from paceline.checkpoints.format import CheckpointError
from paceline.checkpoints.run_folder import RunFolder
from paceline.training.loop import Loop

VERSION = 1
FILE = "schedules.pt"

_MOST, _IF_UNKNOWN = 1 << 21, 1 << 17

Curve = Callable[[int], float]


def keep(loop: Loop, items: Mapping[str, Any], folder: RunFolder) -> None:
    """Collective. Before a run's first step."""
    found, ranks = [*_with_functions(items.values())], loop.peers.size
    if not (found and folder.store):
        return
    file = folder.store.root / FILE
    if not loop.peers.from_first(folder.checkpoint and file.exists() and not folder.is_handed_on):
        if loop.peers.rank == 0:
            # Accelerate steps a schedule once for each process.
            count = min((loop.session.progress.total_steps or _IF_UNKNOWN) * ranks + 2, _MOST)
            values_of = functools.cache(functools.partial(_values, count))
            curves = [[*map(values_of, schedule.lr_lambdas)] for schedule in found]
            torch.save({"version": VERSION, "ranks": ranks, "curves": curves}, data := io.BytesIO())
            with contextlib.suppress(OSError):  # The first save will say so.
                folder.store.put(FILE, data.getvalue())
        return
    restore(items, folder, None if loop.peers.generation else ranks)


def restore(items: Mapping[str, Any], folder: RunFolder, ranks: int | None) -> None:
    """For a script that has computed its schedules for so many ranks, if that is known."""
    assert folder.store is not None
    if not (found := [*_with_functions(items.values())]):
        return
    saved = torch.load(folder.store.root / FILE, weights_only=True)
    for schedule, curves in zip(found, saved["curves"] * (saved["ranks"] != ranks), strict=False):
        schedule.lr_lambdas = [*map(_as_before, schedule.lr_lambdas, curves)]


def _with_functions(items: Iterable[Any]) -> Iterator[LambdaLR]:
    for item in items:
        schedule = getattr(item, "scheduler", item)
        if isinstance(schedule, LambdaLR):
            yield schedule
        yield from _with_functions(getattr(schedule, "_schedulers", ()))


def _values(count: int, curve: Curve) -> torch.Tensor:
    """An object's attributes are in the checkpoint, and calling it might change them."""
    values: list[float] = []
    if isinstance(curve, functools.partial | types.FunctionType | types.MethodType):
        with contextlib.suppress(Exception):  # It need not be defined beyond the last step.
            values.extend(float(curve(step)) for step in range(count))
    return torch.tensor(values, dtype=torch.float64)


def _as_before(curve: Curve, values: torch.Tensor) -> Curve:
    def earlier(step: int) -> float:
        if step >= len(values):
            raise CheckpointError(
                "the learning rate's schedule depends on the number of processes, and is known "
                f"only for {len(values)} steps. Resume with as many as the run began with."
            )
        return float(values[step])

    now = _values(len(values), curve)
    return curve if len(now) == len(values) and now.allclose(values, 1e-12, 0) else earlier
