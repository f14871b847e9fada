"""The autograd nodes by which a graph goes on in another rank.

A *token* is an empty tensor whose only use is that backward must pass through it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.compat import internals
from paceline.lending.calls import Flat
from paceline.lending.links import Link


def exported(link: Link, key: Any, tensors: Sequence[Tensor], also: Sequence[Tensor]) -> Tensor:
    """A token for tensors that were sent. In backward their gradients arrive.

    Backward goes on to `also`, with no gradient.
    """
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    place = (*tensors, *also)[0].device
    token: Tensor = _Export.apply(link if wanted else None, key, len(wanted), place, *wanted, *also)  # type: ignore[no-untyped-call]
    return token


def imported(
    link: Link, key: Any, tensors: Sequence[Tensor], after: Tensor | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """Tensors that have arrived, and perhaps a token. In backward their gradients go back."""
    wanted = [tensor.detach() for tensor in tensors if tensor.requires_grad]
    if not wanted:
        return [*tensors], []
    if after is None or not after.requires_grad:
        after = wanted[0].new_empty(0, requires_grad=True)
    token, *joined = _Import.apply(link, key, after, *wanted)  # type: ignore[no-untyped-call]
    return [joined.pop(0) if tensor.requires_grad else tensor for tensor in tensors], [token]


def reaching(tensors: Sequence[Tensor]) -> Tensor:
    """A token by which backward comes to these tensors, with no gradient."""
    token: Tensor = _Export.apply(None, None, 0, tensors[0].device, *tensors)  # type: ignore[no-untyped-call]
    return token


def tied(output: Flat, tokens: Sequence[Tensor]) -> Flat:
    """The output, from any part of which backward comes to the tokens."""
    tensors = [
        _Tie.apply(tensor, *tokens) if tokens and tensor.requires_grad else tensor  # type: ignore[no-untyped-call]
        for tensor in output.tensors
    ]
    return Flat(output.skeleton, tensors)


class _Export(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link | None, key: Any, count: int, *rest: Any) -> Tensor:
        place, *tensors = rest
        ctx.link, ctx.key, ctx.others = link, key, len(tensors) - count
        return torch.empty(0, device=place)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        gradients = ctx.link.receive(_checked(ctx.key)) if ctx.link else ()
        return *[None] * 4, *gradients, *[None] * ctx.others


class _Import(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, key: Any, after: Tensor, *tensors: Tensor) -> Any:
        ctx.link, ctx.key, ctx.count = link, key, len(tensors)
        ctx.set_materialize_grads(False)
        return torch.empty_like(after), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Tensor | None) -> Any:
        ctx.link.send(_checked(ctx.key), gradients)
        return (None,) * (3 + ctx.count)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *tokens: Tensor) -> Tensor:
        ctx.tokens = [token.detach() for token in tokens]
        ctx.set_materialize_grads(False)
        return tensor.detach()  # The script could not change a view in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, *ctx.tokens


def _checked(key: Any) -> Any:
    if torch.is_grad_enabled() or not internals.backward_fills_grads():
        raise RuntimeError(
            "the script has begun to take gradients by hand, with torch.autograd.grad or "
            "create_graph, and rows of that call were lent to another rank. Pass balance=False."
        )
    return key
