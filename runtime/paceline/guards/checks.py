"""Refusing what would train wrongly in silence. Every message gives the fix."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from paceline.compat import fsdp2, shards
from paceline.gradients import ddp
from paceline.gradients.attached import is_prepared
from paceline.job import sharded

_ALONE = "To keep it, with even shares, call paceline.report instead of prepare."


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
        if fsdp2.is_fsdp1(module):
            raise ValueError(f"the model is sharded with FSDP1. Use fully_shard. {_ALONE}")
    _check_sharding(model)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"parameter {name!r} has no values yet. Load the weights, or run one batch "
                "through lazy layers, before prepare."
            )


def check_reduction(model: nn.Module) -> None:
    """That its own DDP or FSDP adds up the gradients of all ranks, and does no more."""
    if wrapper := ddp.within(model):
        ddp.check(wrapper)
    _check_sharding(model)


def _check_sharding(model: nn.Module) -> None:
    groups = fsdp2.groups_of(model)
    for group in groups:
        fsdp2.check(group)
        group.reshard()  # A forward pass with no backward one leaves the root gathered.
    managed: set[Any] = {p for group in groups for p in fsdp2.sharded_parameters(group)}
    foreign = (p for p in model.parameters() if fsdp2.is_distributed(p) and p not in managed)
    if any(map(fsdp2.is_tensor_parallel, groups)) or next(foreign, None) is not None:
        raise ValueError(
            f"the model uses tensor parallelism, whose ranks must hold the same samples. {_ALONE}"
        )
    if any(parameter.device_mesh.size() != dist.get_world_size() for parameter in managed):
        raise ValueError(
            f"the model is sharded over only some ranks, as under pipeline parallelism. {_ALONE}"
        )
    if not shards.within(model):
        return
    for name, parameter in model.named_parameters():
        is_sharded = parameter in managed if groups else shards.is_divided(parameter)
        if parameter.requires_grad and not is_sharded:
            raise ValueError(
                f"parameter {name!r} is not sharded like the rest, so its gradient would be this "
                f"rank's alone. Apply {'fully_shard' if groups else 'shard_model'} to the whole "
                "model last."
            )
    if sharded.within(model):
        raise ValueError("a model with embedding tables cannot also be sharded")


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
