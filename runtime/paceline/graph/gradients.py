"""A step's gradients: collected apart from earlier ones, then summed over the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from paceline import collectives

Gradients = list[Tensor | None]


@contextmanager
def collected(parameters: Sequence[nn.Parameter]) -> Iterator[Gradients]:
    """Give a list that, afterwards, holds the gradients made inside. `grad` ends as it began."""
    earlier = [parameter.grad for parameter in parameters]
    # Held, each parameter has one node that adds up its gradient, under one lock and on one stream.
    accumulators = [torch.autograd.graph.get_gradient_edge(p) for p in parameters]
    fresh: Gradients = []
    for parameter in parameters:
        parameter.grad = None
    try:
        yield fresh
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            fresh.append(parameter.grad)
            parameter.grad = gradient
        accumulators.clear()


def summed(
    parameters: Sequence[nn.Parameter], gradients: Gradients, loss: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Sum the gradients and the loss over all ranks, in one call for each dtype."""
    tensors = [
        torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
    tensors.append(loss)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        places = [place for place, tensor in enumerate(tensors) if tensor.dtype == dtype]
        flat = collectives.all_reduce(torch.cat([tensors[place].reshape(-1) for place in places]))
        pieces = flat.split([tensors[place].numel() for place in places])
        for place, piece in zip(places, pieces, strict=True):
            tensors[place] = piece.view(tensors[place].shape)
    # A copy, or a loss that the script keeps would keep every step's gradients.
    return tensors[:-1], tensors[-1].clone()


@torch.no_grad()
def add(parameter: nn.Parameter, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient
    else:
        parameter.grad += gradient


def check_reach(loss: Tensor, parameters: Sequence[nn.Parameter]) -> None:
    """Refuse a loss that trains a parameter whose gradient would not be summed."""
    own = {id(parameter) for parameter in parameters}
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            raise ValueError(
                f"the loss uses a parameter of shape {tuple(leaf.shape)} that is not the model's, "
                "so each rank would train it differently. Make its module an attribute of the "
                "model before graph.prepare."
            )
