"""What a step's micro-batches can be dealt in: their rows after a comparison, or else whole."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from paceline.balance.assignment import Size, rounded
from paceline.balance.shares import UNLIMITED
from paceline.common.nested import tensors_in
from paceline.lending.calls import Call
from paceline.lending.padding import Padding


class Work(NamedTuple):
    """One forward and backward pass."""

    batch: Any
    size: Size | None
    """None if it is not timed."""
    factor: float = 1.0
    """For its loss."""


class Units(Protocol):
    """This rank's, in one step."""

    sizes: list[Size]
    """Of the micro-batches as they came."""
    lengths: list[int]
    kind: int
    """Equal on ranks whose units can take each other's place."""
    most_in_a_piece: int

    def width(self, length: int) -> int:
        """What it counts as in a piece."""

    def parcel(self, numbers: Sequence[int]) -> Any: ...

    def opened(self, parcels: Sequence[Any]) -> Callable[[Sequence[int]], Work]:
        """What makes a piece of some of the parcels' units, which are numbered through."""


class MicroBatches:
    kind, most_in_a_piece = 0, 1

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches
        self.lengths = [*map(_values_in, batches)]
        self.sizes = [Size(1, length) for length in self.lengths]

    def width(self, length: int) -> int:
        return length

    def parcel(self, numbers: Sequence[int]) -> list[Any]:
        return [self._batches[number] for number in numbers]

    def opened(self, parcels: Sequence[Any]) -> Callable[[Sequence[int]], Work]:
        batches = [batch for parcel in parcels for batch in parcel]
        return lambda numbers: Work(batch := batches[numbers[0]], Size(1, _values_in(batch)))


class Rows:
    """Of calls whose loss is a sum over rows, or a mean in which all rows count alike."""

    most_in_a_piece = UNLIMITED

    def __init__(self, calls: Sequence[Call], padding: Padding, mean_of: tuple[int, ...]) -> None:
        """The calls differ only in their rows and padding. `mean_of` is empty for a sum.

        For a mean it starts with a call's rows, and tells its divisor from any other.
        """
        self._padding, self._mean_of = padding, mean_of
        self.sizes = [Size(call.rows, sum(padding.widths(call)) or 1) for call in calls]
        self._all = self._merged(calls)
        self._lengths = padding.lengths(self._all)
        self.lengths = [sum(each) or 1 for each in self._lengths]
        self.kind = zlib.crc32(repr((padding.shape(calls[0]), mean_of)).encode())
        self._widest = sum(axis.widest for axis in padding.axes)

    def width(self, length: int) -> int:
        return rounded(length, max(length, self._widest))

    def parcel(self, numbers: Sequence[int]) -> tuple[Call, list[tuple[int, ...]]]:
        lengths = [self._lengths[number] for number in numbers]
        rows = self._all.select(numbers)
        return self._padding.fitted(rows, self._padding.holding(lengths)), lengths

    def opened(self, parcels: Sequence[Any]) -> Callable[[Sequence[int]], Work]:
        rows, padding = self._merged([call for call, _ in parcels]), self._padding
        lengths = [length for _, each in parcels for length in each]

        def piece(numbers: Sequence[int]) -> Work:
            widths = padding.holding(held := [lengths[number] for number in numbers])
            _, batch = padding.piece(rows.select(numbers), held, widths).arguments()
            factor = len(numbers) / self._mean_of[0] if self._mean_of else 1.0
            return Work(batch, Size(len(numbers), sum(widths) or 1), factor)

        return piece

    def _merged(self, calls: Sequence[Call]) -> Call:
        widths = [*map(max, zip(*map(self._padding.widths, calls), strict=True))]
        first, *others = (self._padding.fitted(call, widths) for call in calls)
        return first.merged(others)


def _values_in(batch: Any) -> int:
    return max((tensor.numel() for tensor in tensors_in(batch)), default=0) or 1
