"""A veto on modules that compute with a statistic of their batch.

A comparison can pass such a module by chance: a router may send all rows one way at first, and a
term may have a weight of zero. So a statistic may only be added up, scaled and returned.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from paceline.common.nested import tensors_in
from paceline.compat.operators import Operation
from paceline.lending.calls import UnfitError

_LINEAR = "add", "sub", "neg", "sum", "mean", "div", "stack", "cat", "clone", "copy", "_to_copy"


class Pooling:
    """Sees a forward pass on a prime number of rows, so that a shape shows whether it has them."""

    def __init__(self, rows: int, inputs: Iterable[Tensor]) -> None:
        self._rows = rows
        self._values = weakref.WeakSet(memory(t for t in inputs if t.is_floating_point()))
        """What comes from the rows and the parameters, and not from labels and masks alone."""
        self._pooled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note(self, operation: Operation, outputs: list[Tensor]) -> None:
        operator = operation.operator
        inputs, name = [*tensors_in(operation.arguments)], operator.name.removesuffix("_")
        values = [t for t in inputs if not self._values.isdisjoint(memory([t]))]
        pooled = [t for t in inputs if not self._pooled.isdisjoint(memory([t]))]
        has_rows = any(map(self._has_rows, outputs))
        if pooled and not name.endswith("_like") and not name.startswith("new_"):
            scaled = name == "mul" and len(pooled) == 1
            if (has_rows and any(map(self._has_rows, values))) or not (scaled or name in _LINEAR):
                raise UnfitError(f"computes with a statistic of its batch, in {name}")
            self._pooled.update(memory(outputs))
        elif operator.reduces and not has_rows and any(map(self._has_rows, values)):
            self._pooled.update(memory(outputs[:1]))  # A loss's second output is its count.
        if values or any(isinstance(t, nn.Parameter) for t in inputs):
            self._values.update(memory(outputs))

    def _has_rows(self, tensor: Tensor) -> bool:
        return any(size and not size % self._rows for size in tensor.shape)


def memory(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """Views share it, so they need no following."""
    return [t.untyped_storage() for t in tensors if t.layout is torch.strided]
