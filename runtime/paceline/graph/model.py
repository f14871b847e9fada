"""How a model names its operators, so that they can be reordered, overlapped and reused."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv

Function = Callable[..., Any]
Activation = Callable[[Tensor], Tensor]


class Operators:
    """What `Model.operators` calls its functions through.

    This class calls each at once. In training, a subclass records the call and returns a
    placeholder, which is good only as an argument of a later call or as the model's output.
    """

    def graph(self, function: Function, *arguments: Any) -> Any:
        """Work that follows edges, and is bound by memory."""
        return function(*arguments)

    def dense(self, function: Function, *arguments: Any) -> Any:
        """Work on rows of features, which is bound by arithmetic."""
        return function(*arguments)

    def fixed(self, function: Function, *arguments: Any) -> Any:
        """Work that depends on snapshots alone, so that its result can be kept between steps."""
        return function(*arguments)

    def convolve(
        self,
        layer: GCNConv,
        snapshot: Data,
        x: Any = None,
        *,
        weight: Any = None,
        then: Activation | None = None,
    ) -> Any:
        """Apply a `GCNConv` to `x`, by default the snapshot's features, and `then` to the result.

        `weight` stands in for `layer.lin.weight`. In training, the normalised adjacency and the
        aggregated features of a snapshot are kept, and other inputs are aggregated on whichever
        side of the layer is narrower.
        """
        if getattr(layer, "cached", False):
            raise ValueError(
                "a GCNConv with cached=True would use its first snapshot's edges always"
            )
        return self.graph(_convolve, layer, snapshot, x, weight, then)

    def attend(
        self, layer: GATConv, snapshot: Data, x: Any = None, *, then: Activation | None = None
    ) -> Any:
        """The same for a `GATConv`. In training, no row of features is made for each edge."""
        return self.graph(_attend, layer, snapshot, x, then)


class Model(nn.Module, ABC):
    """A network that reads a window of snapshots. Subclasses write `operators`, not `forward`."""

    @abstractmethod
    def operators(self, ops: Operators, window: Sequence[Data]) -> Any:
        """Compute the output, with all work on tensors done through `ops`."""

    def forward(self, window: Sequence[Data]) -> Any:
        """Plain PyTorch Geometric: every operator in order, and nothing kept."""
        return self.operators(Operators(), window)


def _convolve(
    layer: GCNConv, snapshot: Data, x: Tensor | None, weight: Tensor | None, then: Activation | None
) -> Tensor:
    inputs = snapshot.x if x is None else x, snapshot.edge_index, snapshot.edge_weight
    output: Tensor = (
        layer(*inputs) if weight is None else functional_call(layer, {"lin.weight": weight}, inputs)
    )
    return then(output) if then else output


def _attend(layer: GATConv, snapshot: Data, x: Tensor | None, then: Activation | None) -> Tensor:
    output: Tensor = layer(snapshot.x if x is None else x, snapshot.edge_index)
    return then(output) if then else output
