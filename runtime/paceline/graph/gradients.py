"""A step's gradients: collected apart from earlier ones, then summed over the ranks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from paceline.gradients.ddp import Exchange
from paceline.gradients.reducer import Reducer
from paceline.job.peers import Peers


class Summing:
    """Sums these parameters' gradients, and a loss with them. Constructing it is collective."""

    def __init__(self, parameters: dict[str, nn.Parameter], peers: Peers) -> None:
        self.parameters = list(parameters.values())
        first = self.parameters[0]
        # The loss travels as this tensor's gradient.
        dtype = torch.promote_types(first.dtype, torch.float32)
        self._loss = first.new_zeros((), dtype=dtype).requires_grad_()
        self._reducer = Reducer({**parameters, "the loss": self._loss}, (), peers, Exchange())

    def step(self, train: Callable[[], Sequence[Tensor]], scale: float) -> Tensor:
        """Add to `grad` what `train` does on all ranks. Return `scale` times all its losses."""
        earlier = [parameter.grad for parameter in self.parameters]
        try:
            for parameter in self.parameters:
                parameter.grad = None
            own = [loss.to(self._loss.dtype) for loss in train()]
        except BaseException:
            for parameter, gradient in zip(self.parameters, earlier, strict=True):
                parameter.grad = gradient
            raise
        # Copies, since they may lie where the new ones are about to be summed.
        earlier = [gradient if gradient is None else gradient.clone() for gradient in earlier]
        self._loss.grad = sum(own, torch.zeros_like(self._loss)) * scale
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        self._reducer.add_up(1.0)
        for parameter, gradient in zip(self.parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
        return self._loss.grad.clone()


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
