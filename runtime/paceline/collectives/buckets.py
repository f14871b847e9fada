"""Chooses the gradient bucket size.

DDP cannot change its own once built. So it is given small buckets, and the hook merges neighbours
up to the size that timing whole backward passes shows to be best.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from paceline.collectives.communicator import Communicator
from paceline.collectives.plan import MIB
from paceline.collectives.tuner import LARGE_BYTES, Trials

_LARGEST = 256 * MIB


def cut_from_the_end(sizes: Sequence[int], least: int) -> list[int]:
    """The bytes of each bucket, for parameters of these sizes in the model's order.

    Backward reaches the last parameters first. Filling from that end leaves the remainder in the
    bucket that travels last, which is the one that nothing can hide.
    """
    buckets = [0]
    for size in reversed(sizes):
        if buckets[-1] >= least:
            buckets.append(0)
        buckets[-1] += size
    return buckets[::-1]


class BucketTuner:
    """Constructing it is collective."""

    def __init__(self, comm: Communicator, ddp_size: int, gradient_bytes: int) -> None:
        self._comm = comm
        self.ddp_size = ddp_size
        self._sizes = [comm.pin.bucket_bytes or ddp_size] if comm.pin else [ddp_size]
        if not comm.pin and comm.transport.size > 1:
            merged = (4 * ddp_size, 16 * ddp_size)
            self._sizes += [size for size in merged if size < min(4 * gradient_bytes, _LARGEST + 1)]
            if gradient_bytes >= LARGE_BYTES:
                # Now, while no backward pass competes for the cores.
                comm.lane.join()
                comm.tuner.links()
        self._step = comm.transport.stopwatch()
        # A small model may do best with a single exchange, which a ramp would rule out.
        self._first = self._ramp = ddp_size if gradient_bytes > 4 * ddp_size else math.inf
        self._unsettled_calls = comm.tuner.unsettled_calls[True]
        self._restart()

    def _restart(self) -> None:
        # Ranks begin backward at different moments and end together, so the mean follows the end.
        self._trials = Trials(self._comm.transport, self._sizes, fmean)
        self._generation = self._comm.tuner.generation
        self.size = self._sizes[0]

    def release(self, nbytes: int) -> bool:
        """Whether the waiting buckets, of this total size, leave now.

        A step's first exchanges are smaller, so that the links start work early.
        """
        target = min(self._ramp, self.size)
        if target > self.ddp_size and nbytes < target:
            return False
        self._ramp = 4 * target
        return True

    def begin_step(self) -> None:
        self._step = self._comm.transport.stopwatch()
        self._ramp = self._first

    def end_step(self) -> bool:
        """Collective. Set `size` for the next step, and say whether this one had no trials."""
        tuner, trials = self._comm.tuner, self._trials
        finished = trials.race.finished
        # A bucket size is judged only by steps whose algorithms are settled.
        settled = tuner.unsettled_calls[True] == self._unsettled_calls
        self._unsettled_calls = tuner.unsettled_calls[True]
        if not finished:
            if settled and trials.up_next():
                trials.record(self._step.stop())
            trials.settle()
            self.size = trials.up_next() or trials.race.leader
        tuner.check_links()
        if tuner.generation != self._generation:
            self._restart()
        return settled and finished
