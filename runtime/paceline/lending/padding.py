"""Padding at the end of a call's rows: finding it, cutting it off, and putting it back.

No argument is known by its name. A position is padding if every tensor of its width holds there,
and to the row's end, just what it held in the padding of a call that was compared.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from paceline.balance.assignment import rounded
from paceline.lending.calls import Call, Flat, UnfitError


class Axis(NamedTuple):
    """Tensors whose second dimension is one sequence, such as an encoder's or a decoder's."""

    fills: dict[int, float]
    """By the tensor's number."""
    narrowest: int
    widest: int
    """Comparisons have shown that the widths between these give the same outputs."""

    def width(self, call: Call) -> int:
        return call.tensors[next(iter(self.fills))].shape[1]


@dataclass(frozen=True)
class Padding:
    axes: tuple[Axis, ...]
    outputs: tuple[int | None, ...] = ()
    """For each output, the axis that its second dimension follows. It is padded with zeros."""
    masks: tuple[int, ...] = ()
    """The tensors that mark the padding to no effect, as under causal attention."""

    @classmethod
    def guess(cls, call: Call) -> Self | None:
        """From the row that ends in the longest run of equal positions."""
        by_width: dict[int, dict[int, Tensor]] = {}
        for number, tensor in enumerate(call.tensors):
            if call.has_rows[number] and tensor.ndim > 1 and tensor.numel():
                by_width.setdefault(tensor.shape[1], {})[number] = tensor
        axes = []
        for width, tensors in by_width.items():
            ends = [t[:, -1:].reshape(len(t), -1)[:, :1, None] for t in tensors.values()]
            lengths = _lengths([*tensors.values()], ends)
            row = int(lengths.masked_fill(lengths == 0, width).argmin())
            if 0 < lengths[row] <= width - 2 and not any(t.requires_grad for t in tensors.values()):
                fills = (end[row].item() for end in ends)
                axes.append(Axis(dict(zip(tensors, fills, strict=True)), width, width))
        return cls(tuple(axes)) if axes else None

    def fits(self, call: Call) -> bool:
        """Two sequences may have had one width by chance."""
        return all(len({call.tensors[n].shape[1] for n in axis.fills}) == 1 for axis in self.axes)

    def covers(self, call: Call) -> bool:
        """Some models encode positions in another way once a batch is wider than a power of two."""
        return self.fits(call) and all(
            _octave(axis.narrowest) <= _octave(axis.width(call)) <= _octave(axis.widest)
            for axis in self.axes
        )

    def spanning(self, call: Call, pieces: Sequence[Call], known: Self | None) -> Self:
        """Once these pieces have matched the call. Two spans join only if they meet."""
        axes = []
        for number, axis in enumerate(self.axes):
            low, high = min(map(axis.width, pieces)), axis.width(call)
            if known:
                _, least, most = known.axes[number]
                if _octave(low) <= _octave(most) and _octave(least) <= _octave(high):
                    low, high = min(low, least), max(high, most)
            axes.append(Axis(axis.fills, low, high))
        return replace(self, axes=tuple(axes))

    def widths(self, call: Call) -> list[int]:
        return [axis.width(call) for axis in self.axes]

    def lengths(self, call: Call) -> list[tuple[int, ...]]:
        """Of each row, along each axis. This waits for the device."""
        found = [
            _lengths([call.tensors[n] for n in axis.fills], [*axis.fills.values()]).clamp(min=1)
            for axis in self.axes
        ]
        return [*map(tuple, torch.stack(found, 1).tolist())] if found else [()] * call.rows

    def shape(self, call: Call) -> str:
        """Equal for calls that can be merged once they are equally wide."""
        return self.fitted(call, [0] * len(self.axes)).shape()

    def holding(self, lengths: Sequence[Sequence[int]]) -> list[int]:
        """The widths of a piece with such rows."""
        floors = ((1 << _octave(axis.narrowest)) // 2 + 1 for axis in self.axes)
        pairs = zip(map(max, zip(floors, *lengths, strict=True)), self.axes, strict=True)
        return [rounded(length, max(length, axis.widest)) for length, axis in pairs]

    def fitted(self, call: Call, widths: Sequence[int]) -> Call:
        """With as much padding cut off or added as makes it so wide."""
        wanted = {
            number: (width, fill)
            for axis, width in zip(self.axes, widths, strict=True)
            for number, fill in axis.fills.items()
        }
        return call.with_rows(call.rows, lambda n, t: _resized(t, *wanted[n]) if n in wanted else t)

    def with_masks(self, call: Call) -> Self:
        """All that are one on the rows and zero on the padding."""
        masks = [
            number
            for axis, beyond in zip(self.axes, self._beyond(call, self.lengths(call)), strict=True)
            for number in axis.fills
            if (tensor := call.tensors[number]).ndim == 2 and (tensor == ~beyond).all()
        ]
        return replace(self, masks=tuple(masks))

    def unmasked(self, call: Call, lengths: Sequence[Sequence[int]], *, spare: int = 0) -> Call:
        """Without a mask, attention takes a faster kernel. So many last positions keep theirs."""
        tensors = [*call.tensors]
        for axis, beyond in zip(self.axes, self._beyond(call, lengths), strict=True):
            beyond[:, beyond.shape[1] - spare :] = False
            for number in axis.fills.keys() & self.masks:
                tensors[number] = tensors[number].masked_fill(beyond, 1)
        return replace(call, tensors=tensors)

    def piece(self, call: Call, lengths: Sequence[Sequence[int]], widths: Sequence[int]) -> Call:
        """These rows, as they are to be computed."""
        fitted = self.fitted(call, widths)
        return self.unmasked(fitted, lengths) if self.masks else fitted

    def trimmed(self, call: Call) -> Call:
        return self.fitted(call, [*map(max, zip(*self.lengths(call), strict=True))])

    def shortest_first(self, call: Call) -> tuple[Call, list[int], list[tuple[int, ...]]]:
        """With the places that its rows had, and their lengths."""
        lengths = self.lengths(call)
        places = sorted(range(call.rows), key=lambda row: sum(lengths[row]))
        return call.select(places), places, [lengths[row] for row in places]

    def widened(self, output: Flat, piece: Call, whole: Call) -> Flat:
        """A piece's output, as wide as the whole call's."""
        cut = [axis.width(whole) - axis.width(piece) for axis in self.axes]
        tensors = [
            tensor if axis is None else _resized(tensor, tensor.shape[1] + cut[axis], 0)
            for tensor, axis in zip(output.tensors, self.outputs, strict=False)
        ]
        return Flat(output.skeleton, [*tensors, *output.tensors[len(tensors) :]])

    def followed(self, output: Flat, piece: Call, whole_output: Flat, whole: Call) -> Self:
        """With `outputs` as a piece and the whole call show them."""
        cut = [axis.width(whole) - axis.width(piece) for axis in self.axes]
        lost = [
            full.shape[1] - part.shape[1] if min(full.ndim, part.ndim) > 1 else 0
            for part, full in zip(output.tensors, whole_output.tensors, strict=False)
        ]
        return replace(self, outputs=tuple(cut.index(n) if n and n in cut else None for n in lost))

    def refilled(self, call: Call) -> Call:
        """With other values in its padding, but for labels that are ignored and masks that count.

        The last position stays masked, so that attention keeps its kernel.
        """
        lengths = self.lengths(call)
        tensors = self.unmasked(call, lengths, spare=1).tensors
        for axis, beyond in zip(self.axes, self._beyond(call, lengths), strict=True):
            for number, fill in axis.fills.items():
                tensor = tensors[number]
                if fill >= 0 and ((tensor != 0) & (tensor != 1)).any():
                    tensors[number] = tensor.clone()
                    tensors[number][beyond] = tensor[tensor != fill][-1]
        return call.with_rows(call.rows, lambda number, _: tensors[number])

    def _beyond(self, call: Call, lengths: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """For each axis, which positions are padding."""
        for axis, ends in zip(self.axes, torch.tensor(lengths).T, strict=True):
            beyond = torch.arange(axis.width(call)) >= ends[:, None]
            yield beyond.to(call.tensors[next(iter(axis.fills))].device, non_blocking=True)


def seems_padded(args: Any, kwargs: Any) -> bool:
    try:
        return bool(Padding.guess(Call.of(args, kwargs, torch.device("cpu"))))
    except UnfitError:
        return False


def _octave(width: int) -> int:
    return (width - 1).bit_length()


def _lengths(tensors: Sequence[Tensor], fills: Sequence[Tensor | float]) -> Tensor:
    differing = [
        (tensor.reshape(*tensor.shape[:2], -1) != fill).any(2)
        for tensor, fill in zip(tensors, fills, strict=True)
    ]
    real = torch.stack(differing).any(0)
    return (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1)


def _resized(tensor: Tensor, width: int, fill: float) -> Tensor:
    if width <= tensor.shape[1]:
        return tensor[:, :width].contiguous()
    return F.pad(tensor, [0, 0] * (tensor.ndim - 2) + [0, width - tensor.shape[1]], value=fill)
