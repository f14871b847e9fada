"""Messages between a lender and a borrower, by way of the hosts.

Either waits for the other only at a model's call, which the other may never make. So each tells the
other of every call, and of every *fence*: a point at which it may wait for anything else. Where the
two lists differ, both find out, and compute at home for the rest of the step.
"""

import pickle
import struct
from collections import defaultdict, deque
from enum import IntEnum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.hardware.clock import Clock
from paceline.hardware.devices import Device
from paceline.lending.calls import Flat, flatten

_MOST_UNREAD = 256
"""Sends wait in memory until they are read, and an evaluation may pass any number of fences."""

_ALIGNMENT = 16
_HEAD = struct.Struct("<qq")
"""The bytes of a whole message, and of its pickle."""

_FIRST_BYTES = 96 << 10
"""A longer message is sent as two, since its reader must know how much room to make."""


class Kind(IntEnum):
    """What a message tells of. The first three are fences."""

    FORWARD = auto()
    BACKWARD = auto()
    COLLECTIVE = auto()
    CALL = auto()
    OFF = auto()
    DATA = auto()
    END = auto()


class Link:
    """This rank's end. Both ends `open` it and `close` it in the same step."""

    def __init__(self, group: Any, peer: int, tag: int, device: Device, clock: Clock) -> None:
        self._group, self._peer, self._tag = group, peer, 2 * tag
        self._device, self._clock = device, clock
        self._sends: list[dist.Work] = []
        self._unmatched: deque[Kind] = deque()
        self._data: defaultdict[Any, deque[Any]] = defaultdict(deque)
        self._is_on = self._has_ended = False

    def open(self) -> None:
        self._is_on, self._has_ended = True, False

    def close(self) -> None:
        self._is_on = False
        self._unmatched.clear()
        self._send(Kind.END)
        while not self._has_ended:
            self._read()
        self._has_ended = False
        with self._clock.pause():
            for work in self._sends:
                work.wait()
        self._sends.clear()
        if any(self._data.values()):
            raise self._lopsided()
        self._data.clear()

    def fence(self, kind: Kind) -> None:
        self._announce(kind, None)

    def call(self, offer: Any) -> None:
        """The lender has come to a call."""
        self._announce(Kind.CALL, offer)

    def await_call(self) -> Any:
        """The borrower has come to a call. It must `answer` what it is offered."""
        self._unmatched.append(Kind.CALL)
        return self.await_answer()

    def answer(self, *, accepts: bool) -> None:
        if self._is_on:
            self._send(Kind.CALL, accepts)

    def await_answer(self) -> Any:
        """What the peer sent at the same call. None if it went another way."""
        body = None
        while self._is_on and self._unmatched:
            kind, body = self._read()
            if kind != Kind.DATA and kind != self._unmatched.popleft():
                self._turn_off()
        return body if self._is_on else None

    def send(self, key: Any, value: Any) -> None:
        self._send(Kind.DATA, (key, value))

    def receive(self, key: Any) -> Any:
        while not self._data[key]:
            if self._has_ended:
                raise self._lopsided()
            kind, _ = self._read()
            if kind != Kind.DATA and not (self._unmatched and kind == self._unmatched.popleft()):
                self._turn_off()
        return self._data[key].popleft()

    def send_numbers(self, numbers: Tensor) -> None:
        """For a tensor on the host whose size the peer knows."""
        self._sends.append(self._group.send([numbers], self._peer, self._tag + 1))

    def receive_numbers(self, like: Tensor) -> Tensor:
        return self._fill(torch.empty_like(like), self._tag + 1)

    def _announce(self, kind: Kind, body: Any) -> None:
        if len(self._unmatched) >= _MOST_UNREAD:
            self._turn_off()
        if self._is_on:
            self._unmatched.append(kind)
            self._send(kind, body)

    def _turn_off(self) -> None:
        if self._is_on:
            self._is_on = False
            self._send(Kind.OFF)

    def _lopsided(self) -> RuntimeError:
        return RuntimeError(
            f"of this rank and rank {self._peer}, only one ran backward through a call of the "
            "model, so rows that were lent lack their gradient. Use each call's output on all "
            "ranks or on none, or pass balance=False."
        )

    def _send(self, kind: Kind, body: Any = None) -> None:
        packed = pack((int(kind), body), self._device)
        rest = [packed[_FIRST_BYTES:]] if len(packed) > _FIRST_BYTES else []
        for message in (packed[:_FIRST_BYTES], *rest):
            self._sends.append(self._group.send([message], self._peer, self._tag))

    def _read(self) -> tuple[int, Any]:
        # Gloo lets a message be shorter than the room that is made for it.
        packed = self._fill(torch.empty(_FIRST_BYTES, dtype=torch.uint8, device="cpu"), self._tag)
        if (size := _HEAD.unpack_from(packed.numpy().data)[0]) > _FIRST_BYTES:
            first, packed = packed, packed.new_empty(size)
            packed[:_FIRST_BYTES] = first
            self._fill(packed[_FIRST_BYTES:], self._tag)
        kind, body = unpack(packed, self._device)
        if kind == Kind.DATA:
            self._data[body[0]].append(body[1])
        self._has_ended |= kind == Kind.END
        return kind, body

    def _fill(self, tensor: Tensor, tag: int) -> Tensor:
        with self._clock.pause():
            self._group.recv([tensor], self._peer, tag).wait()
        return tensor


def pack(value: Any, device: Device) -> Tensor:
    """One run of bytes. Each tensor keeps the order of its dimensions in memory."""
    flat = flatten(value)
    orders = [sorted(range(t.ndim), key=t.stride, reverse=True) for t in flat.tensors]
    laid = [t.detach().permute(order) for t, order in zip(flat.tensors, orders, strict=True)]
    notes = [
        (tuple(t.shape), t.dtype, order, t.is_cpu, given.requires_grad)
        for t, order, given in zip(laid, orders, flat.tensors, strict=True)
    ]
    text = pickle.dumps((flat.skeleton, notes))
    sizes = [_aligned(_HEAD.size + len(text)), *(_aligned(t.nbytes) for t in laid)]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    first, *places = packed.split(sizes)
    first.numpy().data[: _HEAD.size + len(text)] = _HEAD.pack(len(packed), len(text)) + text
    for place, tensor in zip(places, laid, strict=True):
        values = tensor if tensor.is_cpu else device.read(tensor)
        place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(values)
    return packed


def unpack(packed: Tensor, device: Device) -> Any:
    raw = packed.numpy().data
    end = _HEAD.size + _HEAD.unpack_from(raw)[1]
    skeleton, notes = pickle.loads(raw[_HEAD.size : end])
    tensors, start = [], _aligned(end)
    for shape, dtype, order, on_host, requires_grad in notes:
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        values = packed[start : start + nbytes].view(dtype).view(shape)
        values = values.clone() if on_host else device.from_host(values)
        values = values.permute([order.index(dim) for dim in range(len(order))])
        tensors.append(values.detach().requires_grad_(requires_grad))
        start += _aligned(nbytes)
    return Flat(skeleton, tensors).build()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
