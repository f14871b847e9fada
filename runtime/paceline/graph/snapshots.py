"""Snapshots, and the groups of them that make one sample each."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from paceline.common.arguments import check_whole


@dataclass(frozen=True, eq=False)
class Group:
    """One sample: the `window` that a model reads, and the `target` that its loss may read."""

    start: int
    """The place of the window's first snapshot in the sequence."""
    window: tuple[Data, ...]
    target: Data

    def to(self, device: torch.device | str) -> "Group":
        """A copy on `device`. Other groups that hold the same snapshots are not changed."""
        window = tuple(moved(snapshot, device) for snapshot in self.window)
        return replace(self, window=window, target=moved(self.target, device))


def groups(
    snapshots: Iterable[Data], *, window: int, horizon: int = 1, stride: int = 1
) -> list[Group]:
    """Cut a sequence of snapshots into sliding windows.

    Args:
        window: The snapshots that the model reads for one prediction.
        horizon: How far the target lies beyond the window's last snapshot. With 0 it is that one.
        stride: How far each window lies beyond the one before.
    """
    for name, value, least in ("window", window, 1), ("horizon", horizon, 0), ("stride", stride, 1):
        check_whole(name, value, least)
    if isinstance(snapshots, Data | str):
        raise TypeError("snapshots must be a list of Data objects. For a file, call graph.read.")
    sequence = _complete(list(snapshots))
    span = window + horizon
    if len(sequence) < span:
        raise ValueError(
            f"a window of {window} with a horizon of {horizon} needs {span} snapshots, "
            f"but there are {len(sequence)}"
        )
    return [
        Group(start, tuple(sequence[start : start + window]), sequence[start + span - 1])
        for start in range(0, len(sequence) - span + 1, stride)
    ]


def common_nodes(first: Data, second: Data) -> tuple[Tensor, Tensor]:
    """The rows in `first` and the rows in `second` of the nodes that both have.

    Nodes are matched by `n_id`, or without it by row. The second tensor is in ascending order.
    """
    device = first.edge_index.device
    if "n_id" not in first or not first.num_nodes:
        rows = torch.arange(min(first.num_nodes, second.num_nodes), device=device)
        return rows, rows
    ids, order = first.n_id.sort()
    places = torch.searchsorted(ids, second.n_id.contiguous()).clamp_(max=len(ids) - 1)
    rows = (ids[places] == second.n_id).nonzero().squeeze(1)
    return order[places[rows]], rows


def moved(snapshot: Data, device: torch.device | str) -> Data:
    return copy.copy(snapshot).to(device)  # `Data.to` works in place.


def _complete(snapshots: list[Data]) -> list[Data]:
    """Checked copies that all have `x` and `edge_index`, and all or none `n_id`."""
    for index, snapshot in enumerate(snapshots):
        if not isinstance(snapshot, Data):
            raise TypeError(
                f"snapshot {index} is a {type(snapshot).__name__}, not a torch_geometric Data"
            )
    example = next((s.x for s in snapshots if isinstance(s.x, Tensor) and len(s.x)), None)
    named = any("n_id" in snapshot for snapshot in snapshots)
    copies = [copy.copy(snapshot) for snapshot in snapshots]
    for index, snapshot in enumerate(copies):
        _fill_in(snapshot, example, named)
        problem = _node_problem(snapshot, example, named) or _edge_problem(snapshot)
        if problem:
            raise ValueError(f"snapshot {index}: {problem}")
    return copies


def _fill_in(snapshot: Data, example: Tensor | None, named: bool) -> None:
    nothing = torch.zeros(0, dtype=torch.int64, device=None if example is None else example.device)
    if snapshot.edge_index is None and "adj_t" not in snapshot:
        snapshot.edge_index = nothing.view(2, 0)
    if example is not None and _is_empty(snapshot):
        snapshot.x = example.new_zeros(0, *example.shape[1:])
        if named:
            snapshot.n_id = nothing
    # Where PyTorch Geometric Temporal's iterators put the weights.
    if snapshot.edge_weight is None and getattr(snapshot.edge_attr, "ndim", 0) == 1:
        snapshot.edge_weight = snapshot.edge_attr
    if snapshot.edge_weight is not None and example is not None and example.is_floating_point():
        snapshot.edge_weight = torch.as_tensor(snapshot.edge_weight).to(example.dtype)


def _is_empty(snapshot: Data) -> bool:
    if snapshot.x is not None:
        return not len(snapshot.x)
    declared = snapshot.num_nodes if "num_nodes" in snapshot else 0
    return not (declared or snapshot.num_edges or len(snapshot.get("n_id", ())))


def _node_problem(snapshot: Data, example: Tensor | None, named: bool) -> str | None:
    x = snapshot.x
    if example is None or not isinstance(x, Tensor):
        return "x must be a tensor with a row for each node. Without features, use ones or degrees."
    if x.shape[1:] != example.shape[1:] or x.dtype != example.dtype:
        return (
            f"x is {x.dtype} of shape {tuple(x.shape)}, "
            f"but an earlier one is {example.dtype} of shape {tuple(example.shape)}"
        )
    if snapshot.num_nodes != len(x):
        return f"num_nodes is {snapshot.num_nodes}, but x has {len(x)} rows"
    if not x.isfinite().all():
        return f"x is not finite in row {int((~x.isfinite()).nonzero()[0, 0])}"
    ids = snapshot.get("n_id")
    if named and (not isinstance(ids, Tensor) or ids.shape != (len(x),)):
        return f"once any snapshot has n_id, each needs a tensor with an id for each row ({len(x)})"
    if named and len(ids.unique()) < len(ids):
        return "n_id names a node twice"
    return None


def _edge_problem(snapshot: Data) -> str | None:
    edges, weights = snapshot.edge_index, snapshot.edge_weight
    if not isinstance(edges, Tensor) or edges.shape[:-1] != (2,) or edges.dtype != torch.int64:
        return "edge_index must be an int64 tensor of shape (2, edges)"
    if len(outside := edges[(edges < 0) | (edges >= snapshot.num_nodes)]):
        return (
            f"edge_index holds {int(outside[0])}, but x has {snapshot.num_nodes} rows. Edges name "
            "rows of their own snapshot; ids that last across snapshots go in n_id."
        )
    if weights is not None and (weights.shape != edges.shape[1:] or not weights.isfinite().all()):
        return f"edge_weight must hold a finite number for each of the {edges.shape[1]} edges"
    return None
