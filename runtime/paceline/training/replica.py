"""Making a model's backward pass give every rank the gradient of the whole batch.

The script keeps its own model object, with its keys, attributes and methods: only its `forward` is
routed through DDP.

A rank's mean loss over its share, times its weight `w`, sums over the ranks to the batch's mean.
Gradients left by earlier synchronised passes are the same everywhere, and the weights sum to 1, so
they come through unchanged, and each bucket can be weighted just before it is summed. Under
`no_sync` a bucket mixes micro-batches of different weights. Then each gradient is multiplied by
`w * ranks` before it is accumulated, and the buckets are averaged.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from paceline.collectives.gradients import GradientExchange, wrap
from paceline.reporting import session
from paceline.training.attached import attach
from paceline.training.clock import Clock

Future = torch.futures.Future


class Replica:
    def __init__(
        self,
        model: nn.Module,
        *,
        weight: Callable[[], float],
        clock: Clock,
        find_unused_parameters: bool,
        wire_dtype: torch.dtype | None,
    ) -> None:
        """`weight` gives this rank's weight for the batch in hand, during its backward pass."""
        self._weight, self._clock = weight, clock
        self._ranks = dist.get_world_size()
        self._accumulating = False
        self._watching = False
        self._inner = _Inner(model, anchored=find_unused_parameters)
        self._exchange = GradientExchange(model, wire_dtype=wire_dtype)
        self._ddp = wrap(self._inner, self._exchange, find_unused_parameters=find_unused_parameters)
        # With no collective in `forward`, one rank can evaluate alone.
        self._ddp.broadcast_buffers = False
        self._ddp.register_comm_hook(self, Replica._sum)
        if find_unused_parameters:
            _use_up_unused_warning(self._ddp)
        attach(model, "forward", self._forward)
        attach(model, "no_sync", self._ddp.no_sync)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._inner.run(*args, **kwargs)
        if not self._ddp.require_backward_grad_sync:
            self._accumulate()
        return self._ddp(args, kwargs)[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _accumulate(self) -> None:
        self._accumulating = True
        if not self._watching:
            self._watching = True
            for parameter in self._inner.trained:
                if parameter.requires_grad:
                    parameter.register_hook(self._weigh_gradient)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def _weigh_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not self._accumulating:
            return None
        weight = self._weight()
        return gradient * (weight * self._ranks) if weight else torch.zeros_like(gradient)

    def _sum(self, bucket: GradBucket) -> Future[torch.Tensor]:
        weight = self._weight()
        if self._accumulating:
            bucket.buffer().div_(self._ranks)
        elif weight:
            bucket.buffer().mul_(weight)
        else:
            bucket.buffer().zero_()  # A sample with no targets can give NaN, and NaN * 0 is NaN.
        if not bucket.is_last():
            return self._exchange.hook(bucket)
        self._accumulating = False
        lap, ready = self._clock.lap, self._clock.mark()

        def note_time(summed: Future[torch.Tensor]) -> torch.Tensor:
            lap.exchanges.append((ready, self._clock.mark()))
            session.current().allreduce = vars(self._exchange.choice)
            return summed.value()

        return self._exchange.hook(bucket).then(note_time)


class _Inner(nn.Module):
    """What DDP wraps: the model's own `forward`, and beside its output an anchor."""

    def __init__(self, model: nn.Module, *, anchored: bool) -> None:
        super().__init__()
        self.model = model
        self.run = model.forward
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._anchored = anchored

    def forward(self, args: tuple[Any, ...] | None, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args is None:
            return None, _anchor_to(*self.trained)
        output = self.run(*args, **kwargs)
        return output, self._anchor(output) if self._anchored else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _anchor(self, output: Any) -> Any:
        # Backward reaches the anchor only by way of an output that DDP can take apart.
        if any(getattr(leaf, "grad_fn", None) is not None for leaf in tree_leaves(output)):
            return _anchor_to(*self.trained)
        return None


class _Anchor(torch.autograd.Function):
    """Depends on every parameter, and gives none a gradient.

    DDP calls a parameter unused if the last output does not depend on it, and fails when it gets
    a gradient after all: from a penalty, a learned temperature or an earlier forward pass. With
    this among the outputs, DDP waits for each parameter and sees whether it did get one.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


_anchor_to: Callable[..., torch.Tensor] = _Anchor.apply


def _use_up_unused_warning(ddp: DistributedDataParallel) -> None:
    """DDP advises, once a process, to stop looking for unused parameters if it finds none.

    With the anchor it never does. The advice comes from C++, and becomes a Python warning that can
    be filtered only inside an autograd function.
    """

    class Trigger(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any) -> None:
            with torch.enable_grad():
                ddp(None, {})

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="find_unused_parameters=True was specified")
        Trigger.apply()  # type: ignore[no-untyped-call]
