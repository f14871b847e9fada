"""A device that is some steps behind its host, and notes each call that would wait for it."""

import contextlib
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.hardware import devices

Position = Counter["LaggingStream"]
"""A vector clock: how much of each stream's work is known to come before."""


class LaggingStream(devices.Stream):
    def __init__(self, device: "LaggingDevice", name: str) -> None:
        self._device, self.name = device, name
        self.position: Position = Counter()

    def advance(self) -> int:
        """Queue one piece of work, which comes after all that the host has seen done."""
        self.position |= self._device.done
        self.position[self] += 1
        return self.position[self]

    def mark(self) -> devices.Mark:
        return _LaggingMark(self._device, self.position.copy())

    def wait_for(self, mark: devices.Mark) -> None:
        assert isinstance(mark, _LaggingMark)
        self.position |= mark.position

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before, self._device.local.stream = self._device.stream(), self
        try:
            yield
        finally:
            self._device.local.stream = before


class _LaggingMark(devices.Mark):
    def __init__(self, device: "LaggingDevice", position: Position) -> None:
        super().__init__()
        self._device, self.position = device, position
        self._due = device.step + device.steps_behind

    def reached(self) -> bool:
        if reached := self._device.step >= self._due and self._device.runs.is_set():
            self._device.complete(self.position)
        return reached

    def wait(self) -> None:
        if not self.reached():
            self._device.note_wait("the device")
            self._device.runs.wait()
            self._due = 0
            self._device.complete(self.position)

    def since(self, start: "_LaggingMark") -> float:
        start.wait()
        self.wait()
        return max(super().since(start), 0.0)


@dataclass(frozen=True)
class _CopyToHost:
    stream: LaggingStream
    number: int
    target: Tensor
    values: Tensor


class LaggingDevice(devices.Device):
    """The script calls `end_step` after each step, and the device then catches up by one."""

    is_async = True

    def __init__(self, steps_behind: int) -> None:
        super().__init__(torch.device("cpu"))
        self.steps_behind, self.step = steps_behind, 0
        self.waits: list[str] = []
        """For each call in which the training thread would have waited: for what, and where."""
        self.done: Position = Counter()
        self.local = threading.local()
        self.runs, self.is_aborted = threading.Event(), False
        """It is stuck while a transfer waits for a dead peer, until its groups are aborted."""
        self.runs.set()
        self.default_stream = LaggingStream(self, "training's stream")
        self._copies: list[_CopyToHost] = []
        self._lock = threading.RLock()

    def end_step(self) -> None:
        self.step += 1

    def stick(self) -> None:
        with self._lock:
            if not self.is_aborted:
                self.runs.clear()

    def abort(self) -> None:
        with self._lock:
            self.is_aborted = True
            self.runs.set()

    def note_wait(self, what: str) -> None:
        if threading.current_thread() is threading.main_thread():
            ours = [frame for frame in traceback.extract_stack() if "/paceline/" in frame.filename]
            self.waits.append(f"{what}, in {' > '.join(frame.name for frame in ours[-4:])}")

    def complete(self, position: Position) -> None:
        """The host has learnt that the work up to here is done."""
        with self._lock:
            self.done = self.done | position
            arrived = [copy for copy in self._copies if self.done[copy.stream] >= copy.number]
            self._copies = [copy for copy in self._copies if self.done[copy.stream] < copy.number]
            for copy in arrived:
                copy.target.copy_(copy.values)

    def stream(self) -> LaggingStream:
        stream: LaggingStream = getattr(self.local, "stream", self.default_stream)
        return stream

    def new_stream(self, *, urgent: bool = False) -> LaggingStream:
        return LaggingStream(self, "an urgent stream" if urgent else "a side stream")

    def to_host(self, tensor: Tensor) -> Tensor:
        """The copy holds rubbish until the host has seen a later mark reached."""
        values, stream = tensor.detach().clone(), self.stream()
        target = torch.full_like(values, torch.nan if values.is_floating_point() else 1)
        with self._lock:
            self._copies.append(_CopyToHost(stream, stream.advance(), target, values))
        return target
