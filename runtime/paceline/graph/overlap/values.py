"""Reaching the tensors in what operators take and give."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch_geometric.data import Data

_NESTED = (tuple, list, dict)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map`, but quick for the usual cases: a step calls it hundreds of times."""
    if type(value) is tuple:
        return tuple([mapped(function, item) for item in value])
    return tree_map(function, value) if isinstance(value, _NESTED) else function(value)


def leaves(value: Any) -> list[Any]:
    if type(value) is tuple:
        return [leaf for item in value for leaf in leaves(item)]
    return tree_leaves(value) if isinstance(value, _NESTED) else [value]


def buffers(value: Any) -> list[Tensor]:
    """The plain tensors that hold `value`'s data, also inside sparse tensors and snapshots."""
    found: list[Tensor] = []
    for leaf in leaves(value):
        if isinstance(leaf, Data):
            found += buffers(leaf.to_dict())
        elif not isinstance(leaf, Tensor):
            continue
        elif leaf.layout in (torch.sparse_csr, torch.sparse_bsr):
            found += [leaf.crow_indices(), leaf.col_indices(), leaf.values()]
        elif leaf.layout in (torch.sparse_csc, torch.sparse_bsc):
            found += [leaf.ccol_indices(), leaf.row_indices(), leaf.values()]
        else:
            found += [leaf._indices(), leaf._values()] if leaf.is_sparse else [leaf]
    return found
