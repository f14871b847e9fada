"""Sending updated parameters from their owners, behind the next forward pass.

Until its values have arrived, a parameter is of a subclass that waits for them in any use. So
whatever reads it first, a layer or the script, sees the new ones.
"""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from paceline.collectives import communicator
from paceline.collectives.plan import MIB
from paceline.common.log import logger
from paceline.common.nested import tensors_in
from paceline.compat import internals
from paceline.hardware import devices
from paceline.job.session import Session

_PARCEL_BYTES = 4 * MIB
_NEED_NO_VALUES = {
    *("grad", "requires_grad", "is_leaf", "is_inference", "_version", "__hash__"),
    *("shape", "size", "ndim", "numel", "nbytes", "itemsize", "element_size"),
    *("dtype", "device", "layout", "is_sparse"),
}


class _Arriving(nn.Parameter):
    parcels: ClassVar[dict[int, "_Parcel"]] = {}
    """By the parameter's id."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name not in _NEED_NO_VALUES:
            for tensor in tensors_in((args, kwargs)):
                if parcel := cls.parcels.get(id(tensor)):
                    parcel.wait()
        with internals.without_subclasses():
            return function(*args, **(kwargs or {}))


class _Parcel:
    """Parameters of one owner and one type, which travel together."""

    def __init__(self, session: Session, parameters: list[Tensor], owner: int) -> None:
        self._session, self.parameters, self._owner = session, parameters, owner
        self._values = [parameter.data for parameter in parameters]
        self._device = devices.of(self._values[0].device)
        self._done, self.awaited = threading.Event(), True
        self._outcome: devices.Mark | Exception | None = None

    def send(self, *, behind: bool) -> None:
        comm = communicator.for_tensors(self._values)
        comm.executor.submit(lambda: self._travel(comm), self._device.place)
        if not (behind and all(type(p) is nn.Parameter for p in self.parameters)):
            self.wait()
            return
        for parameter in self.parameters:
            _Arriving.parcels[id(parameter)], parameter.__class__ = self, _Arriving

    def wait(self) -> None:
        if not self.awaited:
            return
        clock = self._session.clock
        with clock.pause(exchange=True) if clock else contextlib.nullcontext():
            self._done.wait()
            if not isinstance(self._outcome, devices.Mark):
                raise self._outcome or RuntimeError("the new parameters did not arrive")
            self._device.stream().wait_for(self._outcome)
        self.awaited = False
        for parameter in self.parameters:
            if _Arriving.parcels.pop(id(parameter), None):
                parameter.__class__ = nn.Parameter

    def _travel(self, comm: communicator.Communicator) -> None:
        values, sends = self._values, comm.transport.rank == self._owner
        try:
            if len(values) == 1:
                comm.broadcast_in_executor(values[0], self._owner)
            else:
                flat = values[0].new_empty(sum(each.numel() for each in values))
                parts = flat.split([each.numel() for each in values])
                views = [part.view(each.shape) for part, each in zip(parts, values, strict=True)]
                if sends:
                    internals.copy_all(views, values)
                comm.broadcast_in_executor(flat, self._owner)
                if not sends:
                    internals.copy_all(values, views)
            self._outcome = self._device.mark()
        except Exception as error:
            self._outcome = error
        finally:
            self._done.set()


class Arrivals:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._parcels: list[_Parcel] = []
        self._behind = True
        atexit.register(self._settle_at_exit)

    def send(self, owned: Sequence[tuple[Tensor, int]]) -> None:
        """Collective. In the order given, which is usually that of the forward pass."""
        # A compiled graph checks its inputs' types, and then reads them without Python.
        behind = self._behind and not internals.has_compiled()
        self._parcels = [_Parcel(self._session, *each) for each in _in_parcels(owned)]
        for parcel in self._parcels:
            parcel.send(behind=behind)

    def before_update(self, stepped: Sequence[Tensor]) -> None:
        unread = (p for p in stepped if id(p) in _Arriving.parcels and p.grad is not None)
        if self._behind and any(parameter.grad.any() for parameter in unread):  # type: ignore[union-attr]
            self._behind = False
            logger.warning(
                "a parameter was used outside torch's functions, as by a CUDA graph or an "
                "extension, so one step may have read its old values. From now on, step waits."
            )
        self._settle()

    def _settle(self) -> None:
        for parcel in self._parcels:
            parcel.wait()

    def _settle_at_exit(self) -> None:
        """The other ranks may still need this one's values."""
        with contextlib.suppress(RuntimeError):
            self._settle()


def _in_parcels(owned: Sequence[tuple[Tensor, int]]) -> Iterator[tuple[list[Tensor], int]]:
    parcels: list[tuple[list[Tensor], int]] = []
    filling: dict[tuple[int, torch.dtype], tuple[list[Tensor], int]] = {}
    for parameter, owner in owned:
        members, nbytes = filling.get(kind := (owner, parameter.dtype), ([], _PARCEL_BYTES))
        if nbytes + parameter.nbytes > _PARCEL_BYTES:
            members, nbytes = [], 0
            parcels.append((members, owner))
        members.append(parameter)
        filling[kind] = members, nbytes + parameter.nbytes
    return (parcel for parcel in parcels if parcel[0])
