"""What a rank must have heard from the others, to write a whole checkpoint without them.

It is gathered as a pass begins and after each save. A survivor's checkpoint is that place in the
data, and a number of batches to skip.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoints.moments import Contents, Moment, Values
from paceline.checkpoints.snapshot import snapshot
from paceline.common.nested import tensors_in
from paceline.job.seams import DataPlace
from paceline.sampling import randomness
from paceline.training.loop import Loop

_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Census:
    rank: int
    place: DataPlace
    passes: int
    first_ranks_own: Values
    """Where rank 0's state is not this rank's."""
    sums: dict[str, float]
    """Of the items that are too large to send."""
    only_first_rank_has: frozenset[str]
    """Those of them that rank 0 has changed, and this rank has not."""

    def place_at(self, step: int, position: int, own: randomness.State) -> DataPlace:
        then = self.place["random"]
        place = self.place.copy()
        place["random"] = [randomness.presumed(theirs, then[self.rank], own) for theirs in then]
        place["step"], place["position"] = step, position
        place["skip"] = position - self.place["position"]
        return place


def take(loop: Loop, contents: Contents, before: Census | None) -> Census:
    """Collective."""
    place = snapshot(loop.join(loop.place()), "the loader").result()
    values = Moment(contents, device_is_async=False).values()
    large = {path[0]: _tensors_of(values, path[0]) for path in values if _is_large(values[path])}
    large |= {n: [*m.parameters()] for n, m in contents.modules.items() if m is not loop.model}
    sums = {name: _sum(tensors) for name, tensors in large.items()}
    changed = {name for name in sums if before and sums[name] != before.sums.get(name, sums[name])}
    small = {path: on_host(value) for path, value in values.items() if path[0] not in large}
    firsts, changed_on_first = loop.peers.from_first((small, changed))
    return Census(
        loop.peers.rank,
        place,
        loop.passes,
        {path: v for path, v in firsts.items() if path not in small or differ(v, small[path])},
        sums,
        frozenset(changed_on_first - changed).union(before.only_first_rank_has if before else ()),
    )


def differ(one: Any, other: Any) -> bool:
    return bool(_comparable(one) != _comparable(other))


def on_host(value: Any) -> Any:
    if type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
        return type(value)(map(on_host, value))
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _sum([value]) if _is_large(value) else repr(value.tolist())
    if type(value) in (list, tuple):
        return list(map(_comparable, value))
    return value if isinstance(value, set) else pickle.dumps(value)


def _is_large(value: Any) -> bool:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(value)) >= _MOST_BYTES


def _tensors_of(values: Values, name: str) -> list[Tensor]:
    return list(tensors_in([value for path, value in values.items() if path[0] == name]))


def _sum(tensors: list[Tensor]) -> float:
    sums = [tensor.detach().sum().abs().nan_to_num().double().cpu() for tensor in tensors]
    return float(torch.stack(sums).sum()) if sums else 0.0
