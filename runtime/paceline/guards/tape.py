"""What a script computes from a batch, recorded so that it can be computed again on other rows.

It follows blocks of memory, so views and detached tensors need no record. Whatever does not depend
on the batch is kept as it was.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.common.nested import tensors_in
from paceline.compat import operators
from paceline.lending.calls import UnfitError

_Memory = dict[int, torch.UntypedStorage]


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies."""

    block: int
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def within(self, memory: _Memory) -> Tensor:
        storage = memory[self.block]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


@dataclass(frozen=True)
class _Entry:
    run: Callable[[Any], Any]
    arguments: Any
    """With a place for each tensor that depends on the batch."""
    outputs: list[_Place | None]
    reads: set[int]
    writes: set[int]
    fault: str | None
    """Why it cannot be run again."""


class Tape(operators.OperatorWatcher):
    isolates = False

    def __init__(self, rows: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._blocks = weakref.WeakKeyDictionary()
        self._makers: list[Callable[[], torch.UntypedStorage]] = []
        self._entries: list[_Entry] = []
        self._is_over = False
        self._was_read = False
        """Whether the host has read values, from which it may compute what it likes."""
        self._rows = [self._follow(tensor, keep=True) for tensor in rows]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with operators.telling_of_reads(self._note_read), operators.watching(self):
                yield
        finally:
            self._is_over = True  # It stays in force on a thread that has only drawn the batch.

    def run(self, operation: operators.Operation, plain: Callable[[], Any]) -> Any:
        operator, arguments, written = operation
        if self._is_over:
            return plain()
        given, fault = [*tensors_in(arguments)], None
        if operator.name == "lift_fresh" and self._was_read:
            written, fault = given, "takes values that the host may have computed from the batch"
        elif not any(map(self._place, given)):
            return plain()
        elif operator.name == "_local_scalar_dense":
            self._note_read(given[0])
        elif operator.calls_peers:
            written, fault = given, "takes values from other ranks"
        elif "batch_norm" in operator.name and arguments.get("training"):
            fault = "has a BatchNorm outside the model"
        elif self._was_read and any(type(v) is float and v % 1 for v in arguments.values()):
            fault = "takes a number that the host may have computed from the batch"
        changed = [self._follow(tensor, keep=True) for tensor in written]
        self.note(
            lambda named: operator.call(**named), arguments, output := plain(), fault, changed
        )
        return output

    def note(
        self,
        run: Callable[[Any], Any],
        arguments: Any,
        output: Any,
        fault: str | None = None,
        changed: Sequence[_Place | None] = (),
    ) -> None:
        """`run(arguments)` would give this output."""
        reads = {place.block for place in map(self._place, tensors_in(arguments)) if place}
        arguments = operators.map_only(Tensor, lambda t: self._place(t) or t, arguments)
        if not all(map(operators.is_plain, tensors_in(arguments))):
            fault = "computes with a tensor that is sparse or of another class"
        outputs = [self._follow(tensor, keep=False) for tensor in tensors_in(output)]
        writes = {place.block for place in (*outputs, *changed) if place}
        self._entries.append(_Entry(run, arguments, outputs, reads, writes, fault))

    def towards(self, loss: Tensor) -> Callable[[Sequence[Tensor]], float]:
        """The loss as a function of the rows. Both raise `UnfitError`."""
        if not (end := self._place(loss)) or loss.numel() != 1:
            raise UnfitError("cannot be followed from the batch's tensors")
        needed, steps = {end.block}, []
        for entry in reversed(self._entries):
            if entry.writes & needed:
                if entry.fault:
                    raise UnfitError(entry.fault)
                steps.append((entry, needed))
                needed = needed | entry.reads
        return functools.partial(self._play, steps[::-1], end)

    def _play(
        self, steps: list[tuple[_Entry, set[int]]], end: _Place, rows: Sequence[Tensor]
    ) -> float:
        """Each step comes with the blocks that are needed after it."""
        memory: _Memory = {}

        def tensor_at(place: _Place) -> Tensor:
            if place.block not in memory:
                memory[place.block] = self._makers[place.block]()
            return place.within(memory)

        try:
            for place, values in zip(self._rows, rows, strict=True):
                if place:
                    tensor_at(place).copy_(values)
            given = set(memory)
            for entry, needed in steps:
                output = entry.run(operators.map_only(_Place, tensor_at, entry.arguments))
                for place, values in zip(entry.outputs, tensors_in(output), strict=True):
                    if place and place.block in needed:
                        if values.shape != place.layout[1]:
                            raise UnfitError("has shapes that follow the batch's values")
                        tensor_at(place).copy_(values)
                for block in memory.keys() - needed - given:
                    del memory[block]
            return float(tensor_at(end))
        except (RuntimeError, ValueError, IndexError) as error:
            raise UnfitError(f"fails on other rows ({str(error).partition(chr(10))[0]})") from None

    def _place(self, tensor: Tensor) -> _Place | None:
        with operators.as_plain_tensors():
            block = (
                self._blocks.get(tensor.untyped_storage()) if operators.is_plain(tensor) else None
            )
            if block is None:
                return None
            return _Place(
                block, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
            )

    def _follow(self, tensor: Tensor, *, keep: bool) -> _Place | None:
        """From now on it depends on the batch. It may `keep` the values that it has so far."""
        with operators.as_plain_tensors():
            if operators.is_plain(tensor) and (own := tensor.untyped_storage()) not in self._blocks:
                self._blocks[own] = len(self._makers)
                fresh = functools.partial(torch.UntypedStorage, own.nbytes(), device=own.device)
                self._makers.append(own.clone().clone if keep else fresh)
        return self._place(tensor)

    def _note_read(self, tensor: Tensor) -> None:
        # A truth value only chooses a branch, as in a check for NaN.
        self._was_read |= bool(self._place(tensor)) and (
            tensor.dtype != torch.bool or tensor.ndim > 0
        )
