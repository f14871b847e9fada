"""What the runtime needs of torch that torch does not make public, or has renamed."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    GradBucket,
    HashStore,
    PrefixStore,
    ProcessGroupGloo,
    Store,
    TCPStore,
)
from torch.autograd.graph import get_gradient_edge
from torch.distributed.utils import _to_kwargs
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data._utils.pin_memory import pin_memory

from paceline.compat.libraries import require_of_torch

__all__ = [
    "BatchNorm",
    "GradBucket",
    "HashStore",
    "PrefixStore",
    "ProcessGroupGloo",
    "Store",
    "TCPStore",
    "pin_memory",
]

# torch 2.13 renamed them.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def check_torch() -> None:
    """Raise if a name that this module needs has gone, or training would meet that later."""
    require_of_torch(
        torch,
        """_C._current_graph_task_id _C._will_engine_execute_node
        _foreach_copy_ _foreach_mul_ Tensor._version autograd._is_checkpoint_valid
        autograd.Variable._execution_engine.queue_callback
        distributed.ProcessGroup._get_backend distributed.ProcessGroup._device_types
        distributed.distributed_c10d._world.pg_map distributed.distributed_c10d._set_pg_timeout
        nn.parallel.DistributedDataParallel._active_ddp_module
        _ops.OpOverload ops.aten.add.Tensor._schema _C._dynamo.eval_frame.set_eval_frame
        nn.Module._call_impl nn.Module._compiled_call_impl _C._is_fwd_grad_enabled
        _C._autograd._top_saved_tensors_default_hooks _C._disabled_torch_function_impl
        Tensor._make_wrapper_subclass UntypedStorage._cdata
        ops.aten._amp_foreach_non_finite_check_and_unscale_""",
    )
    with torch.inference_mode(False), torch.enable_grad():
        mean = torch.zeros(1, device="cpu", requires_grad=True).mean()
    require_of_torch(
        mean, "_backward_hooks _post_accumulate_grad_hooks _base grad_fn._set_sequence_nr"
    )
    require_of_torch(mean.grad_fn, "_input_metadata")
    require_of_torch(torch.nn.RNN(1, 1, device="meta"), "_flat_weights_names")
    require_of_torch(torch.nn.Module(), "_forward_hooks _forward_pre_hooks _parameters")


def urgent_nccl_options(timeout: timedelta) -> Any:
    """For a group whose kernels run in a stream of high priority."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # Or torch warns that it differs from the group's.
    return options


def process_groups() -> list[dist.ProcessGroup]:
    return [*dist.distributed_c10d._world.pg_map]


def backends_of(group: Any) -> set[Any]:
    return {group._get_backend(device) for device in group._device_types}


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def release_exit_barrier(store: Store) -> None:
    """In torchrun's store. It would wait five minutes for the launchers that have gone."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if run := os.environ.get("TORCHELASTIC_RUN_ID"):
        store.set(f"{run}/torchelastic/agent/terminal_state/last_member", "")


def timeout_of_default_group() -> timedelta | None:
    backends = backends_of(dist.group.WORLD)
    limits = (getattr(getattr(each, "options", None), "_timeout", None) for each in backends)
    return max(filter(None, limits), default=None)


def calls_that_wait_for_peers() -> list[tuple[type, str]]:
    """The methods that torch.distributed's functions come down to, however they were imported.

    The host waits in `Work.wait`. A GPU's stream does too, or else in the call itself.
    """
    verbs = ["reduce", "gather", "scatter", "broadcast", "alltoall", "all_to_all", "barrier"]
    verbs += "send", "recv"
    names = [name for name in vars(dist.ProcessGroup) if any(verb in name for verb in verbs)]
    return [(dist.Work, "wait"), *((dist.ProcessGroup, name) for name in names)]


def tensors_of_scaler(item: object) -> list[Tensor]:
    """All that a step changes of a GradScaler that is in use. Its `state_dict` waits for them."""
    if not isinstance(item, torch.amp.GradScaler):
        return []
    tensors = (getattr(item, name, None) for name in ("_scale", "_growth_tracker"))
    return [tensor for tensor in tensors if tensor is not None]


def forget_step_of_scaler(scaler: object) -> None:
    """After a step that was broken off between `unscale_` and `update`."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def version(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this once the running backward pass is over, in its caller's stream."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_autograd_function() -> bool:
    """Whether this is the forward pass of one. Unlike `no_grad`, it turns off forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_fills_grads() -> bool:
    """From a hook: false under `torch.autograd.grad`, and `backward` with `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_will_reach(parameter: Tensor) -> bool:
    """From a hook. A reentrant checkpoint's nodes are not in the graph until it is recomputed."""
    return parameter.requires_grad and backward_will_run(get_gradient_edge(parameter).node)


def backward_will_run(node: Any) -> bool:
    return bool(torch._C._will_engine_execute_node(node))


def batch_counters(model: torch.nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, BatchNorm))
    return [layer.num_batches_tracked for layer in layers if layer.num_batches_tracked is not None]


@contextlib.contextmanager
def thawed(parameters: Sequence[Tensor]) -> Iterator[None]:
    """torch hooks only a tensor that requires a gradient, though the hook outlasts a freeze."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


class GradientHooks:
    """Hooks that run once a parameter's `grad` is updated, and that are cheap to switch off."""

    def __init__(self, hooks: Mapping[Tensor, Callable[[Tensor], None]]) -> None:
        self._entries: list[tuple[Any, int, Callable[[Tensor], None]]] = []
        for parameter, hook in hooks.items():
            handle = parameter.register_post_accumulate_grad_hook(hook)
            self._entries.append((handle.hooks_dict_ref(), handle.id, hook))

    def pause(self) -> None:
        for registered, key, _ in self._entries:
            registered.pop(key, None)

    def resume(self) -> None:
        """They now run after any hooks that were added meanwhile."""
        for registered, key, hook in self._entries:
            registered[key] = hook


def copy_all(targets: list[Tensor], sources: list[Any]) -> None:
    """On a GPU, with a few kernels for all of them."""
    torch._foreach_copy_(targets, sources)


@torch.no_grad()
def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    if copies:
        copy_all(copies, tensors)
    return copies


def scale_all(tensors: Sequence[Tensor], factor: float) -> None:
    """In place, and on a GPU with a few kernels for all of them."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


@contextlib.contextmanager
def compiling_in_buckets(nbytes: int) -> Iterator[None]:
    """Inside, torch.compile cuts its graph after so many bytes of parameters, as under DDP.

    Uncut, backward would hand over all gradients at its end, and none could travel behind it.
    """
    stand_in: Any = SimpleNamespace(bucket_bytes_cap=nbytes)
    before = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = stand_in
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = before


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass this is."""
    active = DistributedDataParallel._active_ddp_module
    return active if isinstance(active, DistributedDataParallel) else None


class DDPSettings(NamedTuple):
    hook: str | None
    bucket_bytes: int | None
    """None unless the script chose it."""
    shares_buffers: bool
    unusual: dict[str, bool]
    """Whether each of these options is set."""


def ddp_settings(ddp: Any) -> DDPSettings:
    """They are remembered once the reducer has gone."""
    if ddp.reducer is None:
        return ddp._paceline_settings  # type: ignore[no-any-return]
    require_of_torch(
        ddp,
        """_delay_all_reduce_params _get_ddp_logging_data _join_config.enable _pre_forward
        _remove_autograd_hooks _use_python_reducer""",
    )
    unusual = {
        "mixed_precision": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
        "parameters or buffers to ignore": bool(ddp.parameters_to_ignore),
        "a buffer hook": hasattr(ddp, "buffer_hook"),
        "the Python reducer": ddp._use_python_reducer,
        "an optimiser in backward": any(
            hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters()
        ),
    }
    return DDPSettings(
        ddp._get_ddp_logging_data().get("comm_hook"),
        None if ddp.bucket_bytes_cap == 25 * 2**20 else ddp.bucket_bytes_cap,
        # torch 2.13 renamed it.
        vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers", True)),
        unusual,
    )


def is_joining(ddp: Any) -> bool:
    """Whether the script is inside `join`, where ranks may have different numbers of batches."""
    return bool(ddp._join_config.enable)


DDP_WAITS_IN = "_pre_forward"
"""The method in which DDP waits for rank 0's buffers."""


def drop_reducer(ddp: Any) -> None:
    """And with it the buckets, which are as large as the gradients."""
    if ddp.reducer is not None:
        ddp._paceline_settings = ddp_settings(ddp)
        ddp._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None


def to_ddp_device(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    device = torch.device(ddp.device_type, ddp.device_ids[0])
    (args,), (kwargs,) = _to_kwargs(args, kwargs, device, ddp.use_side_stream_for_tensor_copies)
    return args, kwargs
