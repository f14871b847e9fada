"""One operator, cut off from the others, so that its forward and backward can each run alone."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from paceline.graph.balance.costs import SnapshotSize
from paceline.graph.model import Function
from paceline.graph.overlap.topology import Kind
from paceline.graph.overlap.values import buffers, leaves, mapped
from paceline.hardware.devices import Stream


@dataclass(eq=False, slots=True)
class Operator:
    kind: Kind
    function: Function
    arguments: tuple[Any, ...]
    inputs: list["Operator"]
    group: int
    """Which of the rank's groups asked for it first."""
    size: SnapshotSize
    """Of the snapshot that it works on, as far as its arguments tell."""
    key: Hashable | None = None
    """Set if the result depends on snapshots alone."""
    result: Any = None
    done: bool = False
    _gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each is a tensor of the result, and the copy in which a consumer leaves its gradient."""

    def forward(self, stream: Stream | None) -> None:
        arguments = mapped(_take, self.arguments) if self.inputs else self.arguments
        if stream is not None:
            _use_on(stream, [source.result for source in self.inputs])
        try:
            self.result = self.function(*arguments)
        except Exception as error:
            error.add_note(f"in the operator {self.name}")
            raise
        self.done = True
        if self.key is not None and any(t.requires_grad for t in buffers(self.result)):
            raise ValueError(
                f"{self.name} depends on a parameter, so its result cannot be kept between steps. "
                "Call it through ops.graph or ops.dense, not ops.fixed."
            )

    def seed(self, scale: float) -> None:
        """Make this the end of the graph, as if its result were multiplied by `scale`."""
        if self.result.requires_grad:
            self.cut(self.result).grad = torch.full_like(self.result, scale)

    def backward(self, stream: Stream | None) -> None:
        """Call it after every consumer's backward. It lets go of the result."""
        pairs = [(output, cut.grad) for output, cut in self._gradients if cut.grad is not None]
        self.result, self._gradients = None, []
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            if stream is not None:
                _use_on(stream, gradients)
            torch.autograd.backward(outputs, gradients)

    def cut(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        copy = value.detach().requires_grad_()
        self._gradients.append((value, copy))
        return copy

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)


class Placeholder:
    """What a model holds in place of an operator's result."""

    __slots__ = ("operator",)

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_YET)

    __getitem__ = __iter__ = __bool__ = __neg__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NOT_YET}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_YET)


_NOT_YET = (
    "in training, ops returns a placeholder that has no value yet. Pass it to a function through "
    "ops.dense or ops.graph, and work on it there."
)


def inputs_of(arguments: Any) -> list[Operator]:
    return list({leaf.operator: None for leaf in leaves(arguments) if type(leaf) is Placeholder})


def _take(argument: Any) -> Any:
    if type(argument) is not Placeholder:
        return argument
    return mapped(argument.operator.cut, argument.operator.result)


def _use_on(stream: Stream, value: Any) -> None:
    """Keep the allocator from handing out memory that the other lane made and this one reads."""
    for tensor in buffers(value):
        stream.keep(tensor)
