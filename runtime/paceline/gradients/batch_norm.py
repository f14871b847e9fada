"""BatchNorm over a batch whose rows lie on several ranks, with the statistics of the whole."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.common.attributes import replaced
from paceline_core.contract import env

LOCAL = f"{env.BATCH_NORM}=local"


def is_exact() -> bool:
    chosen = os.environ.get(env.BATCH_NORM) or "exact"
    if chosen not in ("exact", "local"):
        raise ValueError(f"{env.BATCH_NORM} must be exact or local, not {chosen!r}")
    return chosen == "exact"


class Total(Protocol):
    def __call__(self, row: Tensor, *, in_backward: bool) -> Callable[[], Tensor]:
        """Start adding up a row of doubles over the ranks that hold a batch."""


class Span(NamedTuple):
    """Consecutive rows of a call, all from one batch."""

    rows: int
    total: Total | None
    """None if the whole batch is here."""
    is_own: bool
    """Whether this rank's running statistics are to follow that batch."""


@contextlib.contextmanager
def across_ranks(spans: Sequence[Span]) -> Iterator[None]:
    """Inside, each span is normalised with the rest of its batch, and apart from the others."""
    plain = F.batch_norm

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if not training:
            return plain(input, running_mean, running_var, weight, bias, False, momentum, eps)
        running = running_mean, running_var, momentum
        return _Normalise.apply(input, weight, bias, spans, running, eps)  # type: ignore[no-untyped-call]

    with replaced(F, batch_norm=batch_norm):
        yield


class _Normalise(torch.autograd.Function):
    """Once the statistics are known, both ways are a multiply-add for each channel."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        x, weight, bias, spans, (running_mean, running_var, momentum), eps = given
        values, ctx.spans, ctx.found = _widened(x), spans, []
        output, like = torch.empty_like(values), _Channels(values)
        parts, places = (_cut(tensor, spans) for tensor in (values, output))
        centres = [part.mean(like.others, keepdim=True) for part in parts]
        totals = _added_up(spans, map(_centre, parts, centres, places), in_backward=False)
        for span, centre, place, total in zip(spans, centres, places, totals, strict=True):
            count, sums, squares = total.view(3, -1)
            mean = sums / count
            variance = (squares / count).addcmul_(mean, mean, value=-1).clamp_(min=0)
            if span.is_own and running_mean is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
            scale = (variance + eps).rsqrt_()
            gain = scale if weight is None else scale * weight
            shift = (centre.view(-1) - mean) * gain
            place.mul_(like(gain)).add_(like(shift if bias is None else shift + bias))
            ctx.found.append(_Found(count, mean.to(values.dtype), scale.to(values.dtype), gain))
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, slope: Tensor | None) -> Any:
        if slope is None:  # The other ranks may have used their outputs, and wait all the same.
            _added_up(ctx.spans, (found.size.new_zeros(2 * len(found.size)) for found in ctx.found))
            return (None,) * 6
        values = _widened(ctx.saved_tensors[0])
        result, like = torch.empty_like(values), _Channels(values)
        slopes, parts, places = (_cut(t, ctx.spans) for t in (_widened(slope), values, result))
        own = [*map(_parameter_gradients, slopes, parts, ctx.found)]
        totals = _added_up(ctx.spans, (row.double() for row in own))
        for dy, part, place, found, total in zip(
            slopes, parts, places, ctx.found, totals, strict=True
        ):
            by_weight, by_bias = total.view(2, -1) * (found.gain / -found.size)
            tilt = by_weight * found.scale
            torch.mul(dy, like(found.gain), out=place).addcmul_(part, like(tilt))
            place.add_(like(by_bias - tilt * found.mean))
        pairs = zip(sum(own[1:], own[0]).view(2, -1), ctx.needs_input_grad[1:3], strict=True)
        return result, *(each if is_needed else None for each, is_needed in pairs), *[None] * 3


class _Found(NamedTuple):
    """For each channel of a batch."""

    size: Tensor
    mean: Tensor
    scale: Tensor
    gain: Tensor


class _Channels:
    """Gives a number for each channel the type and the shape that broadcast over a batch."""

    def __init__(self, batch: Tensor) -> None:
        self._dtype, self._shape = batch.dtype, (-1, *[1] * (batch.ndim - 2))
        self.others = [0, *range(2, batch.ndim)]

    def __call__(self, numbers: Tensor) -> Tensor:
        return numbers.to(self._dtype).view(self._shape)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _cut(tensor: Tensor, spans: Sequence[Span]) -> Sequence[Tensor]:
    return tensor.split_with_sizes([span.rows for span in spans])


def _added_up(
    spans: Sequence[Span], rows: Iterable[Tensor], *, in_backward: bool = True
) -> list[Tensor]:
    """All are sent before any is awaited, since other ranks have their spans in other orders."""
    pairs = zip(spans, rows, strict=True)
    started = [
        span.total(row, in_backward=in_backward) if span.total else row for span, row in pairs
    ]
    return [each() if callable(each) else each for each in started]


def _centre(part: Tensor, mean: Tensor, place: Tensor) -> Tensor:
    """Write the part less its own mean, and give its count, its sum and its sum of squares."""
    torch.sub(part, mean, out=place)
    spreads = (
        torch.linalg.vector_norm(place, dim=[*range(2, part.ndim)]) if part.ndim > 2 else place
    )
    count, centre = part.numel() // part.shape[1], mean.view(-1).double()
    squares = spreads.double().square().sum(0).addcmul_(centre, centre, value=count)
    return torch.cat([torch.full_like(centre, count), centre * count, squares])


def _parameter_gradients(dy: Tensor, part: Tensor, found: _Found) -> Tensor:
    _, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward.default(
        dy, part, found.scale, None, None, found.mean, found.scale, True, 0.0, [False, True, True]
    )
    return torch.cat([by_weight, by_bias])
