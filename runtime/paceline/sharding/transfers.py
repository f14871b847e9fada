"""Owned tensors on their way: from their owners to all ranks, and sums back to the owners."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta

import torch
from torch import Tensor

from paceline.collectives import communicator
from paceline.compat import operators
from paceline.compat.owned import Owned
from paceline.hardware import devices
from paceline.job.peers import Peers
from paceline.job.session import Session

# Vectorised kernels want their operands aligned.
_ALIGNMENT = 64

# Long enough for one rank to log or write something first.
_PATIENCE = timedelta(minutes=2)

_APART = (
    "the ranks did not read the same values of a sharded model together. Whatever reads a "
    "parameter, a gradient or the optimiser's state must run on every rank."
)


class Layout:
    """Tensors laid end to end in one buffer of bytes, with each owner's together."""

    def __init__(self, tensors: Sequence[Owned], ranks: int) -> None:
        self.tensors, self._starts = tensors, [0] * len(tensors)
        counts, end = [0] * ranks, 0
        for number in sorted(range(len(tensors)), key=lambda number: tensors[number].owner):
            nbytes = -(-tensors[number].nbytes // _ALIGNMENT) * _ALIGNMENT
            self._starts[number], end = end, end + nbytes
            counts[tensors[number].owner] += nbytes
        self.counts = tuple(counts)
        """The bytes of each owner."""

    def shape(self, number: int) -> Tensor:
        """A tensor on the meta device, with no gaps between its values."""
        own = self.tensors[number].own
        if own.is_contiguous():  # The general way runs in Python.
            return torch.empty(own.shape, dtype=own.dtype, device="meta")
        return torch.empty_like(own, device="meta")

    def view(self, buffer: Tensor, number: int, start: int = 0) -> Tensor:
        """Autograd does not know it for a view. `buffer` begins at `start` of the whole."""
        like = self.shape(number)
        offset = (self._starts[number] - start) // like.itemsize
        view = torch.empty(0, dtype=like.dtype, device=buffer.device)
        return view.set_(buffer.untyped_storage(), offset, like.shape, like.stride())


class _Transfer:
    """It runs beside the compute. Constructing it is collective."""

    def __init__(self, session: Session, tensors: Sequence[Owned]) -> None:
        self._session, self.layout = session, Layout(tensors, session.peers.size)
        self._device = devices.of(tensors[0].device)
        self._comm = communicator.shared(self._device.is_async)
        self._buffer = self._empty(sum(self.layout.counts))
        self._end: Future[devices.Mark] | None = None

    def wait(self) -> None:
        """On a GPU over NCCL, only its stream waits. No transfer may be dropped before this."""
        end, self._end, clock = self._end, None, self._session.clock
        if end:
            with clock.pause(exchange=True) if clock else contextlib.nullcontext():
                self._device.stream().wait_for(end.result())

    def _empty(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):  # Another thread writes it.
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device.place)

    def _start(self, call: Callable[[], object]) -> None:
        end = self._end = Future()

        def job() -> None:
            try:
                call()
                end.set_result(self._device.mark())
            except Exception as error:
                end.set_exception(error)

        self._comm.executor.submit(job, self._device.place)


class Fetch(_Transfer):
    """Gives every rank the values of some tensors."""

    def __init__(self, session: Session, tensors: Sequence[Owned]) -> None:
        super().__init__(session, tensors)
        for number, tensor in enumerate(tensors):
            if tensor.is_here:
                self.whole(number).copy_(tensor.own)
        comm, buffer, counts = self._comm, self._buffer, self.layout.counts
        self._start(lambda: comm.all_gather_in_lane(buffer, counts))

    def is_of(self, tensors: Sequence[Owned]) -> bool:
        return [*map(id, tensors)] == [*map(id, self.layout.tensors)]

    def whole(self, number: int) -> Tensor:
        return self.layout.view(self._buffer, number)


class Sum(_Transfer):
    """Gives each parameter's owner the sum of the ranks' weighted gradients, all of one type."""

    def __init__(
        self,
        session: Session,
        parameters: Sequence[Owned],
        gradients: Sequence[Tensor | None],
        weight: float,
    ) -> None:
        super().__init__(session, parameters)
        layout, dtype = self.layout, parameters[0].dtype
        for number, gradient in enumerate(gradients):
            if gradient is None or not weight:  # It may be NaN, which no factor clears.
                layout.view(self._buffer, number).zero_()
            else:
                torch.mul(gradient.to_dense(), weight, out=layout.view(self._buffer, number))
        self._own = self._empty(layout.counts[session.peers.rank])
        comm, flat, own = self._comm, self._buffer.view(dtype), self._own.view(dtype)
        counts = tuple(nbytes // dtype.itemsize for nbytes in layout.counts)
        self._start(lambda: comm.reduce_scatter_in_lane(flat, own, counts))

    def result(self) -> Iterator[tuple[Owned, Owned]]:
        """Each parameter with its sum."""
        self.wait()
        layout, start = self.layout, sum(self.layout.counts[: self._session.peers.rank])
        for number, each in enumerate(layout.tensors):
            own = layout.view(self._own, number, start) if each.is_here else layout.shape(number)
            yield each, each.beside(own)


class Reader:
    """Gives values to a script that asks for them. Constructing it is collective."""

    def __init__(self, session: Session) -> None:
        self._session = session
        patience = min(session.world.timeout, _PATIENCE)
        self._peers = Peers(dataclasses.replace(session.world, timeout=patience))

    def close(self) -> None:
        self._peers.close()

    def read(self, tensors: Sequence[Owned]) -> list[Tensor]:
        self._meet([(tensor.owner, tensor.shape, tensor.dtype) for tensor in tensors])
        with operators.unwatched():
            fetch = Fetch(self._session, tensors)
            fetch.wait()
            return [fetch.whole(number).to(each.device) for number, each in enumerate(tensors)]

    def share_flag(self, flag: Tensor) -> None:
        self._meet("flag")
        communicator.for_tensors([flag]).all_reduce(flag)
        flag.clamp_(max=1)

    def _meet(self, about: object) -> None:
        """A rank that reads alone would otherwise be given the bytes of another call."""
        try:
            told = self._peers.start_gather([zlib.crc32(repr(about).encode())])()
        except RuntimeError as error:
            error.add_note(f"Unless a peer has failed, {_APART}")
            raise
        if (told != told[0]).any():
            raise RuntimeError(_APART)
