"""A module's arguments and outputs, taken apart so that their rows can be cut, sent and joined."""

import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from paceline.gradients.checksums import checksum

_MOST_SKELETON_BYTES = 1 << 16

LABELS, IGNORED = ("labels", "shift_labels"), -100

_LAYOUT = "cu_seq_lens_", "max_length_"
"""transformers' hints on where a whole batch's packed sequences begin. Pieces go without."""


class UnfitError(Exception):
    """Why a module's rows cannot move. Its text follows the module's name."""


class RowsMixError(UnfitError):
    """Its pieces ran, and gave other numbers."""


class Flat(NamedTuple):
    """Any value, as its tensors and a pickle of all the rest."""

    skeleton: bytes
    tensors: list[Tensor]

    def build(self) -> Any:
        return _Unpickler(self).load()


def flatten(value: Any) -> Flat:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise UnfitError(f"takes or returns what cannot be sent: {error}") from None
    return Flat(file.getvalue(), pickler.tensors)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # Without a memo, equal values give equal bytes.
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.device) and value.index is not None:
            return -1  # Each rank has its own.
        if isinstance(value, nn.Module | torch.Generator):
            raise TypeError(f"a {type(value).__name__}")
        if not isinstance(value, Tensor):
            return None
        if type(value) not in (Tensor, nn.Parameter) or not _is_dense(value):
            raise TypeError("a tensor that is sparse, nested or of another class")
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


class _Unpickler(pickle.Unpickler):
    def __init__(self, flat: Flat) -> None:
        super().__init__(io.BytesIO(flat.skeleton))
        self._tensors = flat.tensors

    def persistent_load(self, number: int) -> Any:
        if number >= 0:
            return self._tensors[number]
        return next((t.device for t in self._tensors if not t.is_cpu), torch.device("cpu"))


@dataclass(frozen=True)
class Call:
    """The arguments of one call. A tensor has rows if it is as long as the first."""

    skeleton: bytes
    tensors: list[Tensor]
    has_rows: tuple[bool, ...]
    rows: int
    autocast: torch.dtype | None
    layout: dict[str, Any]
    """The comparison shows whether the module does without."""

    @classmethod
    def of(cls, args: Any, kwargs: Any, device: torch.device) -> Self:
        layout = {name: value for name, value in kwargs.items() if name.startswith(_LAYOUT)}
        skeleton, tensors = flatten((args, {n: v for n, v in kwargs.items() if n not in layout}))
        rows = next((len(tensor) for tensor in tensors if tensor.ndim), 0)
        if not rows or len(skeleton) > _MOST_SKELETON_BYTES:
            raise UnfitError("takes its samples in something other than tensors")
        casts = torch.is_autocast_enabled(device.type)
        has_rows = tuple(tensor.shape[:1] == (rows,) for tensor in tensors)
        dtype = torch.get_autocast_dtype(device.type) if casts else None
        return cls(skeleton, tensors, has_rows, rows, dtype, layout)

    @property
    def kind(self) -> Hashable:
        """All but sizes and values. A proof holds for the calls of one kind."""
        tensors = tuple((t.dtype, t.ndim, t.requires_grad) for t in self.tensors)
        return self.skeleton, self.has_rows, self.autocast, tensors, self.rows == 1, (*self.layout,)

    def shape(self) -> str:
        """Equal for calls that can be merged into one."""
        parts = [
            (t.dtype, t.requires_grad, t.shape[1:] if rows else (t.shape, checksum(t).tolist()))
            for t, rows in zip(self.tensors, self.has_rows, strict=True)
        ]
        return repr((self.skeleton, self.autocast, parts))

    def with_rows(self, rows: int, change: Callable[[int, Tensor], Tensor]) -> Self:
        pairs = enumerate(zip(self.tensors, self.has_rows, strict=True))
        tensors = [change(n, tensor) if has_rows else tensor for n, (tensor, has_rows) in pairs]
        return replace(self, tensors=tensors, rows=rows, layout={})

    def part(self, start: int, stop: int) -> Self:
        whole = (start, stop) == (0, self.rows)
        return self if whole else self.with_rows(stop - start, lambda _, t: t[start:stop])

    def select(self, places: Sequence[int]) -> Self:
        index = torch.tensor(places)
        return self.with_rows(len(places), lambda _, tensor: tensor[index])

    def parts(self, sizes: Sequence[int]) -> list[Self]:
        return [self.part(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def merged(self, others: Sequence[Self]) -> Self:
        """All have the same `shape`. The first one's tensors without rows serve for all."""
        if not others:
            return self
        rows = self.rows + sum(other.rows for other in others)
        return self.with_rows(rows, lambda n, t: torch.cat([t, *(o.tensors[n] for o in others)]))

    def detached(self) -> Self:
        """Cut off from the script's graph."""
        tensors = [t.detach().requires_grad_(t.requires_grad) for t in self.tensors]
        return replace(self, tensors=tensors)

    def arguments(self) -> tuple[Any, Any]:
        args, kwargs = Flat(self.skeleton, self.tensors).build()
        return args, kwargs | self.layout

    def without_labels(self) -> Self | None:
        """With every label ignored, if it names its labels as transformers does."""
        named = [value for name, value in self.arguments()[1].items() if name in LABELS]
        labels = {id(t) for t in named if isinstance(t, Tensor) and t.dtype is torch.int64}
        bare = self.with_rows(
            self.rows, lambda _, t: torch.full_like(t, IGNORED) if id(t) in labels else t
        )
        return bare if labels else None

    def casting(self, device: torch.device, *, cache: bool | None = None) -> torch.autocast:
        return torch.autocast(device.type, self.autocast, self.autocast is not None, cache)
