"""Small messages between the ranks, on a CPU group of their own that never queues behind gradients.

Every rank must make the same calls in the same order.
"""

import io
import itertools
import pickle
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from paceline.balance.speed import Floats
from paceline.compat.internals import HashStore, Store
from paceline.startup import groups, world

T = TypeVar("T")

_HEAD = struct.Struct("<qq")
_LEAST_ROOM = 256
_MOST_BYTES = 256 << 10
"""In a rank's first hop, whose letters are all padded to one length."""

Gathering = Callable[[], Floats]
"""Waits for one row of numbers from each rank."""


class Peers:
    def __init__(self, place: world.World) -> None:
        self.generation, self.is_outside = 0, place.is_newcomer
        """How often the members have changed, and whether this process is yet to join them."""
        self.first_size = place.size
        seats = (place.rank,) if place.is_newcomer else tuple(range(place.size))
        self._form(seats.index(place.rank), seats, place.timeout)

    def regroup(self, rank: int, seats: tuple[int, ...], timeout: timedelta) -> None:
        """Collective, in a new default group. Ranks are numbered from 0 again, with no gaps."""
        self.generation, self.is_outside = self.generation + 1, False
        self._form(rank, seats, timeout)

    def _form(self, rank: int, seats: tuple[int, ...], timeout: timedelta) -> None:
        self.rank, self.size, self.seats = rank, len(seats), seats
        self._occasions: Counter[str] = Counter()
        self._group: Any = groups.new("gloo", timeout) if self.size > 1 else None
        self._gathers, self._swaps = _Letters(self._group), _Letters(self._group)

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def start_gather(self, row: Floats | list[float]) -> Gathering:
        if self.size == 1:
            return lambda: np.array([row], dtype=np.float64)
        return start_gather(self._group, row)

    def start_any(self, flags: Sequence[bool]) -> Callable[[], NDArray[np.bool_]]:
        """Which flags any rank has set. A rank that does not care need not wait for the answer."""
        # Eight flags to a byte, and four bytes to a number, which holds them exactly.
        bits = np.packbits(np.frombuffer(bytes(flags) + bytes(-len(flags) % 32), np.uint8))
        rows = self.start_gather(bits.view(np.uint32).astype(np.float64))

        def arrival() -> NDArray[np.bool_]:
            merged = np.bitwise_or.reduce(rows().astype(np.uint32))
            return np.unpackbits(merged.view(np.uint8), count=len(flags)).astype(np.bool_)

        return arrival

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, for a tensor on the host, which may be sparse."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_come(self, occasion: str, seconds: float) -> bool:
        """Not collective. Whether every rank calls this within `seconds`. All that do agree."""
        self._occasions[occasion] += 1
        key = f"met/{zlib.crc32(occasion.encode())}/{self._occasions[occasion]}"
        store, deadline = self._group.get_group_store(), time.monotonic() + seconds
        last = store.add(f"{key}/count", 1) == self.size
        while not (last or store.check([key])) and time.monotonic() < deadline:
            time.sleep(0.005)
        # The first answer stands, so a rank that comes late cannot wait for one that has left.
        return bool(store.compare_set(key, "", "yes" if last else "no") == b"yes")

    def own_store(self) -> Store:
        """A connection to the ranks' store, on which nothing else waits."""
        return self._group.get_group_store().clone() if self._group else HashStore()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        return [*map(pickle.loads, self._gathers.exchange([_pack(value)] * self.size))]

    def together(self, action: Callable[[], T], kind: type[Exception]) -> T:
        """Run `action` on every rank. If it fails on one, the others raise `kind` with its text."""
        try:
            result = action()
        except Exception as error:
            self.gather(str(error))
            raise
        for problem in self.gather(None):
            if problem is not None:
                raise kind(problem)
        return result

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.from_rank(0, value)

    def from_rank(self, source: int, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self._group)
        return box[0]

    def send(self, tensor: torch.Tensor, ranks: Sequence[int]) -> None:
        """A contiguous tensor on the host, which each of them must `receive`."""
        for work in [self._group.send([tensor], rank, 0) for rank in ranks]:
            work.wait()

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        self._group.recv([tensor], source, 0).wait()

    def swap(self, parcels: list[T]) -> list[T]:
        """Send each other rank the parcel at its number. Returns theirs for this rank."""
        if self.size == 1:
            return []
        packed = [b"" if rank == self.rank else _pack(p) for rank, p in enumerate(parcels)]
        return [pickle.loads(each) for each in self._swaps.exchange(packed) if each]


class _Letters:
    """Bytes from each rank to each, in one hop if they are no longer than the last ones were."""

    def __init__(self, group: Any) -> None:
        self._group, self._room = group, _LEAST_ROOM

    def exchange(self, letters: Sequence[bytes]) -> list[bytes]:
        room, longest = self._room, max(map(len, letters))
        heads = (_HEAD.pack(longest, len(each)) + each[:room].ljust(room) for each in letters)
        arrived = self._all_to_all([*heads], [_HEAD.size + room] * len(letters))
        longests, sizes = zip(*map(_HEAD.unpack_from, arrived), strict=True)
        found = [each[_HEAD.size :][:size] for each, size in zip(arrived, sizes, strict=True)]
        wanted = min(max(longests) * 5 // 4, _MOST_BYTES // len(letters))
        self._room = max(wanted, room * 7 // 8, _LEAST_ROOM)
        if max(longests) <= room:
            return found
        rests = self._all_to_all(
            [each[room:] for each in letters], [max(n - room, 0) for n in sizes]
        )
        return [*map(bytes.__add__, found, rests)]

    def _all_to_all(self, letters: Sequence[bytes], coming: list[int]) -> list[bytes]:
        outgoing = torch.from_numpy(np.frombuffer(bytearray().join(letters), np.uint8))
        incoming = torch.from_numpy(flat := np.empty(sum(coming), np.uint8))
        self._group.alltoall_base(incoming, outgoing, coming, [*map(len, letters)]).wait()
        ends = itertools.pairwise(itertools.accumulate(coming, initial=0))
        return [flat[start:stop].tobytes() for start, stop in ends]


def _pack(value: Any) -> bytes:
    _ViewPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _ViewPickler(pickle.Pickler):
    """torch would pickle the whole tensor of which a sample is a row."""

    def reducer_override(self, value: Any) -> Any:
        dense = type(value) is torch.Tensor and value.layout is torch.strided
        if not (dense and value.is_cpu and value.numel()):
            return NotImplemented
        flat = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return _tensor_of, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor_of(raw: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def start_gather(group: dist.ProcessGroup, row: ArrayLike) -> Gathering:
    """Send a row of numbers to every rank of a group that carries tensors on the host."""
    copies = np.empty((group.size(), np.size(row)))
    copies[:] = row
    table = copies.copy()
    # One hop. Gloo's all_gather sends as many messages, but one after another round a ring.
    work = group.alltoall_base(torch.from_numpy(table), torch.from_numpy(copies), [], [])

    def arrival() -> Floats:
        work.wait()
        return table

    return arrival
