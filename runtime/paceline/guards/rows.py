"""Following a batch's samples through every operator of a forward pass and its loss.

It only watches: each operator runs once, on its own arguments. Origins are kept for memory and not
for tensors, so a view of any kind finds its samples from its strides.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.common.nested import tensors_in
from paceline.compat.operators import Operator, OperatorWatcher
from paceline.guards.row_rules import Call, Mixed, Operand, Origin, Rows, Total, origin_of

_UNSEEN = Mixed("a part of it is computed by a kernel or library that Paceline cannot see into")
_UNRELATED = Mixed("it is not seen to come from the tensors of the batch drawn last")
_SCATTERED = Mixed("it reads or writes the samples of a batch one by one, or across each other")
_OVERWRITING = "copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_"

Numbers = list[tuple[str, float]]
"""Each plain number that an operator applied to the samples' values, with the operator's name."""


class RowTracer(OperatorWatcher):
    """Sees the operators that this thread runs between `start` and `stop`."""

    def __init__(self, batch: Any, samples: int) -> None:
        super().__init__()
        self.numbers: Numbers = []
        self._samples = samples
        self._memory = weakref.WeakKeyDictionary[torch.UntypedStorage, Origin]()
        """The `dim` of `Rows` here is the stride from one sample to the next."""
        self._lost: Mixed | None = None
        foreign = Mixed("the batch holds a tensor that has no row for each sample")
        for tensor in tensors_in(batch):
            has_rows = _is_dense(tensor) and tensor.shape[:1] == (samples,)
            self._write(tensor, Rows(0, np.arange(samples)) if has_rows else foreign)

    def doubt(self, loss: Tensor) -> str | None:
        """Why the loss is not known to add up a term for each sample."""
        origin = self._lost or self._read(loss) or _UNRELATED
        if isinstance(origin, Total) or self._samples < 2:
            return None
        return origin.cause if isinstance(origin, Mixed) else "it is not a single number"

    def after_operator(self, operator: Operator, result: Any) -> None:
        try:
            self._note(operator, result)
        except Exception as error:  # What cannot be followed costs the shares, and not the run.
            self._lost = Mixed(f"Paceline could not follow {operator.name}: {error!r}")

    def _note(self, operator: Operator, result: Any) -> None:
        name, arguments = operator.name, operator.arguments
        for parameter in tensors_in(arguments):
            # FSDP gathers them into memory that was not seen to be filled.
            if isinstance(parameter, nn.Parameter) and _is_dense(parameter):
                self._memory.pop(parameter.untyped_storage(), None)
        outputs = [*tensors_in(result), *operator.written]
        if "empty" in name or (name == "lift_fresh" and self._samples in result.shape):
            self._write_all(outputs, _UNSEEN)
        elif not (operator.is_view or name.startswith("new_") or name.endswith("_like")):
            self._follow(operator, outputs)

    def _follow(self, operator: Operator, outputs: list[Tensor]) -> None:
        unread = ["out", "self"] if operator.name in _OVERWRITING else ["out"]
        operands = [*self._operands({**operator.arguments, **dict.fromkeys(unread)})]
        if not operands:
            for tensor in filter(_fills_its_memory, outputs):
                self._memory.pop(tensor.untyped_storage(), None)
            return
        call = Call(
            operator.name.removesuffix("_"), operator.pointwise, operator.arguments, operands
        )
        if call.pointwise and any(map(_holds_values, operands)):
            numbers = (v for v in call.arguments.values() if isinstance(v, int | float))
            self.numbers += [(call.name, float(n)) for n in numbers]
        for output in outputs:
            self._write(output, origin_of(call, output, self._samples))

    def _operands(self, arguments: Mapping[str, Any]) -> Iterable[Operand]:
        for name, value in arguments.items():
            for tensor in tensors_in(value):
                if origin := self._read(tensor):
                    yield Operand(name, tensor, origin)

    def _read(self, tensor: Tensor) -> Origin | None:
        whole = self._memory.get(tensor.untyped_storage()) if _is_dense(tensor) else None
        if not (isinstance(whole, Rows) and tensor.numel()):
            return whole if tensor.numel() else None
        # The samples along each edge of the tensor, from its first corner and from its last.
        steps = [np.arange(n) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        first = int(tensor.storage_offset())
        last = first + sum(int(each[-1]) for each in steps)
        found = []
        for dim, each in enumerate(steps):
            offsets = np.stack([first + each, last - each[-1] + each])
            near, far = whole.samples[offsets // whole.dim % len(whole.samples)]
            if (near != near[0]).any() or (far != far[0]).any():
                found.append(Rows(dim, near) if np.array_equal(near, far) else _SCATTERED)
        return found[0] if len(found) == 1 else _SCATTERED

    def _write_all(self, tensors: Iterable[Tensor], origin: Origin) -> None:
        for tensor in filter(_is_dense, tensors):
            self._write(tensor, origin)

    def _write(self, tensor: Tensor, origin: Origin) -> None:
        if not _is_dense(tensor):
            self._lost = Mixed("it uses sparse or nested tensors")
            return
        memory = tensor.untyped_storage()
        before = None if _fills_its_memory(tensor) else self._memory.get(memory)
        if isinstance(origin, Rows):
            origin = Rows(tensor.stride(origin.dim), origin.samples) if tensor.numel() else origin
            # A part of some memory must lie as its samples do, or it would read as another's.
            starts_at_first = origin.dim and not tensor.storage_offset() // origin.dim
            if not starts_at_first or (before and not origin.is_same(before)):
                origin = before if isinstance(before, Mixed) else _SCATTERED
        elif before and not isinstance(origin, Mixed):
            origin = _SCATTERED
        self._memory[memory] = origin


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _fills_its_memory(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.nbytes >= tensor.untyped_storage().nbytes()


def _holds_values(operand: Operand) -> bool:
    tensor = operand.tensor
    return tensor.is_floating_point() and tensor.ndim > 0 and not isinstance(operand.origin, Total)
