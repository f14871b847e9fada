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
    """In the order of their targets. Both lists of starts end with the number of edges."""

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
    sources, targets = copies.index_select(1, copies[1].argsort(stable=True))
    ordered, by_source = sources.sort(stable=True)
    every = torch.arange(nodes * heads + 1, device=edges.device)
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
        scores, drops = F.leaky_relu(scores, layer.negative_slope), layer.training and layer.dropout
        kept = F.dropout(torch.ones_like(scores), layer.dropout) if drops else None
        sums = _Attention.apply(rows, scores, kept, edges)  # type: ignore[no-untyped-call]
    heads = sums.to(projected[0].dtype).view(-1, layer.heads, layer.out_channels)
    output: Tensor = heads.flatten(1) if layer.concat else heads.mean(1)
    output = (
        output.clone() if layer.bias is None else output + layer.bias
    )  # `then` may be in place.
    return then(output) if then else output


class _Attention(torch.autograd.Function):
    """Each target's sum of its sources' rows, weighted by the softmax of their scores."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, scores: Tensor, kept: Tensor | None, edges: Edges
    ) -> Tensor:
        zeros, targets = scores.new_zeros(len(rows)), edges.targets
        highest = zeros.scatter_reduce(0, targets, scores, "amax", include_self=False)
        weights = (scores - highest.index_select(0, targets)).exp_()
        weights /= zeros.index_add_(0, targets, weights).index_select(0, targets)
        used = weights if kept is None else weights * kept
        sums = _weighted_sums(rows, edges.sources, edges.target_starts, used)
        ctx.save_for_backward(rows, sums, weights, used)
        ctx.edges = edges
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (rows, sums, weights, used), edges = ctx.saved_tensors, ctx.edges
        gradient = gradient.contiguous()
        # The softmax takes from each edge its target's weighted mean, which `sums` already holds.
        means = (gradient * sums).sum(1).index_select(0, edges.targets)
        of_scores = used * _dot_products(gradient, rows, edges) - weights * means
        targets, used = (each.index_select(0, edges.by_source) for each in (edges.targets, used))
        return _weighted_sums(gradient, targets, edges.source_starts, used), of_scores, None, None


def _weighted_sums(rows: Tensor, which: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        which, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _dot_products(of_targets: Tensor, of_sources: Tensor, edges: Edges) -> Tensor:
    """For each edge, that of its two ends' rows."""
    count, shape = len(edges.sources), (len(of_targets), len(of_sources))
    if not 0 < count <= shape[0] * shape[1]:  # Parallel edges can outnumber a matrix's cells.
        return (of_targets[edges.targets] * of_sources[edges.sources]).sum(1)
    cells = edges.target_starts, edges.sources, of_targets.new_zeros(count)
    pattern = torch.sparse_csr_tensor(*cells, shape, check_invariants=False)
    products: Tensor = torch.sparse.sampled_addmm(pattern, of_targets, of_sources.T).values()
    return products
