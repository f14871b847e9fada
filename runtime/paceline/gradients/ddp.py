"""Taking over from DistributedDataParallel.

The script keeps its DDP object, with its `module`, its keys and `require_backward_grad_sync`. Only
the reducer goes, and a `Replica` does its work.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.compat import internals
from paceline.gradients.attached import attach

_WIRE_DTYPES = {
    None: None,
    "allreduce_hook": None,
    "BuiltinCommHookType.ALLREDUCE": None,
    "fp16_compress_hook": torch.float16,
    "BuiltinCommHookType.FP16_COMPRESS": torch.float16,
    "bf16_compress_hook": torch.bfloat16,
}


@dataclass(frozen=True)
class Exchange:
    """How a model's gradients and buffers travel."""

    find_unused_parameters: bool = True
    wire_dtype: torch.dtype | None = None
    bucket_bytes: int | None = None
    """By default it is tuned."""
    share_buffers: bool = True


def within(model: nn.Module) -> DistributedDataParallel | None:
    """The model itself, or what torch.compile has wrapped, if that is DDP."""
    inner = model._modules.get("_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def check(ddp: DistributedDataParallel) -> None:
    settings = internals.ddp_settings(ddp)
    refused = {
        "a process_group of only some ranks": ddp.process_group.size() != dist.get_world_size(),
        f"the communication hook {settings.hook}": settings.hook not in _WIRE_DTYPES,
        **settings.unusual,
    }
    if option := next((name for name, chosen in refused.items() if chosen), None):
        raise ValueError(
            f"the model's DistributedDataParallel has {option}, which Paceline's gradient "
            "exchange cannot keep. Remove it, or leave this model to DDP."
        )


def take_over(ddp: DistributedDataParallel, asked: Exchange) -> Exchange:
    """Returns what was asked for, together with what the script had chosen for DDP."""
    settings = internals.ddp_settings(ddp)
    internals.drop_reducer(ddp)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = internals.to_ddp_device(ddp, args, kwargs)
        return ddp.module(*args, **kwargs)

    attach(ddp, "forward", forward)
    # A prepared loader gives all ranks the same number of batches.
    attach(ddp, "join", lambda *_, **__: contextlib.nullcontext())
    attach(ddp, "register_comm_hook", _refuse_hook)
    return Exchange(
        asked.find_unused_parameters,
        asked.wire_dtype or _WIRE_DTYPES[settings.hook],
        settings.bucket_bytes,
        settings.shares_buffers,
    )


def _refuse_hook(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("call register_comm_hook before paceline.prepare, which keeps it or says why")
