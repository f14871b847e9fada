"""Reading autograd's graph without running it."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from paceline.common.nested import tensors_in

T = TypeVar("T")

_SEALED = "paceline.sealed"


def sealed(output: T) -> T:
    """For what was joined from pieces. Behind it, the graph is not the script's."""
    for tensor in tensors_in(output):
        node: Any = tensor.grad_fn
        if node:
            node.metadata[_SEALED] = True
    return output


class Value(NamedTuple):
    """A tensor of the forward pass, as the node that made it remembers it."""

    node: Any
    number: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        return cls(*torch.autograd.graph.get_gradient_edge(tensor)[:2])

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.node._input_metadata[self.number].shape)

    @property
    def operator(self) -> str:
        """Such as `Mean` or `NllLoss`."""
        return type(self.node).__name__.partition("Backward")[0]

    @property
    def is_leaf(self) -> bool:
        return not self.node.next_functions

    @property
    def is_opaque(self) -> bool:
        """Whether an `autograd.Function` made it, as in compiled code, or it has been sealed."""
        return isinstance(self.node, BackwardCFunction) or _SEALED in self.node.metadata

    @property
    def operands(self) -> list["Value | None"]:
        """None for each that needs no gradient."""
        return [node and Value(node, number) for node, number in self.node.next_functions]

    @property
    def inputs(self) -> list["Value"]:
        return [each for each in self.operands if each]

    def saved(self, name: str) -> Any:
        """One of the operator's arguments, if backward needs it."""
        return getattr(self.node, f"_saved_{name}", None)

    def axes(self, name: str, ndim: int) -> list[int]:
        """Those that an argument names. torch hands negative ones back as unsigned numbers."""
        given = self.saved(name)
        axes = [given] if isinstance(given, int) else given or []
        return [(axis - 2**64 if axis >= 2**63 else axis) % max(ndim, 1) for axis in axes]
