"""Graph attention that never makes a row of features for each edge.

Each head gets a copy of the graph, in which node `i` is `i * heads + head`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import GATConv
from torch_geometric.utils import add_self_loops, remove_self_loops

from paceline.graph.model import Activation


class Edges(NamedTuple):
    """In the order of their targets."""

    sources: Tensor
    targets: Tensor
    target_starts: Tensor
    by_source: Tensor
    """The order of their sources, which backward follows."""
    source_starts: Tensor


def edges_by_head(edges: Tensor, nodes: int, heads: int, self_loops: bool) -> Edges:
    if self_loops:
        edges = add_self_loops(remove_self_loops(edges)[0], num_nodes=nodes)[0]
    copies = (edges[:, :, None] * heads + torch.arange(heads, device=edges.device)).flatten(1)
    sources, targets = copies[:, copies[1].argsort(stable=True)]
    ordered, by_source = sources.sort(stable=True)
    every = torch.arange(nodes * heads, device=edges.device)
    starts = torch.searchsorted(targets, every), torch.searchsorted(ordered, every)
    return Edges(sources, targets, starts[0], by_source, starts[1])


def project(layer: GATConv, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's features, and each node's part of an edge's score as source and as target."""
    weight = layer.lin.weight.view(layer.heads, layer.out_channels, -1)
    scoring = torch.einsum("shc,hci->shi", torch.cat([layer.att_src, layer.att_dst]), weight)
    parts = F.linear(x, scoring.flatten(0, 1)).unflatten(1, (2, layer.heads))
    return layer.lin(x).view(-1, layer.out_channels), parts.transpose(0, 1).flatten(1)


def attend(
    layer: GATConv, edges: Edges, projected: tuple[Tensor, Tensor], then: Activation | None
) -> Tensor:
    wide = torch.promote_types(projected[0].dtype, torch.float32)
    rows, parts = (tensor.to(wide) for tensor in projected)
    with torch.autocast(rows.device.type, enabled=False):
        scores = parts[0].index_select(0, edges.sources) + parts[1].index_select(0, edges.targets)
        weights = _softmax(F.leaky_relu(scores, layer.negative_slope), edges.targets, len(rows))
        weights = F.dropout(weights, layer.dropout, layer.training)
        sums = _weighted_sums(rows.detach(), edges.sources, edges.target_starts, weights)
        sums = _ToSources.apply(sums, rows, weights.detach(), edges)  # type: ignore[no-untyped-call]
    heads = sums.to(projected[0].dtype).view(-1, layer.heads, layer.out_channels)
    output: Tensor = heads.flatten(1) if layer.concat else heads.mean(1)
    output = output if layer.bias is None else output + layer.bias
    return then(output) if then else output


def _softmax(scores: Tensor, targets: Tensor, nodes: int) -> Tensor:
    zeros = scores.new_zeros(nodes)
    highest = zeros.scatter_reduce(0, targets, scores.detach(), "amax", include_self=False)
    powers = (scores - highest.index_select(0, targets)).exp()
    return powers / zeros.index_add(0, targets, powers).index_select(0, targets)


def _weighted_sums(rows: Tensor, which: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(which, rows, starts, mode="sum", per_sample_weights=weights)


class _ToSources(torch.autograd.Function):
    """Gives the rows their gradient. `embedding_bag` would sort the edges for that in each step."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, rows: Tensor, weights: Tensor, edges: Edges) -> Tensor:
        ctx.weights, ctx.edges = weights, edges
        return sums.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        edges, gradient = ctx.edges, gradient.contiguous()
        targets, weights = (
            t.index_select(0, edges.by_source) for t in (edges.targets, ctx.weights)
        )
        return gradient, _weighted_sums(gradient, targets, edges.source_starts, weights), None, None
