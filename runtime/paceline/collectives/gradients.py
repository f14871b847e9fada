"""The communication hook, for a DDP model that the script made itself."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline.collectives import communicator
from paceline.collectives.buckets import USUAL_BYTES, BucketTuner, smallest_bucket
from paceline.collectives.pipeline import BucketPipeline, Choice, check_wire_dtype
from paceline.collectives.plan import MIB
from paceline.collectives.transports.base import Stopwatch
from paceline.compat.internals import GradBucket
from paceline.hardware import devices


class GradientExchange:
    """Sums, or averages, one model's DDP gradient buckets over all ranks.

    Constructing it is collective. `model` is either about to be wrapped with `ddp_options()`, or
    is a DDP model already. `wire_dtype` may be `torch.float16` or `torch.bfloat16`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        average: bool = False,
        wire_dtype: torch.dtype | None = None,
    ) -> None:
        check_wire_dtype(wire_dtype)
        trained = [p for p in model.parameters() if p.requires_grad]
        total = sum(p.numel() * p.itemsize for p in trained)
        comm = communicator.for_tensors(trained)
        self._transport = comm.transport
        self._divisor = comm.transport.size if average else 1
        self._buckets = BucketTuner(comm, self._ddp_bytes(model, total), total, adjoining=False)
        self._pipeline = BucketPipeline(comm, self._buckets, wire_dtype)
        self._waiting: list[tuple[Tensor, Future[Tensor]]] = []
        self._timings: deque[Stopwatch] = deque()
        self.seconds = 0.0
        """Spent exchanging so far, waits for late peers included."""

    @property
    def tuning(self) -> bool:
        return self._pipeline.tuning

    @property
    def choice(self) -> Choice:
        return self._pipeline.choice

    def ddp_options(self) -> dict[str, Any]:
        """Keyword arguments with which to construct DDP."""
        # torch.compile refuses less than 1 MiB.
        cap = max(self._buckets.ddp_size // MIB, 1)
        return {"bucket_cap_mb": cap, "gradient_as_bucket_view": True}

    def hook(self, bucket: GradBucket) -> Future[Tensor]:
        """Pass every bucket. A future may not complete until the step's last one has come."""
        if bucket.index() == 0:
            self._waiting = []
            self._pipeline.begin_step()
        buffer = bucket.buffer()
        summed = self._sum_sparse(buffer) if buffer.is_sparse else self._sum_dense(buffer)
        if bucket.is_last():
            self._flush()
            # DDP may next sum its map of used parameters, and NCCL needs that ordered behind ours.
            self._pipeline.end_step()
        return summed

    def _sum_dense(self, buffer: Tensor) -> Future[Tensor]:
        if self._waiting:
            other = self._waiting[0][0]
            if (other.dtype, other.device) != (buffer.dtype, buffer.device):
                self._flush()
        if self._divisor > 1:
            buffer.div_(self._divisor)  # before the sum, which half precision may not hold
        # Told the device, a future makes whoever waits on it wait for the exchange's stream. It is
        # completed directly, since `then` would take a stream from torch's pool and hold it up.
        place = buffer.device
        summed: Future[Tensor] = Future(devices=[place] if devices.is_gpu(place) else None)
        self._waiting.append((buffer, summed))
        if self._buckets.release(sum(waiting.nbytes for waiting, _ in self._waiting)):
            self._flush()
        return summed

    def _sum_sparse(self, buffer: Tensor) -> Future[Tensor]:
        """As DDP would: only Gloo can add sparse tensors."""
        work = dist.all_reduce(buffer / self._divisor, async_op=True)
        result: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return result

    def _flush(self) -> None:
        leaving, self._waiting = self._waiting, []

        def time_and_complete(add_up: Callable[[], None]) -> None:
            stopwatch = self._transport.stopwatch()
            add_up()
            self._timings.append(stopwatch.stop())
            while self._timings and not math.isnan(seconds := self._timings[0].read()):
                self._timings.popleft()
                self.seconds += seconds
            for buffer, summed in leaving:
                summed.set_result(buffer)

        if leaving:
            self._pipeline.send([buffer for buffer, _ in leaving], time_and_complete)

    def _ddp_bytes(self, model: torch.nn.Module, total: int) -> int:
        if not isinstance(model, DistributedDataParallel):
            return USUAL_BYTES if self._transport.is_stream_ordered else smallest_bucket(total)
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise ValueError(
                "skip_all_reduce_unused_params hides buckets from the hook; build DDP without it"
            )
        return int(model.bucket_bytes_cap)


def register_hook(
    model: DistributedDataParallel, *, wire_dtype: torch.dtype | None = None
) -> GradientExchange:
    """Average `model`'s gradients with the tuned allreduce in place of DDP's own. Collective."""
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"register_hook takes a DistributedDataParallel model, not {type(model).__name__}"
        )
    if model.process_group.size() != dist.get_world_size():
        raise ValueError("register_hook averages over all ranks, but this DDP model has a subgroup")
    exchange = GradientExchange(model, average=True, wire_dtype=wire_dtype)
    model.register_comm_hook(exchange, GradientExchange.hook)
    return exchange
