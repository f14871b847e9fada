"""Where each gradient lies while it is exchanged, and how it gets there.

The gradients of one dtype share a buffer, in the order in which backward makes them. So
neighbouring buckets can travel as one without a copy. Afterwards each `grad` is a view of it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.collectives.plan import MIB
from paceline.compat import internals

# Vectorised kernels, such as those of fused optimisers, want their operands aligned.
_ALIGNMENT = 64
# From here on a gradient is weighted by the kernel that copies it. Below, a second pass over all
# the small ones costs the device less than a call for each would cost the host.
_LARGE = MIB


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter's place in a bucket."""

    name: str
    parameter: Tensor
    accumulator: torch.autograd.graph.Node
    """Held, it stays on one stream and is not made anew for every pass."""
    bucket: "Bucket" = field(init=False)
    view: Tensor = field(init=False)
    address: int = field(init=False)
    lent: Tensor = field(init=False)
    """The view that `grad` gets. A script may point it elsewhere, by assigning to `data`."""
    arrived_in: int = 0
    """The number of the last pass that was done with it."""

    @property
    def dtype(self) -> torch.dtype:
        return self.parameter.grad_dtype or self.parameter.dtype

    @property
    def length(self) -> int:
        """Its elements, and the gap before the next slot."""
        unit = _ALIGNMENT // self.dtype.itemsize
        return -(-self.parameter.numel() // unit) * unit

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def lend(self) -> None:
        if self.lent.data_ptr() != self.address:
            self.lent = self.view.detach()
        self.parameter.grad = self.lent


class Bucket:
    """The elements of `buffer` from `start` to `stop`."""

    def __init__(self, buffer: Tensor, start: int, slots: Sequence[Slot]) -> None:
        self.buffer, self.start = buffer, start
        self.size = self.awaited = len(slots)
        self._small = [slot for slot in slots if slot.nbytes < _LARGE]
        self._large = [slot for slot in slots if slot.nbytes >= _LARGE]
        self._small_part = buffer[start : start + sum(slot.length for slot in self._small)]
        for slot in (*self._small, *self._large):
            # Optimisers take their fast paths only for a gradient laid out like its parameter.
            strides = torch.empty_like(slot.parameter, device="meta").stride()
            slot.view = buffer.as_strided(slot.parameter.shape, strides, start)
            slot.bucket, slot.lent, slot.address = self, slot.view.detach(), slot.view.data_ptr()
            start += slot.length
        self.stop = start

    @torch.no_grad()
    def fill(self, weight: float) -> bool:
        """Take in each `grad` times `weight`, and say whether every parameter had one."""
        small, views, gradients = [], [], []
        for slot in self._small:
            if (gradient := slot.parameter.grad) is not None:
                small.append(slot)
                views.append(slot.view)
                gradients.append(gradient)
        large = [slot for slot in self._large if slot.parameter.grad is not None]
        complete = len(small) + len(large) == self.size
        if not weight:  # A sample with no targets can give NaN, and NaN * 0 is NaN.
            self.buffer[self.start : self.stop].zero_()
        else:
            if not complete:
                self._zero_absent()
            if small:
                internals.copy_all(views, gradients)
                self._small_part.mul_(weight)
            for slot in large:
                assert slot.parameter.grad is not None
                torch.mul(slot.parameter.grad, weight, out=slot.view)
        for slot in (*small, *large):
            slot.lend()
        return complete

    def _zero_absent(self) -> None:
        for slot in (*self._small, *self._large):
            if slot.parameter.grad is None:
                slot.view.zero_()


def allocate(slots: Sequence[Slot], place: torch.device, spare: int) -> dict[torch.dtype, Tensor]:
    """Each buffer ends with `spare` elements that belong to no slot."""
    lengths: Counter[torch.dtype] = Counter()
    for slot in slots:
        lengths[slot.dtype] += slot.length
    return {
        dtype: torch.zeros(n + spare, dtype=dtype, device=place) for dtype, n in lengths.items()
    }


def lay_out(slots: Sequence[Slot], buffers: dict[torch.dtype, Tensor], least: int) -> list[Bucket]:
    """Give the slots their places, and return the buckets in the order in which they fill.

    Only a dtype's last bucket, which nothing can hide, has fewer than `least` bytes.
    """
    buckets, last = [], {slot.dtype: slot for slot in slots}
    filling: dict[torch.dtype, list[Slot]] = {dtype: [] for dtype in buffers}
    starts, sizes = dict.fromkeys(buffers, 0), dict.fromkeys(buffers, 0)
    for slot in slots:
        dtype = slot.dtype
        filling[dtype].append(slot)
        sizes[dtype] += slot.nbytes
        if sizes[dtype] >= least or slot is last[dtype]:
            buckets.append(Bucket(buffers[dtype], starts[dtype], filling[dtype]))
            filling[dtype], starts[dtype], sizes[dtype] = [], buckets[-1].stop, 0
    return buckets
