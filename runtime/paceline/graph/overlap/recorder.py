"""Recording a step's operators, each once however many windows ask for it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, MessagePassing

from paceline.graph.balance.costs import SnapshotSize
from paceline.graph.model import Activation, Function, Operators
from paceline.graph.overlap import adjacency, attention
from paceline.graph.overlap.cache import MISSING, Cache
from paceline.graph.overlap.deferred import Operator, Placeholder, inputs_of
from paceline.graph.overlap.topology import Kind
from paceline.graph.overlap.values import leaves

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Known(NamedTuple):
    """A snapshot or one of its tensors."""

    name: Hashable
    """The same in every step."""
    size: SnapshotSize


class Recorder(Operators):
    def __init__(
        self, cache: Cache, known: Mapping[int, Known], *, stock: bool = False, lanes: int = 1
    ) -> None:
        """`known` goes by `id`, and may grow from group to group. With `stock`, layers run
        PyG's own code wherever that is safe."""
        self._stock, self._lanes = stock, lanes
        self.operators: list[Operator] = []
        self.reused = 0
        self._cache, self._known = cache, known
        self._group = -1
        self._seen: dict[Hashable, Operator] = {}
        self._repeats: Counter[Hashable] = Counter()

    def begin_group(self) -> None:
        self._group += 1
        self._repeats.clear()
        if not self._cache.limit:
            self._seen.clear()

    def graph(self, function: Function, *arguments: Any) -> Placeholder:
        return self._trained(Kind.GRAPH, function, arguments)

    def dense(self, function: Function, *arguments: Any) -> Placeholder:
        return self._trained(Kind.DENSE, function, arguments)

    def fixed(self, function: Function, *arguments: Any) -> Placeholder:
        key = _identity(function), self._describe(arguments, lasting=True)
        if key in self._seen:
            self.reused += self._seen[key].group != self._group
            return Placeholder(self._seen[key])
        operator = self._seen[key] = self._add(Kind.GRAPH, function, arguments)
        operator.key = key
        if (result := self._cache.get(key)) is not MISSING:
            operator.result, operator.done = result, True
            self.reused += 1
        return Placeholder(operator)

    def convolve(
        self,
        layer: GCNConv,
        snapshot: Data,
        x: Any = None,
        *,
        weight: Any = None,
        then: Activation | None = None,
    ) -> Any:
        if not _is_standard(layer) or id(snapshot) not in self._known:
            if weight is not None:  # Lending it to the layer would race with the other lane.
                raise ValueError(
                    "weight= needs a snapshot of the window, and a plain GCNConv with its "
                    "default normalize, cached, aggr and flow"
                )
            return super().convolve(layer, snapshot, x, then=then)
        # PyG would turn weights that cannot be normalised into NaN, and say nothing.
        if self._stock and snapshot.edge_weight is None and (weight is None or self._lanes == 1):
            return super().convolve(layer, snapshot, x, weight=weight, then=then)
        weight = layer.lin.weight if weight is None else weight
        edges = snapshot.edge_index, snapshot.edge_weight, snapshot.num_nodes
        options = layer.improved, layer.add_self_loops, layer.lin.weight.dtype
        matrix = self.fixed(adjacency.normalised, *edges, *options)
        if x is None and not snapshot.x.requires_grad:
            summed = self.fixed(adjacency.aggregate, matrix, snapshot.x)
            return self.dense(adjacency.transform, summed, weight, layer.bias, then)
        x = snapshot.x if x is None else x
        outputs, inputs = layer.lin.weight.shape
        if inputs <= outputs:
            summed = self.graph(adjacency.aggregate, matrix, x)
            return self.dense(adjacency.transform, summed, weight, layer.bias, then)
        narrow = self.dense(adjacency.transform, x, weight)
        return self.graph(adjacency.aggregate, matrix, narrow, layer.bias, then)

    def attend(
        self, layer: GATConv, snapshot: Data, x: Any = None, *, then: Activation | None = None
    ) -> Any:
        if self._stock or not _is_standard_attention(layer) or id(snapshot) not in self._known:
            return super().attend(layer, snapshot, x, then=then)
        shape = snapshot.num_nodes, layer.heads, layer.add_self_loops
        edges = self.fixed(attention.edges_by_head, snapshot.edge_index, *shape)
        projected = self.dense(attention.project, layer, snapshot.x if x is None else x)
        return self.graph(attention.attend, layer, edges, projected, then)

    def _trained(self, kind: Kind, function: Function, arguments: tuple[Any, ...]) -> Placeholder:
        call = _identity(function), self._describe(arguments, lasting=False)
        # One window may repeat a call on purpose, for another dropout mask.
        self._repeats[call] += 1
        key = call, self._repeats[call]
        if key in self._seen:
            self.reused += 1
        else:
            self._seen[key] = self._add(kind, function, arguments)
        return Placeholder(self._seen[key])

    def _add(self, kind: Kind, function: Function, arguments: tuple[Any, ...]) -> Operator:
        inputs = inputs_of(arguments)
        sizes = [known.size for leaf in leaves(arguments) if (known := self._known.get(id(leaf)))]
        size = sizes[0] if sizes else inputs[0].size if inputs else SnapshotSize(0, 0)
        self.operators.append(Operator(kind, function, arguments, inputs, self._group, size))
        return self.operators[-1]

    def _describe(self, value: Any, *, lasting: bool) -> Hashable:
        """Equal for equal arguments: within this step, or if `lasting`, in any."""
        if type(value) is Placeholder:
            if not lasting:
                return value.operator
            if value.operator.key is not None:
                return value.operator.key
        elif type(value) in _CONSTANTS:
            return repr(value)  # 1, 1.0 and True are equal, but not the same argument.
        elif isinstance(value, tuple | list):
            return type(value), *(self._describe(item, lasting=lasting) for item in value)
        elif isinstance(value, dict):
            return type(value), self._describe(list(value.items()), lasting=lasting)
        elif known := self._known.get(id(value)):
            return known.name
        elif isinstance(value, Tensor) and value.grad_fn is not None:
            raise ValueError(
                "an operator was given a tensor that was computed from parameters outside ops. "
                "Compute it through ops.dense or ops.graph."
            )
        elif not lasting:
            return id(value)  # The operator holds the value, so no other gets its id.
        raise TypeError(
            "ops.fixed takes snapshots of the window, their tensors, results of ops.fixed, numbers "
            "and strings. Anything else could change between steps: use ops.graph for it."
        )


def _identity(function: Function) -> Hashable:
    if not callable(function):
        raise TypeError(f"an operator must be a function or module, not {type(function).__name__}")
    return function if isinstance(function, Hashable) else function.__call__


def _is_standard(layer: GCNConv) -> bool:
    return type(layer) is GCNConv and layer.normalize and not layer.cached and _only_sums(layer)


def _is_standard_attention(layer: GATConv) -> bool:
    usual = type(layer) is GATConv and layer.lin is not None and layer.res is None
    return usual and layer.in_channels > 0 and _only_sums(layer)


def _only_sums(layer: MessagePassing) -> bool:
    return bool(
        layer.aggr in ("add", "sum")
        and layer.flow == "source_to_target"
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer.lin._forward_pre_hooks)
    )
