"""`shard_optimizer`, and `shard_model`, which a Hugging Face Trainer then notices by itself."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.common.imports import after_import
from paceline.compat import shards
from paceline.job import session as sessions

Model = TypeVar("Model", bound=nn.Module)
Optimiser = TypeVar("Optimiser", bound=Optimizer)

_MOST_MOMENTS = 100


def shard_optimizer(optimizer: Optimiser) -> Optimiser:
    """Keep each parameter's state on one rank, chosen by free memory and speed.

    Call it on every rank. The optimiser is changed in place, and gives the same result. Its state
    is saved by `paceline.checkpoint`, and no longer by its own `state_dict`.
    """
    # Loading torch.compile's machinery takes seconds, which `import paceline` should not.
    from paceline.sharding.optimiser import divide

    divide(sessions.current(), optimizer)
    return optimizer


def shard_model(
    model: Model,
    units: Iterable[nn.Module],
    *,
    dtype: torch.dtype | None = None,
    moments: float = 2,
) -> Model:
    """Divide a model's parameters, gradients and optimiser state by what each rank can hold.

    Call it on every rank, before the optimiser is made and before `prepare`. The model is changed
    in place, moves to this rank's device, and trains as it would in one process.

    Args:
        model: It may lie on the host, in mapped files or on the meta device.
        units: Modules that are gathered one at a time, such as the layers. The rest is one more.
        dtype: The type in which floating-point parameters are to be kept.
        moments: The values that the optimiser keeps for each that trains: 2 for Adam, 0 for SGD.

    Raises:
        MemoryError: The model cannot fit. The message says how much is missing.
    """
    from paceline.sharding.model import divide

    if not isinstance(units, Iterable):
        raise TypeError(f"units must be a list of modules, not a {type(units).__name__}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point type of torch's, not {dtype!r}")
    if not (isinstance(moments, int | float) and 0 <= moments <= _MOST_MOMENTS):
        raise ValueError(f"moments must be a number from 0 to {_MOST_MOMENTS}, not {moments!r}")
    divide(sessions.current(), model, [*units], dtype, moments)
    after_import("transformers.trainer", _watch_trainers)
    return model


def _watch_trainers(module: Any) -> None:
    make = module.Trainer.__init__

    @functools.wraps(make)
    def make_and_adapt(trainer: Any, *args: Any, **kwargs: Any) -> None:
        make(trainer, *args, **kwargs)
        if shards.has_owners(trainer.model):
            from paceline.huggingface import prepare_trainer
            from paceline.trainers.trainer_shards import adapt

            adapt(prepare_trainer(trainer))

    module.Trainer.__init__ = make_and_adapt
