"""What the runtime needs of torch that torch does not make public, or has renamed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket, HashStore, Store, TCPStore
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["BatchNorm", "GradBucket", "HashStore", "Store", "TCPStore", "pin_memory"]

# torch 2.13 renamed it.
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this once the running backward pass is over, in its caller's stream."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_fills_grads() -> bool:
    """From a hook: false under `torch.autograd.grad`, and `backward` with `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_will_reach(node: Node) -> bool:
    """From a hook. A reentrant checkpoint's nodes are not in the graph until it is recomputed."""
    return bool(torch._C._will_engine_execute_node(node))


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
