"""What the runtime needs of FSDP2 and DTensor, of which much is not public.

Neither is imported unless the script has done so, since that takes seconds.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from paceline.common.attributes import replaced
from paceline.compat.libraries import require_of_torch

WAITING_METHODS = "unshard", "wait_for_unshard", "post_backward", "finalize_backward"
"""Those of a parameter group in which training's stream may wait for other ranks."""

SWAPPED = "_parameters", "_flat_weights", "_flat_weight_refs"
"""The attributes of a module that change whenever FSDP gathers it."""


def is_unit(module: object) -> bool:
    """Whether `fully_shard` has been applied to it."""
    return _is_a(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp1(module: object) -> bool:
    return _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_distributed(tensor: object) -> bool:
    return _is_a(tensor, "torch.distributed.tensor", "DTensor")


def shards(model: nn.Module) -> bool:
    return any(map(is_unit, model.modules()))


def roots_of(model: nn.Module) -> list[nn.Module]:
    """The outermost units."""
    return [model] if is_unit(model) else [r for part in model.children() for r in roots_of(part)]


def replica_dimensions(tensor: Any) -> list[int]:
    """Those of its mesh along which other ranks hold the same values."""
    return [number for number, place in enumerate(tensor.placements) if place.is_replicate()]


def groups_of(model: nn.Module) -> list[Any]:
    """Each holds parameters that are gathered together."""
    states = dict.fromkeys(map(_state_of, filter(is_unit, model.modules())))
    return [group for state in states for group in _groups_in(state) if group]


def check(group: Any) -> None:
    """Raise if a name that this module needs has gone, or training would meet that later."""
    require_of_torch(
        group,
        f"""fsdp_params device lazy_init reshard {" ".join(WAITING_METHODS)}
        _reshard_after_forward _all_gather_comm.allocate _reduce_scatter_comm.allocate""",
    )
    require_of_torch(
        group.fsdp_params[0],
        "is_dtensor mp_policy.param_dtype sharded_param._local_tensor _unsharded_param",
    )


def sharded_parameters(group: Any) -> list[Tensor]:
    return [each.sharded_param for each in group.fsdp_params]


def gathered_parameters(group: Any) -> list[Tensor]:
    """They are made by its first gather, and stay the same objects."""
    return [each._unsharded_param for each in group.fsdp_params if "_unsharded_param" in vars(each)]


def computed_with(module: nn.Module, root: nn.Module) -> list[Tensor]:
    """A module's parameters as its last forward pass saw them, which under FSDP is gathered."""
    gathered = {
        each.sharded_param: each._unsharded_param
        for group in groups_of(root)
        for each in group.fsdp_params
        if "_unsharded_param" in vars(each)
    }
    return [gathered.get(parameter, parameter) for parameter in module.parameters()]


def waits_inside(group: Any, inside: Callable[[], Any]) -> dict[str, Callable[..., Any]]:
    """Its `WAITING_METHODS`, each made to run inside a context."""

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with inside():
                return method(*args, **kwargs)

        return call

    return {name: wrapped(getattr(group, name)) for name in WAITING_METHODS}


@contextlib.contextmanager
def waiting_inside(model: nn.Module, inside: Callable[[], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as changes:
        for group in groups_of(model):
            changes.enter_context(replaced(group, **waits_inside(group, inside)))
        yield


def is_tensor_parallel(group: Any) -> bool:
    return any(each.is_dtensor for each in group.fsdp_params)


def gathered_bytes(group: Any) -> int:
    """For one forward and backward pass."""
    own = ((each.sharded_param, each.mp_policy.param_dtype) for each in group.fsdp_params)
    once = sum(p.numel() * (narrower or p.dtype).itemsize for p, narrower in own)
    return int(once * (2 if group._reshard_after_forward else 1))


def has_stock_collectives(group: Any) -> bool:
    kinds = type(group._all_gather_comm).__name__, type(group._reduce_scatter_comm).__name__
    return kinds == ("DefaultAllGather", "DefaultReduceScatter")


def collectives_of(group: Any) -> tuple[Any, Any]:
    return group._all_gather_comm, group._reduce_scatter_comm


def set_collectives(group: Any, all_gather: Any, reduce_scatter: Any) -> None:
    """The public setters take a whole unit, and so could not tell its groups apart."""
    group._all_gather_comm, group._reduce_scatter_comm = all_gather, reduce_scatter


def gather_and_drop(group: Any) -> None:
    group.lazy_init()
    group.unshard()
    group.wait_for_unshard()
    group.reshard()


def _state_of(unit: Any) -> Any:
    require_of_torch(unit, "_get_fsdp_state")
    return unit._get_fsdp_state()


def _groups_in(state: Any) -> Any:
    if "_fsdp_param_groups" in vars(state):  # torch 2.12 let a unit have several.
        return state._fsdp_param_groups
    require_of_torch(state, "_fsdp_param_group")
    return [state._fsdp_param_group]


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
