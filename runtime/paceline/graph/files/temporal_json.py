"""The JSON layouts of PyTorch Geometric Temporal's data sets. Values are not scaled or lagged."""

import json
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

_SIGNALS = ("FX", "X", "block", "y")
_Graph = tuple[Tensor, Tensor | None]


def snapshots(text: str) -> list[Data]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    if "edge_mapping" in document:
        found = _mapped(document)
    elif "links" in document and "nodes" in document:
        found = _node_link(document)
    elif isinstance(document.get("0"), dict) and "time_periods" in document:
        found = _by_period(document)
    elif "edges" in document and any(name in document for name in _SIGNALS):
        graph = _graph(document, ("edges",), ("weights",))
        signal = next(name for name in _SIGNALS if name in document)
        found = [_snapshot(graph, y) for y in _numbers(document, signal, ranks=(2, 3))]
    else:
        raise ValueError(
            f"its keys {list(document)[:8]} fit no layout of PyTorch Geometric Temporal that is "
            "read here. Build a list of Data objects from it."
        )
    for period, snapshot in enumerate(found):
        if snapshot.num_edges and int(snapshot.edge_index.max()) >= snapshot.num_nodes:
            raise ValueError(
                f"an edge of period {period} names node {int(snapshot.edge_index.max())}, "
                f"but there are values for only {snapshot.num_nodes} nodes"
            )
    return found


def _mapped(document: dict[str, Any]) -> list[Data]:
    """England COVID: edges by period, and one table of values."""
    values = _numbers(document, "y", ranks=(2,))
    if "time_periods" in document and _periods(document) != len(values):
        raise ValueError(f"time_periods is {_periods(document)}, but y has {len(values)} rows")
    found = []
    for period, y in enumerate(values):
        edges, weights = (("edge_mapping", k, str(period)) for k in ("edge_index", "edge_weight"))
        found.append(_snapshot(_graph(document, edges, weights), y))
    return found


def _by_period(document: dict[str, Any]) -> list[Data]:
    """Twitter tennis and Wikipedia maths: an object for each period, with or without edges."""
    static = _graph(document, ("edges",), ("weights",)) if "edges" in document else None
    found = []
    for key in map(str, range(_periods(document))):
        graph = static or _graph(document, (key, "edges"), (key, "weights"))
        y = _numbers(document, key, "y", ranks=(1,))
        x = _numbers(document, key, "X", ranks=(2,)) if "X" in document[key] else None
        if x is not None and len(x) != len(y):
            raise ValueError(f"{_where((key, 'X'))} has {len(x)} rows, but y has {len(y)}")
        found.append(_snapshot(graph, y, x))
    return found


def _node_link(document: dict[str, Any]) -> list[Data]:
    """Montevideo buses: a series for each node, and links between their ids."""
    try:
        nodes, links = document["nodes"], document["links"]
        row = {node.get("bus_stop", node.get("id")): place for place, node in enumerate(nodes)}
        plain = {
            "links": [[row[link["source"]], row[link["target"]]] for link in links],
            "weight": [link.get("weight", 1) for link in links],
            "y": [node["y"] for node in nodes],
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"each node needs an id and y, and each link a known source and target: {error!r}"
        ) from None
    graph = _graph(plain, ("links",), ("weight",))
    return [_snapshot(graph, y) for y in _numbers(plain, "y", ranks=(2,)).T.contiguous()]


def _snapshot(graph: _Graph, y: Tensor, x: Tensor | None = None) -> Data:
    y = y.to(torch.get_default_dtype(), copy=True)
    x = (y[:, None] if y.ndim == 1 else y).clone() if x is None else x.to(y.dtype)
    return Data(x=x, edge_index=graph[0], edge_weight=graph[1], y=y)


def _graph(document: Any, edges: tuple[str, ...], weights: tuple[str, ...]) -> _Graph:
    pairs = _numbers(document, *edges, ranks=(2,))
    if len(pairs) and (pairs.shape[1] != 2 or (pairs % 1 != 0).any() or (pairs < 0).any()):
        raise ValueError(f"{_where(edges)} must hold pairs of node numbers")
    index = pairs.reshape(-1, 2).long().T.contiguous()
    if _find(document, weights) is None:
        return index, None
    values = _numbers(document, *weights, ranks=(1,))
    if len(values) != len(pairs):
        raise ValueError(f"{_where(weights)} has {len(values)} entries for {len(pairs)} edges")
    return index, values.to(torch.get_default_dtype())


def _periods(document: dict[str, Any]) -> int:
    count = document["time_periods"]
    if type(count) not in (int, float) or count % 1 or count < 1:
        raise ValueError(f"time_periods must be a positive whole number, not {count!r}")
    return int(count)


def _numbers(document: Any, *keys: str, ranks: tuple[int, ...]) -> Tensor:
    value = _find(document, keys)
    if value is None:
        raise ValueError(f"{_where(keys)} is missing")
    try:
        numbers = torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{_where(keys)} is not a table of numbers: {error}") from None
    if numbers.ndim not in ranks and value != []:
        raise ValueError(f"{_where(keys)} has {numbers.ndim} dimensions, not {ranks[0]}")
    if len(bad := (~numbers.isfinite()).nonzero()):
        raise ValueError(f"{_where((*keys, *bad[0].tolist()))} is not finite")
    return numbers


def _find(document: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _where(keys: tuple[str | int, ...]) -> str:
    return "".join(f"[{json.dumps(key)}]" for key in keys)
