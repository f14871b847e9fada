"""Trying a small copy of an optimiser, to see whether it updates each parameter by itself."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.common.nested import tensors_in

_STEPS, _SIDE = 3, 4


def rehearse(optimiser: Optimizer) -> float:
    """Raise unless it does. Returns the bytes of its state for each byte of a parameter."""
    name = type(optimiser).__name__
    closure = inspect.signature(type(optimiser).step).parameters.get("closure")
    if not (closure and closure.default is inspect.Parameter.empty):
        (together, state_per_byte), (alone, _) = (_steps(optimiser, every) for every in (1, 2))
        if all(a.allclose(b, rtol=1e-3, atol=0) for a, b in zip(together[::2], alone, strict=True)):
            return state_per_byte
    raise ValueError(
        f"{name} needs all parameters at once, so its state cannot be divided between the ranks"
    )


def _steps(optimiser: Optimizer, every: int) -> tuple[list[Tensor], float]:
    """How far the parameters move, if only one in `every` has a gradient."""
    small, parameters = _small_copy(optimiser)
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]):
        for step in range(_STEPS):
            for number, parameter in enumerate(parameters):
                # The larger gradients of the others would show in a norm over all.
                values = torch.randn(parameter.shape, generator=generator) * (1 + 99 * (number % 2))
                gradient = values.to(parameter) + 1 + step
                sparse = isinstance(small, torch.optim.SparseAdam)
                gradient = gradient.to_sparse() if sparse else gradient
                parameter.grad = None if number % every else gradient
            small.step()
    state = sum(t.numel() * t.itemsize for t in tensors_in([*small.state.values()]) if t.ndim)
    moved = [(parameter.detach() - 1).float() for parameter in parameters[::every]]
    return moved, state / max(sum(parameter.nbytes for parameter in parameters), 1)


def _corner(tensor: Tensor) -> Tensor:
    whole = tensor.detach().to_dense()
    return whole[(slice(_SIDE),) * whole.ndim]


def _small_copy(optimiser: Optimizer) -> tuple[Optimizer, list[Tensor]]:
    stand_ins: dict[int, Any] = {}
    parameters: list[Tensor] = []
    for group in optimiser.param_groups:
        for parameter in group["params"]:
            parameters.append(nn.Parameter(torch.ones_like(_corner(parameter))))
            stand_ins[id(parameter)] = parameters[-1]
    # Some, such as Adagrad, make their state when they are made.
    stand_ins |= {id(t): _corner(t).clone() for t in tensors_in([*optimiser.state.values()])}
    small = object.__new__(type(optimiser))
    stand_ins[id(optimiser)] = small
    for name, value in vars(optimiser).items():
        if name.endswith("_hooks"):
            vars(small)[name] = type(value)()
        elif name != "step":  # A schedule's wrapper, which would step the original.
            vars(small)[name] = copy.deepcopy(value, stand_ins)
    for group in small.param_groups:
        if isinstance(group.get("lr"), float):  # A warm-up starts at zero.
            group["lr"] = max(group["lr"], group.get("initial_lr", 0.0), 0.01)
    return small, parameters
