"""What the script made from unequal random state before `prepare`, beside the model and the data.

That may be a teacher, a copy for averaging, a loss with parameters, or a fixed projection. It is
looked for in the variables of the functions that led to `prepare`.
"""

import inspect
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.common.log import logger
from paceline.gradients.replication import copy_from
from paceline.guards.data import summarise
from paceline.job.peers import Peers
from paceline.sampling import randomness

# A longer list holds samples, which the check of the data covers.
_LONGEST_LIST = 64


def make_alike(model: nn.Module, peers: Peers) -> None:
    """Collective. Networks and parameters take rank 0's values, and other tensors are named."""
    if len(set(peers.gather(randomness.fingerprints()))) == 1:
        return
    shared: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, value in {"the model": model, **_variables()}.items():
        for path, tensor, is_shared in _arrays(name, value):
            (shared if is_shared else others)[path] = tensor
    if odd := _differing(shared, peers):
        copy_from(0, (shared[name] for name in odd))
        if peers.rank == 0:
            logger.info("the ranks differed in %s, and all now have rank 0's values", _list(odd))
    if (odd := _differing(others, peers)) and peers.rank == 0:
        logger.warning(
            "the ranks are not seeded alike, and differ in %s. If training uses that, its result "
            "is not that of one process. Set the same seed on every rank before making it.",
            _list(odd),
        )


def summaries(model: nn.Module) -> dict[str, float]:
    """Not collective. A number for each array that is not one of the model's own."""
    own = {*map(id, model.parameters()), *map(id, model.buffers())}
    named = {"the model": model, **_variables()}.items()
    found = (each for name, value in named for each in _arrays(name, value))
    return {path: summarise(array)[0] for path, array, _ in found if id(array) not in own}


def differ(summary: dict[str, float], peers: Peers) -> str | None:
    """Collective. The name of one that is not the same on all ranks."""
    first, *others = peers.gather(summary)
    pairs = (
        (name, first[name], other[name]) for other in others for name in other if name in first
    )
    return next((n for n, a, b in pairs if not np.isclose(a, b, 1e-5, 0, equal_nan=True)), None)


def _variables() -> dict[str, Any]:
    frames = list(_script_frames())
    found = dict(frames[0].f_globals) if frames else {}
    for frame in reversed(frames):
        found |= (variables := frame.f_locals)
        # Before Python 3.13 this is a copy, which would keep what the script deletes.
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
            variables.clear()
    members = getattr(found.get("self"), "__dict__", {})
    found |= {f"self.{name}": value for name, value in members.items()}
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _script_frames() -> Iterator[FrameType]:
    """From the innermost, those in the main script and in the module that called Paceline."""
    frame, caller = inspect.currentframe(), None
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] != "paceline":
            caller = caller or module
            if module in (caller, "__main__"):
                yield frame
        frame = frame.f_back


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each with its name, and whether it is part of a network that all ranks must share."""
    if isinstance(value, nn.Module):
        for path, module in value.named_modules(prefix=name):
            members = {**vars(module), **dict(module.named_parameters(recurse=False))}
            for member, tensor in (members | dict(module.named_buffers(recurse=False))).items():
                if _is_plain(tensor):
                    yield f"{path}.{member}", tensor, True
    elif isinstance(value, Optimizer):
        held = (parameter for group in value.param_groups for parameter in group["params"])
        yield from ((f"{name}[{n}]", p, True) for n, p in enumerate(held) if _is_plain(p))
    elif _is_plain(value) and value.is_leaf and value.requires_grad:
        yield name, value, True
    elif (_is_plain(value) or type(value) is np.ndarray) and math.prod(value.shape) > 1:
        yield name, value, False
    elif type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST and "[" not in name:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}[{key!r}]", item)


def _is_plain(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.layout is torch.strided and not (value.is_meta or value.is_nested)


def _differing(arrays: dict[str, Any], peers: Peers) -> list[str]:
    """Collective. Those that all ranks have in one shape and type, but with other values."""
    own = {
        name: ((tuple(a.shape), str(a.dtype), getattr(a, "is_cpu", True)), summarise(a)[0])
        for name, a in arrays.items()
    }
    first, *others = peers.gather(own)
    return [
        name
        for name, (kind, value) in first.items()
        if all(name in other and other[name][0] == kind for other in others)
        and any(not math.isclose(other[name][1], value, rel_tol=1e-5) for other in others)
    ]


def _list(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
