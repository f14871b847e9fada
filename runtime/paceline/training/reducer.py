"""Gathers a backward pass's gradients into buckets, and sends each as soon as it is full.

The gradients of one dtype lie in one buffer, in the order in which backward makes them. So
neighbouring buckets travel as one without a copy, and a gradient is weighted by the one kernel that
puts it in its place. Afterwards each `grad` is a view of the buffer.

Every rank sends the same parts of the buffers in the same order, whatever its own pass reached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor, nn

from paceline import _compat
from paceline.collectives import communicator
from paceline.collectives.buckets import BucketTuner, smallest_bucket
from paceline.collectives.pipeline import BucketPipeline
from paceline.training import sparse
from paceline.training.peers import Peers

# Vectorised kernels, such as those of fused optimisers, want their operands aligned.
_ALIGNMENT = 64


@dataclass(eq=False, slots=True)
class _Bucket:
    """The elements of a buffer from `start` to `stop`."""

    buffer: Tensor
    start: int
    stop: int
    size: int = 0
    """How many gradients it holds."""
    awaited: int = 0


@dataclass(eq=False, slots=True)
class _Slot:
    """One parameter's place in a bucket."""

    name: str
    parameter: nn.Parameter
    accumulator: torch.autograd.graph.Node
    """Held, it stays on one stream and is not made anew for every pass."""
    view: Tensor = field(init=False)
    bucket: _Bucket = field(init=False)
    filled: bool = False
    skipped_before: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.parameter.grad_dtype or self.parameter.dtype

    @property
    def length(self) -> int:
        """Its elements, and the gap before the next slot."""
        unit = _ALIGNMENT // self.dtype.itemsize
        return -(-self.parameter.numel() // unit) * unit


class Reducer:
    """A pass is `begin`, an `add` for each gradient as it comes, and `finish`.

    Constructing it is collective, and so is a pass. The first pass shows the order of the
    gradients, and sends nothing until its end.
    """

    def __init__(self, model: nn.Module, peers: Peers, wire_dtype: torch.dtype | None) -> None:
        self._peers = peers
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        left_out = sparse.parameters_of(model)
        self._sparse = [parameter for parameter in trained.values() if parameter in left_out]
        self._slots = [
            _Slot(name, parameter, torch.autograd.graph.get_gradient_edge(parameter).node)
            for name, parameter in trained.items()
            if parameter not in left_out
        ]
        self.parameters = [*(slot.parameter for slot in self._slots), *self._sparse]
        total = sum(slot.length * slot.dtype.itemsize for slot in self._slots)
        comm = communicator.for_tensors(self.parameters)
        buckets = BucketTuner(comm, smallest_bucket(total), total, adjoining=True)
        self.pipeline = BucketPipeline(comm, buckets, wire_dtype)
        self._buffers = _allocate(self._slots, self.parameters[0].device)
        self._buckets: list[_Bucket] = []
        self._arrivals: list[_Slot] | None = []
        """The first pass's gradients as they came. None once the order is settled."""
        self._weight = 0.0
        self._sent = self._full = 0
        """Counts of buckets. Those between the two wait to travel with the next."""

    def begin(self, weight: float) -> None:
        """Each `grad` is to be multiplied by `weight`, then summed over the ranks."""
        self._weight, self._sent, self._full = weight, 0, 0
        for bucket in self._buckets:
            bucket.awaited = bucket.size
        for slot in self._slots:
            slot.filled = False
        self.pipeline.begin_step()

    def skip_unreached(self) -> None:
        """From a hook. Or an unused parameter would hold back all later buckets until the end."""
        for slot in self._slots:
            if slot.skipped_before and not _compat.backward_will_reach(slot.accumulator):
                self._fill(slot)

    def add(self, number: int) -> None:
        """The parameter at this place in `parameters` has its gradient."""
        if number < len(self._slots):
            self._fill(self._slots[number])

    def first_awaited(self) -> str | None:
        return next((slot.name for slot in self._slots if not slot.filled), None)

    def has_begun(self) -> bool:
        return any(slot.filled for slot in self._slots)

    def finish(self, *, all_used: bool) -> None:
        """`all_used` promises that every rank's pass reached every parameter."""
        here = [parameter.grad is not None for parameter in self.parameters]
        # Host to host, and read only by a rank that lacks a gradient, so no device is waited for.
        anywhere = None if all_used else self._peers.start_any(here)
        if self._arrivals is not None:
            self._settle_order(self._arrivals)
        for slot in self._slots:
            if not slot.filled:
                slot.skipped_before = True
                self._fill(slot)
        self.pipeline.end_step()
        if all(here) and not self._sparse:
            return
        # As in one process, a parameter that no rank used keeps its `grad` of None.
        used = anywhere().tolist() if anywhere else [True] * len(here)
        for slot in compress(self._slots, used):
            slot.parameter.grad = slot.view.detach()
        for parameter in compress(self._sparse, used[len(self._slots) :]):
            sparse.add_up(parameter, self._weight, self._peers)

    def _fill(self, slot: _Slot) -> None:
        if slot.filled:
            raise RuntimeError(
                f"parameter {slot.name!r} got a gradient after its bucket was closed. With "
                "activation checkpointing, pass use_reentrant=False."
            )
        slot.filled = True
        if self._arrivals is not None:
            self._arrivals.append(slot)
            return
        gradient = slot.parameter.grad
        if gradient is None or not self._weight:
            slot.view.zero_()  # A sample with no targets can give NaN, and NaN * 0 is NaN.
        elif gradient.requires_grad:
            torch.mul(gradient.detach(), self._weight, out=slot.view)
        else:
            torch.mul(gradient, self._weight, out=slot.view)
        if gradient is not None:
            slot.parameter.grad = slot.view.detach()  # A script may assign to `grad.data`.
        slot.bucket.awaited -= 1
        if not slot.bucket.awaited:
            self._send_full_buckets()

    def _settle_order(self, arrivals: list[_Slot]) -> None:
        """Rank 0's order holds for all. What it did not reach goes last."""
        numbers = {slot: number for number, slot in enumerate(self._slots)}
        order = dict.fromkeys([*arrivals, *reversed(self._slots)])
        agreed = self._peers.from_first([numbers[slot] for slot in order])
        least = self.pipeline.buckets.ddp_size
        self._buckets = _lay_out([self._slots[n] for n in agreed], self._buffers, least)
        self._arrivals = None
        for slot in arrivals:
            slot.filled = False
            self._fill(slot)

    def _send_full_buckets(self) -> None:
        buckets = self._buckets
        while self._full < len(buckets) and not buckets[self._full].awaited:
            first, last = buckets[self._sent], buckets[self._full]
            self._full += 1
            ends = self._full == len(buckets) or buckets[self._full].buffer is not last.buffer
            nbytes = (last.stop - first.start) * last.buffer.itemsize
            if self.pipeline.buckets.release(nbytes) or ends:
                self._sent = self._full
                self.pipeline.send([_real(last.buffer[first.start : last.stop])])


def _allocate(slots: Sequence[_Slot], place: torch.device) -> dict[torch.dtype, Tensor]:
    lengths: dict[torch.dtype, int] = {}
    for slot in slots:
        lengths[slot.dtype] = lengths.get(slot.dtype, 0) + slot.length
    return {dtype: torch.zeros(n, dtype=dtype, device=place) for dtype, n in lengths.items()}


def _lay_out(
    slots: Sequence[_Slot], buffers: dict[torch.dtype, Tensor], least: int
) -> list[_Bucket]:
    """Give the slots their places, and return the buckets in the order in which they fill.

    Only a dtype's last bucket, which nothing can hide, has fewer than `least` bytes.
    """
    filling = {dtype: _Bucket(buffer, 0, 0) for dtype, buffer in buffers.items()}
    for slot in slots:
        bucket = filling[slot.dtype]
        if (bucket.stop - bucket.start) * slot.dtype.itemsize >= least:
            bucket = filling[slot.dtype] = _Bucket(bucket.buffer, bucket.stop, bucket.stop)
        # Optimisers take their fast paths only for a gradient laid out like its parameter.
        strides = torch.empty_like(slot.parameter, device="meta").stride()
        slot.view = bucket.buffer.as_strided(slot.parameter.shape, strides, bucket.stop)
        slot.bucket = bucket
        bucket.stop += slot.length
        bucket.size = bucket.awaited = bucket.size + 1
    return list(dict.fromkeys(slot.bucket for slot in reversed(slots)))[::-1]


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat
