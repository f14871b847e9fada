"""The optimisers of rows. Each does to a row what torch's of the same name does to a sparse one.

Their state is kept in the row, so it is cached, written back and saved with it.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.embedding.device_rows import CachedRows
from paceline.embedding.modules import tables_of
from paceline.embedding.shard import Rule


class _RowOptimiser(Optimizer, ABC):
    _step_supports_amp_scaling = True
    """So a GradScaler leaves unscaling to `step`, since it cannot reach the rows' gradients."""

    def __init__(self, model: nn.Module, rule: Rule, **defaults: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"pass the model or one of its tables, not a {type(model).__name__}")
        tables = tables_of(model)
        if not tables:
            raise ValueError("the model has no paceline.embedding table; use torch's optimisers")
        for name, value in {**defaults, "initial_accumulator_value": rule.start}.items():
            if name != "betas" and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}")
        super().__init__([table.holding.handle for table in tables], defaults)
        self._tables = tables
        for table in tables:
            table.holding.rule = rule

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send the rows' gradients to their owners, which update them. All ranks call it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale = getattr(self, "grad_scale", 1.0)
        if scale is None:
            raise RuntimeError("scaler.unscale_ cannot reach a table's rows; just call scaler.step")
        skipped = bool(getattr(self, "found_inf", False))
        for table in self._tables:
            if skipped:
                table.drop_gradients()
            # A copy, since some rows are updated after a scheduler has moved on.
            group = {**self.param_groups[0], "lr": float(self.param_groups[0]["lr"])}
            table.step(functools.partial(self._scaled_update, group, float(scale)))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for table in self._tables:
            table.drop_gradients()

    def _scaled_update(
        self, group: dict[str, Any], scale: float, step: int, gradient: Tensor, rows: CachedRows
    ) -> None:
        self._update(rows, gradient if scale == 1 else gradient.div_(scale), group, step)

    @abstractmethod
    def _update(self, rows: CachedRows, gradient: Tensor, group: dict[str, Any], step: int) -> None:
        """It may overwrite `gradient`."""


class SGD(_RowOptimiser):
    """For every table in `model`, which may itself be one."""

    def __init__(self, model: nn.Module, *, lr: float = 1e-3) -> None:
        super().__init__(model, Rule("SGD"), lr=lr)

    def _update(self, rows: CachedRows, gradient: Tensor, group: dict[str, Any], step: int) -> None:
        rows.add(gradient.mul_(-group["lr"]))


class Adagrad(_RowOptimiser):
    """For every table in `model`. It doubles the size of a row."""

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 1e-2,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(model, Rule("Adagrad", 1, initial_accumulator_value), lr=lr, eps=eps)

    def _update(self, rows: CachedRows, gradient: Tensor, group: dict[str, Any], step: int) -> None:
        with rows.opened(gradient.shape[1]) as (weights, squares):
            squares.addcmul_(gradient, gradient)
            weights.addcdiv_(gradient, squares.sqrt().add_(group["eps"]), value=-group["lr"])


class SparseAdam(_RowOptimiser):
    """For every table in `model`. It triples the size of a row."""

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        super().__init__(model, Rule("SparseAdam", 2), lr=lr, betas=betas, eps=eps)

    def _update(self, rows: CachedRows, gradient: Tensor, group: dict[str, Any], step: int) -> None:
        first, second = group["betas"]
        size = group["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        with rows.opened(gradient.shape[1]) as (weights, mean, square):
            mean.lerp_(gradient, 1 - first)
            square.lerp_(gradient.square(), 1 - second)
            weights.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-size)
