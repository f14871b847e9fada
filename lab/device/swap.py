"""Puts the simulated device in the runtime's way, with torch's other back ends for NCCL."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from lab.device.lagging import LaggingDevice
from lab.device.order import CheckedDevice
from paceline.collectives import communicator
from paceline.collectives.transports.base import Transfer, Wait
from paceline.collectives.transports.nccl import TorchGrouped
from paceline.hardware import devices
from paceline.job import peers, session
from paceline.startup import groups

_RUBBISH = 7


class SimulatedNccl(TorchGrouped):
    """Like NCCL, it works in a stream of its own, and a wait holds a stream and not the host."""

    carries_cuda = True

    def __init__(self, device: LaggingDevice, pods: Sequence[int], timeout: timedelta) -> None:
        self._device, self._stream = device, device.new_stream(urgent=True)
        self._stream.name, self.pods = "NCCL's stream", pods
        device.is_aborted = False
        super().__init__("gloo", device.place, timeout)

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        reads, writes = ([tensor for _, tensor in side] for side in (sends, receives))
        return self._enqueue(super().post(sends, receives), reads, writes)

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._enqueue(super().start_all_reduce(tensor), [], [tensor])

    def start_broadcast(self, tensor: Tensor, src: int) -> Wait:
        return self._enqueue(super().start_broadcast(tensor, src), [], [tensor])

    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait:
        return self._enqueue(super().start_reduce_scatter(output, tensor), [tensor], [output])

    def all_gather(self, tensor: Tensor, own: Tensor) -> None:
        super().all_gather(tensor, own)
        self._enqueue(lambda: None, [], [tensor])()

    def _enqueue(self, transfer: Wait, reads: list[Tensor], writes: list[Tensor]) -> Wait:
        device = self._device
        try:
            transfer()
        except RuntimeError:  # NCCL tells the host nothing, and an abort leaves any values.
            device.stick()
            for tensor in writes:
                tensor.fill_(_RUBBISH)
        self._stream.wait_for(device.mark())
        if isinstance(device, CheckedDevice):
            with self._stream.current():
                device.use("a transfer", reads=reads, writes=writes)
        done = self._stream.mark()
        return lambda: device.stream().wait_for(done)


def use(device: LaggingDevice, pods: Sequence[int]) -> None:
    """From now on this process's tensors are on `device`. `pods` has a number for each rank."""
    joined = session.current()
    joined.world = replace(joined.world, backend="nccl")

    def sever(severed: Any, plain: Any = groups.sever) -> None:
        plain(severed)
        device.abort()

    stand_ins: dict[Any, dict[str, Any]] = {
        devices: {"of": lambda place: device},
        groups: {"sever": sever},
        communicator: {"Nccl": lambda _, timeout: SimulatedNccl(device, pods, timeout)},
    }
    for module, names in stand_ins.items():
        vars(module).update(names)


@contextlib.contextmanager
def watched(device: CheckedDevice) -> Iterator[None]:
    """Check the order of all work, and note the waits that `devices` does not see.

    A message from a peer's host counts as awaited if it was sent since the last step ended.
    """

    def from_device(name: str) -> Any:
        plain = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if device.holds(tensor):
                device.use(name, reads=[tensor], writes=[])
                device.synchronise(name)
            return plain(tensor, *args, **kwargs)

        return mock.patch.object(Tensor, name, method)

    def from_peers(name: str) -> Any:
        plain = getattr(dist, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            device.note_wait("a peer")
            return plain(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    def start_gather(*args: Any, plain: Any = peers.start_gather) -> Callable[[], Any]:
        arrival, sent = plain(*args), device.step

        def watched_arrival() -> Any:
            if device.step == sent:
                device.note_wait("a peer")
            return arrival()

        return watched_arrival

    on_the_host = ("all_gather_object", "broadcast_object_list", "all_reduce")
    with contextlib.ExitStack() as stack:
        for patch in (*map(from_device, ("cpu", "numpy", "tolist")), *map(from_peers, on_the_host)):
            stack.enter_context(patch)
        stack.enter_context(mock.patch.object(peers, "start_gather", start_gather))
        stack.enter_context(device.watching())
        yield
    if device.errors:
        raise device.errors[0]


def put(device: LaggingDevice, model: torch.nn.Module) -> None:
    """What `model.to(device)` does on a real one."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = device.from_host(tensor.data)
