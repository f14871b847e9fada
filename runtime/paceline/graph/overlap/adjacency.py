"""A graph convolution taken apart: the adjacency as a sparse matrix, and products with it."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from paceline.graph.model import Activation

Adjacency = tuple[Tensor, Tensor]
"""The matrix and its transpose, both by rows, so that backward is as quick as forward."""

with warnings.catch_warnings():
    # torch says once a process that this layout is in beta. Lanes could not filter that safely.
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.zeros(1, 1).to_sparse_csr()


def normalised(
    edges: Tensor,
    weights: Tensor | None,
    nodes: int,
    improved: bool,
    self_loops: bool,
    dtype: torch.dtype,
) -> Adjacency:
    dtype = torch.promote_types(dtype, torch.float32)  # CPUs have no narrower sparse product.
    edges, values = gcn_norm(edges, weights, nodes, improved, self_loops, dtype=dtype)
    if not values.isfinite().all():
        raise ValueError(
            "a node's incoming edge weights sum to less than zero, so a graph convolution "
            "cannot normalise them. Make the weights positive, or remove edge_weight."
        )
    values = values.to(dtype)
    return _by_rows(edges.flip(0), values, nodes), _by_rows(edges, values, nodes)


def aggregate(
    adjacency: Adjacency, x: Tensor, bias: Tensor | None = None, then: Activation | None = None
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        product = _Product.apply(x.to(adjacency[0].dtype), *adjacency)  # type: ignore[no-untyped-call]
    output: Tensor = product.to(x.dtype) if bias is None else product.to(x.dtype) + bias
    return then(output) if then else output


def transform(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then: Activation | None = None
) -> Tensor:
    output = F.linear(x, weight, bias)
    return then(output) if then else output


def _by_rows(places: Tensor, values: Tensor, nodes: int) -> Tensor:
    shape = nodes, nodes
    entries = torch.sparse_coo_tensor(places, values, shape, check_invariants=False)
    matrix = entries.coalesce().to_sparse_csr()
    # MKL would otherwise narrow the indices in every product.
    kind = torch.int32 if max(nodes, len(values)) < 2**31 else torch.int64
    starts, columns = matrix.crow_indices().to(kind), matrix.col_indices().to(kind)
    return torch.sparse_csr_tensor(starts, columns, matrix.values(), shape, check_invariants=False)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        ctx.transposed = transposed
        return _multiply(matrix, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(ctx.transposed, gradient), None, None


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    return matrix @ x.contiguous() if len(x) else x.clone()
