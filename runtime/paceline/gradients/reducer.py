"""Sends each bucket of a backward pass's gradients as soon as it is full.

Every rank sends the same buckets in the same order, whatever its own pass reached.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.collectives import communicator
from paceline.collectives.buckets import BucketTuner, smallest_bucket
from paceline.collectives.pipeline import BucketPipeline
from paceline.compat import internals
from paceline.gradients import layout, sparse
from paceline.gradients.ddp import Exchange
from paceline.gradients.layout import Bucket, Slot
from paceline.hardware import devices
from paceline.job.peers import Peers


class Reducer:
    """A pass is `begin`, an `add` for each gradient as it comes, and `finish`.

    Constructing it is collective, and so is a pass. The first pass shows the order of the
    gradients, and sends nothing until its end.
    """

    def __init__(
        self,
        trained: Mapping[str, Tensor],
        left_out: Collection[Tensor],
        peers: Peers,
        exchange: Exchange,
        buffers_changed: Callable[[], bool] = bool,
    ) -> None:
        """Those of `trained` that are also `left_out` have sparse gradients.

        Each rank may call `buffers_changed` as its last bucket leaves. See `finish`.
        """
        self._peers, self._buffers_changed = peers, buffers_changed
        self._sparse = [parameter for parameter in trained.values() if parameter in left_out]
        self._slots = [
            Slot(name, parameter, torch.autograd.graph.get_gradient_edge(parameter).node)
            for name, parameter in trained.items()
            if parameter not in left_out
        ]
        self.parameters = [*(slot.parameter for slot in self._slots), *self._sparse]
        total = sum(slot.nbytes for slot in self._slots)
        comm = communicator.for_tensors(self.parameters)
        chosen = exchange.bucket_bytes
        size = chosen or smallest_bucket(total)
        buckets = BucketTuner(comm, size, total, adjoining=True, fixed=bool(chosen))
        self.pipeline = BucketPipeline(comm, buckets, exchange.wire_dtype)
        # The host reads its own memory at no cost, so there the flags ride on the last bucket and
        # need no message. Reading them off a device would wait for the whole backward pass.
        place = self.parameters[0].device
        any_async = any(peers.gather(devices.of(place).is_async))  # Gloo can join CPUs with GPUs.
        self._flags_in_last_bucket = 0 if self._sparse or any_async else 1 + len(self._slots)
        self._buffers = layout.allocate(self._slots, place, self._flags_in_last_bucket)
        self._buckets: list[Bucket] = []
        self._flags = torch.empty(0)
        """Whether the buffers have changed, then whether each parameter has a gradient."""
        self._first_order: list[Slot] = []
        self._skipped_before: set[Slot] = set()
        self._pass, self._weight = 0, 0.0
        self._sent = self._full = 0
        """Counts of buckets. Those between the two wait to travel with the next."""
        self._complete = True
        """Whether every parameter in those buckets had a gradient."""

    def begin(self, weight: float) -> None:
        """Each `grad` is to be multiplied by `weight`, then summed over the ranks."""
        self._pass += 1
        self._weight, self._sent, self._full, self._complete = weight, 0, 0, True
        for bucket in self._buckets:
            bucket.awaited = bucket.size
        self.pipeline.begin_step()

    def skip_unreached(self) -> None:
        """From a hook. Or an unused parameter would hold back all later buckets until the end."""
        for slot in self._skipped_before:
            if not internals.backward_will_reach(slot.parameter):
                self._arrive(slot)

    def add(self, number: int) -> None:
        """The parameter at this place in `parameters` has its gradient."""
        if number < len(self._slots):
            self._arrive(self._slots[number])

    def awaited(self) -> list[Slot]:
        if self._buckets and self._full == len(self._buckets):
            return []
        return [slot for slot in self._slots if slot.arrived_in != self._pass]

    def has_begun(self) -> bool:
        return len(self.awaited()) < len(self._slots)

    def finish(self, *, all_used: bool) -> bool:
        """`all_used` promises that every rank's pass reached every parameter.

        Returns False only if no rank's buffers have changed.
        """
        if not self._buckets:
            self._settle_order()
        for slot in self.awaited():
            self._skipped_before.add(slot)
            self._arrive(slot)
        usual = self._complete and not self._sparse
        used_anywhere = self._ask_what_was_used(all_used=all_used)
        self.pipeline.end_step()
        if not usual:
            # As in one process, a parameter that no rank used keeps its `grad` of None.
            used = used_anywhere().tolist()
            for slot in compress(self._slots, used):
                slot.lend()
            for parameter in compress(self._sparse, used[len(self._slots) :]):
                sparse.add_up(parameter, self._weight, self._peers)
        return not self._flags_in_last_bucket or bool(self._flags[0])

    def add_up(self, weight: float) -> None:
        """A whole pass, for gradients that are all there already."""
        self.begin(weight)
        self.finish(all_used=False)

    def _ask_what_was_used(self, *, all_used: bool) -> Callable[[], Tensor | NDArray[np.bool_]]:
        """Only a rank that lacks a gradient reads the answer."""
        if self._flags_in_last_bucket:
            return lambda: self._flags[1:]
        if all_used:
            return lambda: np.ones(len(self.parameters), np.bool_)
        usual = self._complete and not self._sparse
        return self._peers.start_any([usual or p.grad is not None for p in self.parameters])

    def _set_flags(self) -> None:
        self._flags.fill_(1)
        if not self._buffers_changed():
            self._flags[0] = 0
        if not self._complete:
            self._flags[1:] = torch.tensor([p.grad is not None for p in self.parameters])

    def _arrive(self, slot: Slot) -> None:
        if slot.arrived_in == self._pass:
            raise RuntimeError(
                f"parameter {slot.name!r} got a gradient after its bucket was closed. With "
                "activation checkpointing, pass use_reentrant=False."
            )
        slot.arrived_in = self._pass
        if not self._buckets:
            self._first_order.append(slot)
            return
        slot.bucket.awaited -= 1
        if not slot.bucket.awaited:
            self._send_full_buckets()

    def _settle_order(self) -> None:
        """Rank 0's order holds for all. What it did not reach goes last."""
        numbers = {slot: number for number, slot in enumerate(self._slots)}
        order = dict.fromkeys([*self._first_order, *reversed(self._slots)])
        agreed = [self._slots[n] for n in self._peers.from_first([numbers[s] for s in order])]
        self._buckets = layout.lay_out(agreed, self._buffers, self.pipeline.buckets.ddp_size)
        if self._flags_in_last_bucket:
            self._flags = self._buckets[-1].buffer[-self._flags_in_last_bucket :]
        for slot in self._first_order:
            slot.bucket.awaited -= 1
        self._send_full_buckets()

    def _send_full_buckets(self) -> None:
        buckets = self._buckets
        while self._full < len(buckets) and not buckets[self._full].awaited:
            first, last = buckets[self._sent], buckets[self._full]
            self._complete &= last.fill(self._weight)
            self._full += 1
            ends = self._full == len(buckets) or buckets[self._full].buffer is not last.buffer
            nbytes = (last.stop - first.start) * last.buffer.itemsize
            if self.pipeline.buckets.release(nbytes) or ends:
                self._sent, stop = self._full, last.stop
                if self._flags_in_last_bucket and self._full == len(buckets):
                    self._set_flags()
                    stop += self._flags_in_last_bucket
                self.pipeline.send([_real(last.buffer[first.start : stop])])


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat
