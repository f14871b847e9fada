"""Chooses the gradient bucket size.

Gradients are cut into small buckets once. Neighbours then travel together, up to the size that
timing whole backward passes shows to be best.
"""

import math
from statistics import fmean

from paceline.collectives.communicator import Communicator
from paceline.collectives.plan import MIB
from paceline.collectives.race import Race
from paceline.collectives.tuner import LARGE_BYTES, Trials

USUAL_BYTES = 25 * MIB
"""DDP's default, which suits NCCL: each call costs the host time, and the device a kernel."""

_LARGEST = 256 * MIB


def smallest_bucket(gradient_bytes: int) -> int:
    """Small enough to leave a choice, yet a large model has only a few dozen."""
    least = min(max(1 << (gradient_bytes // 8).bit_length(), LARGE_BYTES), MIB)
    return min(max(1 << (gradient_bytes // 32).bit_length(), least), 16 * MIB)


class BucketTuner:
    """Constructing it is collective. `adjoining` buckets can travel together without a copy."""

    def __init__(
        self,
        comm: Communicator,
        ddp_size: int,
        gradient_bytes: int,
        *,
        adjoining: bool,
        fixed: bool = False,
    ) -> None:
        """A `fixed` size is one that the script has chosen."""
        self._comm, self._gradient_bytes, self._adjoining = comm, gradient_bytes, adjoining
        self.ddp_size, self._fixed = ddp_size, fixed
        self._step = comm.transport.stopwatch()
        # A small model may do best with a single exchange, which a ramp would rule out.
        self._first = self._ramp = ddp_size if gradient_bytes > 4 * ddp_size else math.inf
        self._unsettled_calls = comm.tuner.unsettled_calls[True]
        self._restart()

    def _restart(self) -> None:
        comm, transport = self._comm, self._comm.transport
        if not comm.pin and transport.size > 1 and self._gradient_bytes >= LARGE_BYTES:
            # Now, while no backward pass competes for the cores.
            comm.executor.join()
            comm.tuner.survey_links()
        sizes = self._candidates()
        # On the host, a CPU quota or a change of shares moves a step more than its buckets do.
        race = Race(sizes, patient=not transport.is_stream_ordered)
        # Ranks begin backward at different moments and end together, so the mean follows the end.
        self._trials = Trials(transport, race, fmean)
        self._generation = self._comm.tuner.generation
        self.size = sizes[0]

    def _candidates(self) -> list[int]:
        """The incumbent comes first."""
        comm, own = self._comm, self.ddp_size
        if comm.pin:
            return [comm.pin.bucket_bytes or own]
        if comm.transport.size == 1 or self._fixed:
            return [own]
        largest = min(4 * self._gradient_bytes - 1, _LARGEST)
        merged = [size for size in (4 * own, 16 * own) if size <= largest]
        if not comm.transport.is_stream_ordered:
            # Each call takes processor time, so buckets this small must show that they pay.
            return [*reversed(merged), own] if self._adjoining and own < MIB else [own, *merged]
        if not self._adjoining:
            return [own]
        if comm.tuner.library_suffices(self._gradient_bytes):
            return [USUAL_BYTES]
        return [USUAL_BYTES, own, *merged[1:]]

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
        # A thread that exchanges competes with backward, so the fewest calls may be the fastest.
        whole = self.size >= self._gradient_bytes and not self._comm.transport.is_stream_ordered
        self._ramp = math.inf if whole else self._first

    def end_step(self) -> bool:
        """Collective. Set `size` for the next step, and say whether this one had no trials."""
        tuner, trials = self._comm.tuner, self._trials
        finished = trials.race.finished
        # A bucket size is judged only by steps whose algorithms are settled.
        settled = tuner.unsettled_calls[True] == self._unsettled_calls
        self._unsettled_calls = tuner.unsettled_calls[True]
        if not (finished or tuner.steps_to_rest):
            if settled and trials.up_next():
                trials.record(self._step.stop())
            trials.settle()
            self.size = trials.up_next() or trials.race.leader
        tuner.end_step()
        if tuner.generation != self._generation:
            self._restart()
        return settled and finished
