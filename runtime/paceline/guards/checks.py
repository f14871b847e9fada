"""Refusing what would train wrongly in silence. Every message gives the fix."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from paceline import sharded
from paceline.gradients import ddp
from paceline.gradients.attached import is_prepared

_KEEP_SHARDING = (
    "prepare keeps a whole replica on every rank. Pass the plain model, or if it does not fit one "
    "device, keep the sharding and call paceline.report instead of prepare."
)


def check_models(models: Sequence[nn.Module], *, again: bool = False) -> None:
    """`again` allows those that a trainer's earlier run has prepared."""
    for model in models:
        _check_model(model, again=again)
    _check_devices(nn.ModuleList(models))
    held = [parameter for model in models for parameter in model.parameters()]
    if len({id(p) for p in held if p.requires_grad}) < sum(p.requires_grad for p in held):
        raise ValueError("two of the models share a parameter. Put both in one module.")


def _check_model(model: nn.Module, *, again: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if wrapper := ddp.within(model):
        ddp.check(wrapper)
        if sharded.within(model):
            raise ValueError("a model with embedding tables needs no DDP. Remove the wrapper.")
    for module in model.modules():
        if isinstance(module, DistributedDataParallel | DataParallel) and module is not wrapper:
            raise ValueError(
                f"the model has a part that is wrapped in {type(module).__name__}. Remove the "
                "wrapper, since prepare does its work, or pass a list of whole DDP models."
            )
        if is_prepared(module) and not again:
            raise ValueError(
                "the model is already prepared. For an evaluation loader, use paceline.split."
            )
        if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel", "FSDPModule"):
            raise ValueError(f"the model is sharded with FSDP, and {_KEEP_SHARDING}")
    for name, parameter in model.named_parameters():
        if _is_a(parameter, "torch.distributed.tensor", "DTensor"):
            raise ValueError(f"parameter {name!r} is sharded, and {_KEEP_SHARDING}")
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"parameter {name!r} has no values yet. Load the weights, or run one batch "
                "through lazy layers, before prepare."
            )


def _check_devices(model: nn.Module) -> None:
    devices = {parameter.device for parameter in model.parameters() if parameter.requires_grad}
    if not devices:
        raise ValueError("the model has no parameter that requires a gradient")
    if len(devices) > 1:
        raise ValueError(
            f"the model lies on several devices ({', '.join(sorted(map(str, devices)))}). "
            "Move it to paceline.init().device before prepare."
        )


def check_loader(loader: DataLoader[Any]) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"the loader must be a torch.utils.data.DataLoader, not a {type(loader).__name__}"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"{type(loader).__name__} has its own __iter__, which Paceline would bypass. Pass a "
            "plain DataLoader, and move that work into its collate_fn or the loop."
        )
    if loader.batch_sampler is None:
        raise ValueError(
            "with batch_size=None the loader hands out ready-made batches, which cannot be "
            "divided. Let the data set give single samples, and set batch_size or batch_sampler."
        )


def _is_a(value: object, module: str, *names: str) -> bool:
    """`isinstance`, without importing a large module that the script has not."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))
