"""Three dynamic graph networks. Each returns a row for every node of the window's last snapshot."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv

from paceline.common.arguments import check_whole
from paceline.graph.model import Model, Operators
from paceline.graph.snapshots import common_nodes

State = tuple[Tensor, ...]


class NodeRecurrent(Model):
    """Encodes each snapshot by itself, and runs a recurrent cell along each node's encodings.

    A node's state starts at zero, and stays as it is while the node is absent.
    """

    cell: nn.GRUCell | nn.LSTMCell
    head: nn.Linear

    @abstractmethod
    def encode(self, ops: Operators, snapshot: Data) -> Any: ...

    def operators(self, ops: Operators, window: Sequence[Data]) -> Any:
        state, last = None, window[-1]
        for snapshot in window:
            rows = ops.fixed(common_nodes, snapshot, last)
            state = ops.dense(self.advance, self.encode(ops, snapshot), state, rows, last.num_nodes)
        return ops.dense(self.read_out, state)

    def advance(
        self, x: Tensor, state: State | None, rows: tuple[Tensor, Tensor], nodes: int
    ) -> State:
        """The state has rows only for the last snapshot's `nodes`: no others reach the output."""
        own_rows, state_rows = rows
        x = x.index_select(0, own_rows)
        if len(x) == nodes:
            return self._step(x, state)
        present = state and tuple(part.index_select(0, state_rows) for part in state)
        updated = self._step(x, present)
        state = state or tuple(part.new_zeros(nodes, part.shape[1]) for part in updated)
        return tuple(
            old.index_copy(0, state_rows, new) for old, new in zip(state, updated, strict=True)
        )

    def read_out(self, state: State) -> Tensor:
        output: Tensor = self.head(state[0])
        return output

    def _step(self, x: Tensor, state: State | None) -> State:
        if isinstance(self.cell, nn.LSTMCell):
            return tuple(self.cell(x, state))
        return (self.cell(x, state[0] if state else None),)


class TGCN(NodeRecurrent):
    """T-GCN (Zhao et al., 2019): two graph convolutions, then a GRU for each node."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = GCNConv(in_channels, hidden_channels)
        self.second = GCNConv(hidden_channels, hidden_channels)
        self.cell = nn.GRUCell(hidden_channels, hidden_channels)
        self.head = nn.Linear(hidden_channels, out_channels)

    def encode(self, ops: Operators, snapshot: Data) -> Any:
        hidden = ops.convolve(self.first, snapshot, then=torch.relu)
        return ops.convolve(self.second, snapshot, hidden)


class GATLSTM(NodeRecurrent):
    """Graph attention, then an LSTM for each node. Edge weights are not used."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, *, heads: int = 4
    ) -> None:
        super().__init__()
        check_whole("heads", heads, 1)
        if hidden_channels % heads:
            raise ValueError(f"hidden_channels ({hidden_channels}) must be a multiple of {heads=}")
        self.attention = GATConv(in_channels, hidden_channels // heads, heads)
        self.cell = nn.LSTMCell(hidden_channels, hidden_channels)
        self.head = nn.Linear(hidden_channels, out_channels)

    def encode(self, ops: Operators, snapshot: Data) -> Any:
        return ops.attend(self.attention, snapshot, then=F.elu)


class EvolveGCN(Model):
    """EvolveGCN-H (Pareja et al., 2020): two graph convolutions, whose weights GRUs evolve."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = GCNConv(in_channels, hidden_channels)
        self.second = GCNConv(hidden_channels, hidden_channels)
        self.evolve_first = _Evolution(in_channels)
        self.evolve_second = _Evolution(hidden_channels)
        self.head = nn.Linear(hidden_channels, out_channels)

    def operators(self, ops: Operators, window: Sequence[Data]) -> Any:
        first, second = self.first.lin.weight, self.second.lin.weight
        for snapshot in window:
            first = ops.dense(self.evolve_first, snapshot.x, first)
            hidden = ops.convolve(self.first, snapshot, weight=first, then=F.silu)
            second = ops.dense(self.evolve_second, hidden, second)
        hidden = ops.convolve(self.second, window[-1], hidden, weight=second, then=F.silu)
        return ops.dense(self.head, hidden)


class _Evolution(nn.Module):
    """Each row of a weight matrix is a GRU's state, fed by one of the best-scoring nodes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(torch.randn(channels) / channels**0.5)
        self.cell = nn.GRUCell(channels, channels)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        direction = F.normalize(self.direction, dim=0)
        with torch.no_grad():
            best = (x @ direction).topk(min(len(weight), len(x))).indices
        chosen = x.index_select(0, best)
        summary = chosen * (chosen @ direction).tanh().unsqueeze(1)
        evolved: Tensor = self.cell(F.pad(summary, (0, 0, 0, len(weight) - len(best))), weight)
        return evolved
