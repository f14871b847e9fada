"""Collectives on any tensor: a transport, its tuner and its executor, behind three calls."""

import contextlib
import os
import zlib
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from paceline.collectives import execute
from paceline.collectives.executors import StreamExecutor, ThreadExecutor
from paceline.collectives.plan import LIBRARY, Operation, Pin, Plan
from paceline.collectives.transports.base import Transport, Wait
from paceline.collectives.transports.gloo import Gloo
from paceline.collectives.transports.nccl import Nccl
from paceline.collectives.tuner import Tuner
from paceline.hardware import devices
from paceline.job import session
from paceline.startup import groups, launchers

PIN = "PACELINE_ALLREDUCE"

_MOST_CHOSEN = 1024
_SUMMABLE = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.uint8, torch.int8, torch.int32, torch.int64}
)


class CollectiveError(RuntimeError):
    """A collective did not finish. The ranks are out of step, so none will work again."""


class Communicator:
    """All ranks make the same calls in the same order.

    A call given a `plan` follows it; otherwise the tuner chooses.
    """

    def __init__(self, transport: Transport, pin: Pin | None = None) -> None:
        self.transport = transport
        self.pin = pin
        self.tuner = Tuner(transport, pin.plan if pin else None)
        device = devices.of(transport.device)
        self.executor = (
            StreamExecutor(device)
            if transport.is_stream_ordered and device.is_async
            else ThreadExecutor()
        )
        self._running = ThreadExecutor()
        """Waits for the sums that the executor has left running."""
        self.last_plan = LIBRARY
        """The best plan known for the latest call."""
        self._failure: BaseException | None = None
        self._chosen: dict[Hashable, Callable[[Tensor], None]] = {}

    def all_reduce(self, tensor: Tensor, plan: Plan | None = None) -> None:
        flat = self._flatten(tensor, "all_reduce")
        self._call("all_reduce", flat.nbytes, 0, plan, False, execute.all_reduce, flat)
        _restore(tensor, flat)

    def all_reduce_in_lane(
        self, tensors: Sequence[Tensor], dtype: torch.dtype, staging: execute.Staging
    ) -> None:
        """From a job in the executor: sum flat tensors as one, which travels as `dtype`."""
        tensors = [tensor for tensor in tensors if tensor.numel()]
        nbytes = sum(tensor.numel() for tensor in tensors) * dtype.itemsize
        perform = execute.all_reduce_together
        self._call("all_reduce", nbytes, 0, None, True, perform, tensors, dtype, staging)

    def start_all_reduce_in_lane(self, flat: Tensor, staging: execute.Staging) -> None:
        """From a job in the executor: begin a sum, which `finish` completes.

        While ranks compute, each hop of a sum waits for a processor on the next rank. That can
        take several times as long as the bytes do, so the next sum should not wait for this one.
        """
        may_leave = self.transport.progresses_in_background and not devices.of(flat.device).is_async
        plan = self.tuner.routine("all_reduce", flat.nbytes, 0, True)
        if may_leave and plan == LIBRARY:
            self._refuse_after_failure()
            wait = execute.start_all_reduce(self.transport, flat)
            self._running.submit(lambda: self._wait_for(wait), flat.device)
            self.last_plan = LIBRARY
        else:
            perform = execute.all_reduce_together
            self._call(
                "all_reduce", flat.nbytes, 0, plan, True, perform, [flat], flat.dtype, staging
            )

    def finish(self, what: str) -> None:
        """Wait for the executor's jobs and the sums that they began. Raise if any has failed."""
        self.executor.join()
        self._running.join()
        if self._failure is not None:
            raise self.fail(what, self._failure)

    def shortcut(self, tensor: Tensor) -> bool:
        """Do what `all_reduce` would, if that is just to hand this CPU tensor to the library.

        For a few KiB over MPI, the general path's checks would take a third as long as the call.
        So the choice is made once for the tensor's memory, and holds until the links change.
        """
        self.executor.join()
        if not tensor.is_contiguous():
            return False
        key = tensor.data_ptr(), tensor.nbytes, tensor.dtype, self.tuner.generation
        if (call := self._chosen.get(key)) is None:
            usual = tensor.dtype in _SUMMABLE and self._failure is None
            if not (usual and tensor.nbytes.bit_length() in self.tuner.left_to_library):
                return False
            if len(self._chosen) == _MOST_CHOSEN:
                self._chosen.clear()
            call = self._chosen[key] = self.transport.all_reduce_like(tensor)
        try:
            call(tensor)
        except Exception as error:
            raise self.fail("all_reduce", error) from error
        self.last_plan = LIBRARY
        return True

    def broadcast(self, tensor: Tensor, src: int, plan: Plan | None = None) -> None:
        if not 0 <= src < self.transport.size:
            raise ValueError(f"src must be a rank from 0 to {self.transport.size - 1}, not {src}")
        flat = self._flatten(tensor, "broadcast")
        self._call("broadcast", flat.nbytes, src, plan, False, execute.broadcast, flat, src)
        _restore(tensor, flat)

    def all_gather(self, tensor: Tensor, plan: Plan | None = None) -> None:
        """Give all ranks each one's rows, cut as by `torch.tensor_split`."""
        flat = self._flatten(tensor, "broadcast")
        counts = _counts(self._rows(tensor), len(flat))
        self._call("all_gather", flat.nbytes, 0, plan, False, execute.all_gather, flat, counts)
        _restore(tensor, flat)

    def all_gather_in_lane(self, flat: Tensor, counts: tuple[int, ...]) -> None:
        """From a job in the executor: give all ranks each one's count of these bytes."""
        carried = self._flatten(flat, "broadcast")
        self._call("all_gather", flat.nbytes, 0, None, True, execute.all_gather, carried, counts)
        _restore(flat, carried)

    def reduce_scatter_in_lane(self, flat: Tensor, own: Tensor, counts: tuple[int, ...]) -> None:
        """From a job in the executor: fill `own` with this rank's count of the sum's elements."""
        carried, output = (self._flatten(each, "reduce_scatter") for each in (flat, own))
        counts = tuple(count * len(carried) // max(len(flat), 1) for count in counts)
        perform = execute.reduce_scatter
        self._call("reduce_scatter", flat.nbytes, 0, None, True, perform, carried, output, counts)
        _restore(own, output)

    def reduce_scatter(
        self, tensor: Tensor, plan: Plan | None = None, *, into: Tensor | None = None
    ) -> Tensor:
        """`into` is flat memory that may be used for the result."""
        if tensor.ndim == 0:
            raise ValueError("reduce_scatter splits the first dimension, and a scalar has none")
        rank, size = self.transport.rank, self.transport.size
        rows, flat = self._rows(tensor), self._flatten(tensor, "reduce_scatter")
        counts = _counts(rows, len(flat))
        if size > 1 and into is not None and (into.device, into.dtype) == (flat.device, flat.dtype):
            output = into
        else:
            output = flat.clone() if size == 1 else flat.new_empty(counts[rank])
        self._call(
            "reduce_scatter", flat.nbytes, 0, plan, False, execute.reduce_scatter,
            flat, output, counts,
        )  # fmt: skip
        if tensor.is_complex():
            output = output.view(tensor.dtype)
        return output.to(tensor.device, tensor.dtype).view(rows[rank], *tensor.shape[1:])

    def close(self) -> None:
        self.executor.close()
        self._running.close()
        self.transport.close()

    def check_device(self, device: torch.device) -> None:
        home = self.transport.device
        if devices.is_gpu(device) and devices.is_gpu(home) and device != home:
            raise ValueError(
                f"the tensor is on {device}, but this rank communicates from {home}; use the "
                "device that paceline.init() returns, or call torch.cuda.set_device before it"
            )

    def fail(self, what: str, error: BaseException) -> CollectiveError:
        """Refuse all further calls, and return the error to raise."""
        self._failure = self._failure or error
        if isinstance(error, CollectiveError):
            return error
        self._chosen.clear()
        self.transport.abandon()
        failure = CollectiveError(
            f"{what} failed on rank {self.transport.rank} of {self.transport.size} over "
            f"{self.transport.name}. A peer may have died, stalled or made another call: {error}"
        )
        failure.__cause__ = error
        return failure

    def _call(
        self,
        operation: Operation,
        nbytes: int,
        src: int,
        plan: Plan | None,
        background: bool,
        perform: Callable[..., None],
        *args: object,
    ) -> None:
        transport = self.transport
        if not background:
            self.executor.join()
        self._running.join()  # or they would count against a call that is timed
        self._refuse_after_failure()
        if not nbytes or transport.size == 1:
            return
        try:
            if plan := plan or self.tuner.routine(operation, nbytes, src, background):
                perform(transport, plan, *args)
            else:
                plan = self.tuner.run(
                    operation, nbytes, src, background, lambda p: perform(transport, p, *args)
                )
        except BaseException as error:
            failure = self.fail(operation, error)
            if isinstance(error, Exception):
                raise failure from error
            raise
        self.last_plan = plan

    def _wait_for(self, wait: Wait) -> None:
        try:
            wait()
        except Exception as error:
            self.fail("all_reduce", error)

    def _refuse_after_failure(self) -> None:
        if self._failure is not None:
            raise CollectiveError(f"an earlier collective failed: {self._failure!r}")

    def _rows(self, tensor: Tensor) -> list[int]:
        size = self.transport.size
        return [len(tensor) // size + (rank < len(tensor) % size) for rank in range(size)]

    def _flatten(self, tensor: Tensor, operation: Operation) -> Tensor:
        """`tensor`'s elements in a row that the transport can take; a copy only if need be."""
        if type(tensor) is Tensor and tensor.dtype in _SUMMABLE and _is_row(tensor):
            return tensor if operation != "broadcast" else tensor.view(torch.uint8)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{operation} takes plain tensors, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            found = f"{tensor.layout} on {tensor.device}"
            raise TypeError(f"{operation} takes dense CPU and CUDA tensors, not {found}")
        if operation != "reduce_scatter" and _expanded(tensor):
            raise ValueError(f"{operation} writes in place, so clone an expanded tensor first")
        self.check_device(tensor.device)
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
        flat = flat.as_strided((flat.numel(),), (1,))
        if operation == "broadcast":
            flat = flat.view(torch.uint8)
        elif flat.is_complex():
            flat = flat.view(flat.dtype.to_real())
        elif flat.dtype == torch.int16:
            flat = flat.int()  # neither Gloo nor NCCL has it
        elif flat.dtype not in _SUMMABLE:
            raise TypeError(f"{operation} cannot sum {tensor.dtype}; convert the tensor first")
        if flat.is_cuda and not self.transport.carries_cuda:
            flat = devices.of(flat.device).read(flat)
        return flat


def _counts(rows: list[int], elements: int) -> tuple[int, ...]:
    return tuple(elements // max(1, sum(rows)) * count for count in rows)


def _is_row(tensor: Tensor) -> bool:
    """The usual case, told quickly: small calls take little longer than the checks."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.stride() == (1,)
        and not tensor.requires_grad
    )


def _expanded(tensor: Tensor) -> bool:
    shape = zip(tensor.shape, tensor.stride(), strict=True)
    return not tensor.is_contiguous() and any(n > 1 and stride == 0 for n, stride in shape)


def _restore(tensor: Tensor, flat: Tensor) -> None:
    """Write the result back, if `flat` was a copy."""
    if flat is not tensor and flat.numel() and flat.data_ptr() != tensor.data_ptr():
        widened = tensor.dtype == torch.int16 and flat.dtype == torch.int32
        result = flat if widened else flat.view(tensor.dtype)
        tensor.detach().copy_(result.view(tensor.shape), non_blocking=True)


def shared(gpu: bool) -> Communicator:
    """The session's communicator for tensors on a GPU, or on the host. Collective at first."""
    joined = session.current()
    return joined.part_of_members(_on_gpus if gpu and joined.world.backend == "nccl" else _on_hosts)


def _on_gpus(joined: session.Session) -> Communicator:
    may_regroup = joined.obstacles.allow_changes
    with groups.surviving_nccl_errors() if may_regroup else contextlib.nullcontext():
        transport = Nccl(joined.world.device, joined.timeout)
    return Communicator(transport, _agreed_pin(transport))


def _on_hosts(joined: session.Session) -> Communicator:
    place = joined.world
    transport: Transport
    if place.backend == "mpi":
        comm = launchers.mpi_world()
        from paceline.collectives.transports.mpi import Mpi

        transport = Mpi(comm, place.device, place.timeout)
    else:
        transport = Gloo(joined.timeout)
    return Communicator(transport, _agreed_pin(transport))


def for_tensors(tensors: Sequence[Tensor]) -> Communicator:
    """The communicator that carries these tensors."""
    places = {tensor.device for tensor in tensors}
    comm = shared(any(devices.of(place).is_async for place in places))
    for place in places:
        comm.check_device(place)
    return comm


def _agreed_pin(transport: Transport) -> Pin | None:
    text = " ".join(os.environ.get(PIN, "").split())
    if len({row[0] for row in transport.gather([zlib.crc32(text.encode())])}) > 1:
        raise ValueError(f"{PIN} must be the same on all ranks; rank {transport.rank} has {text!r}")
    try:
        return None if text in ("", "auto") else Pin.parse(text, transport.size)
    except ValueError as error:
        raise ValueError(f"{PIN}={text!r}: {error}") from None
