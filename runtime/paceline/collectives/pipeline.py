"""Sums a backward pass's gradient buckets as they come, while that pass goes on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.collectives.buckets import BucketTuner
from paceline.collectives.communicator import PIN, Communicator
from paceline.collectives.execute import Staging
from paceline.collectives.plan import format_bytes

log = logging.getLogger("paceline.collectives")

_WHAT = "the gradient exchange"

Around = Callable[[Callable[[], None]], None]
"""Runs in the executor, and calls the sum that it is given."""


@dataclass(frozen=True)
class Choice:
    """How the largest exchange of the latest step travelled, or would have but for a trial."""

    algorithm: str
    segment_bytes: int
    depth: int
    bucket_bytes: int


class BucketPipeline:
    """A step is `begin_step`, any number of `send`, and `end_step`, the same on all ranks."""

    def __init__(
        self, comm: Communicator, buckets: BucketTuner, wire_dtype: torch.dtype | None
    ) -> None:
        self._comm, self.buckets, self._wire_dtype = comm, buckets, wire_dtype
        self._staging = Staging()
        self._largest = (0, comm.last_plan)
        self.tuning = comm.pin is None and comm.transport.size > 1
        self.choice = Choice("library", 0, 1, buckets.size)

    def begin_step(self) -> None:
        self.buckets.begin_step()

    def send(self, buffers: Sequence[Tensor], around: Around | None = None) -> None:
        """Start summing flat tensors of one type as one. `end_step` raises what goes wrong."""

        def job() -> None:
            try:
                if around:
                    around(lambda: self._add_up(buffers, at_once=True))
                else:
                    self._add_up(buffers, at_once=False)
            except Exception as error:
                self._comm.fail(_WHAT, error)

        self._comm.executor.submit(job, buffers[0].device)

    def end_step(self) -> None:
        """Afterwards the caller may use the sums, and call other communicators."""
        self._comm.finish(_WHAT)
        buckets, was_tuning = self.buckets, self.tuning
        plan, self._largest = self._largest[1], (0, self._largest[1])
        self.choice = Choice(plan.algorithm, plan.segment_bytes, plan.depth, buckets.size)
        try:
            self.tuning = not buckets.end_step()
        except Exception as error:
            raise self._comm.fail(_WHAT, error) from error
        if was_tuning and not self.tuning:
            self._staging.release()  # it may be sized for a loser
            if self._comm.transport.rank == 0:
                log.info("gradients: %s='%s bucket=%s'", PIN, plan, format_bytes(buckets.size))

    def _add_up(self, buffers: Sequence[Tensor], *, at_once: bool) -> None:
        dtype = buffers[0].dtype
        if self._wire_dtype and dtype.itemsize > self._wire_dtype.itemsize:
            dtype = self._wire_dtype
        if at_once or len(buffers) > 1 or dtype != buffers[0].dtype:
            self._comm.all_reduce_in_lane(buffers, dtype, self._staging)
        else:
            self._comm.start_all_reduce_in_lane(buffers[0], self._staging)
        if (nbytes := sum(buffer.nbytes for buffer in buffers)) > self._largest[0]:
            self._largest = (nbytes, self._comm.last_plan)


def check_wire_dtype(wire_dtype: torch.dtype | None) -> None:
    if wire_dtype not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"wire_dtype must be torch.float16 or torch.bfloat16, not {wire_dtype}")
