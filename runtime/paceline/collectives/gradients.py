"""The DDP communication hook."""

import inspect
import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline.collectives import communicator
from paceline.collectives.buckets import BucketTuner, cut_from_the_end
from paceline.collectives.execute import Staging
from paceline.collectives.plan import MIB, format_bytes
from paceline.collectives.transports.base import Stopwatch
from paceline.collectives.tuner import LARGE_BYTES

log = logging.getLogger("paceline.collectives")

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters


@dataclass(frozen=True)
class Choice:
    """How the largest exchange of the latest step travelled, or would have but for a trial."""

    algorithm: str
    segment_bytes: int
    depth: int
    bucket_bytes: int


@dataclass
class _Batch:
    """Buckets that travel together."""

    done: Future[list[Tensor]]
    buffers: list[Tensor] = field(default_factory=list)
    nbytes: int = 0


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
        if wire_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                f"wire_dtype must be torch.float16 or torch.bfloat16, not {wire_dtype}"
            )
        trained = [p for p in model.parameters() if p.requires_grad]
        total = sum(p.numel() * p.itemsize for p in trained)
        self._comm = comm = communicator.shared(any(p.is_cuda for p in trained))
        for device in {p.device for p in trained}:
            comm.check_device(device)
        self._divisor = comm.transport.size if average else 1
        self._wire_dtype = wire_dtype
        self._buckets = BucketTuner(comm, _ddp_bucket_bytes(model, total), total)
        self._batch: _Batch | None = None
        self._staging = Staging()
        self._timings: deque[Stopwatch] = deque()
        self._largest = (0, comm.last_plan)
        self.seconds = 0.0
        """Spent exchanging so far, waits for late peers included."""
        self.tuning = comm.pin is None and comm.transport.size > 1
        self.choice = Choice("library", 0, 1, self._buckets.size)

    def ddp_options(self) -> dict[str, Any]:
        """Keyword arguments with which to construct DDP."""
        # torch.compile refuses less than 1 MiB.
        cap = max(self._buckets.ddp_size // MIB, 1)
        return {"bucket_cap_mb": cap, "gradient_as_bucket_view": True}

    def hook(self, bucket: GradBucket) -> Future[Tensor]:
        """Pass every bucket. A future may not complete until the step's last one has come."""
        buffer, last = bucket.buffer(), bucket.is_last()
        if bucket.index() == 0:
            self._batch = None
            self._buckets.begin_step()
        if self._batch:
            other = self._batch.buffers[0]
            if (other.dtype, other.device) != (buffer.dtype, buffer.device):
                self._flush(other.device, last=False)
        if buffer.is_sparse:
            if last:
                self._flush(buffer.device, last=True)
            return self._exchange_sparse(buffer)
        if self._divisor > 1:
            buffer.div_(self._divisor)  # before the sum, which half precision may not hold
        batch = self._batch = self._batch or _Batch(_future(buffer.device))
        index = len(batch.buffers)
        batch.buffers.append(buffer)
        batch.nbytes += buffer.nbytes
        # DDP sees an exception only if a callback raises it; set on a future, it is just a value.
        result: Future[Tensor] = batch.done.then(lambda done: done.value()[index])
        if last or self._buckets.release(batch.nbytes):
            self._flush(buffer.device, last=last)
        return result

    def _exchange_sparse(self, buffer: Tensor) -> Future[Tensor]:
        """As DDP would: only Gloo can add sparse tensors."""
        work = dist.all_reduce(buffer / self._divisor, async_op=True)
        result: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return result

    def _flush(self, device: torch.device, *, last: bool) -> None:
        batch, self._batch = self._batch or _Batch(_future(device)), None

        def job() -> None:
            try:
                if batch.buffers:
                    self._exchange(batch)
                if last:
                    self._end_step()
            except Exception as error:
                batch.done.set_exception(self._comm.fail("the gradient exchange", error))  # type: ignore[arg-type]
            else:
                batch.done.set_result(batch.buffers)

        self._comm.lane.submit(job, device)
        if not batch.buffers:
            self._comm.lane.join()  # DDP has no future to wait on, and the step must end first

    def _exchange(self, batch: _Batch) -> None:
        stopwatch = self._comm.transport.stopwatch()
        dtype = batch.buffers[0].dtype
        if self._wire_dtype and dtype.itemsize > self._wire_dtype.itemsize:
            dtype = self._wire_dtype
        self._comm.all_reduce_in_lane(batch.buffers, dtype, self._staging)
        if batch.nbytes > self._largest[0]:
            self._largest = (batch.nbytes, self._comm.last_plan)
        self._timings.append(stopwatch.stop())
        while self._timings and not math.isnan(seconds := self._timings[0].read()):
            self._timings.popleft()
            self.seconds += seconds

    def _end_step(self) -> None:
        """Runs before the last future completes, so the next backward sees what is decided."""
        buckets, was_tuning = self._buckets, self.tuning
        plan, self._largest = self._largest[1], (0, self._largest[1])
        self.choice = Choice(plan.algorithm, plan.segment_bytes, plan.depth, buckets.size)
        self.tuning = not buckets.end_step()
        if was_tuning and not self.tuning:
            self._staging.release()  # it may be sized for a loser
            if self._comm.transport.rank == 0:
                size = format_bytes(buckets.size)
                log.info("gradients: %s='%s bucket=%s'", communicator.PIN, plan, size)


def _future(device: torch.device) -> Future[list[Tensor]]:
    # Told the device, a future makes whoever waits on it wait for the exchange's stream.
    return Future(devices=[device] if device.type == "cuda" else None)


def wrap(
    module: torch.nn.Module, exchange: GradientExchange, *, find_unused_parameters: bool
) -> DistributedDataParallel:
    """DDP with the buckets that suit `exchange`, and no hook yet."""
    options = exchange.ddp_options()
    # DDP sorts its buckets by the order of backward only if it does not look for unused parameters.
    if find_unused_parameters and "bucket_cap_mb_list" in _DDP_OPTIONS:
        sizes = [p.numel() * p.itemsize for p in module.parameters() if p.requires_grad]
        buckets = cut_from_the_end(sizes, exchange._buckets.ddp_size)
        options["bucket_cap_mb_list"] = [nbytes / MIB for nbytes in buckets]
    ddp = DistributedDataParallel(module, find_unused_parameters=find_unused_parameters, **options)
    ddp.bucket_bytes_cap = options["bucket_cap_mb"] * MIB  # Where torch.compile cuts its graph.
    return ddp


def _ddp_bucket_bytes(model: torch.nn.Module, total: int) -> int:
    if not isinstance(model, DistributedDataParallel):
        # Small enough to leave a choice, yet a large model makes only a few dozen hook calls.
        least = min(max(1 << (total // 8).bit_length(), LARGE_BYTES), MIB)
        return min(max(1 << (total // 32).bit_length(), least), 16 * MIB)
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
