"""The messages that tables need, over one of the collectives' communicators."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.collectives.communicator import Communicator
from paceline.embedding.device_rows import to_device
from paceline.embedding.keys import Ints, Mask


class Call(IntEnum):
    """What a rank is doing. Ranks that disagree are told so, before any data can be misread."""

    IDLE = 0
    EVALUATE = auto()
    TRAIN = auto()
    STEP = auto()
    NEXT_BATCH = auto()

    def __str__(self) -> str:
        return {
            Call.IDLE: "has no samples",
            Call.EVALUATE: "looks up rows to evaluate",
            Call.TRAIN: "looks up rows to train",
            Call.STEP: "steps the optimiser",
            Call.NEXT_BATCH: "draws the next batch",
        }[self]


class Channel:
    """For one thread at a time. All ranks make the same calls in the same order."""

    def __init__(self, communicator: Communicator) -> None:
        self._comm, self.transport = communicator, communicator.transport
        self.rank, self.size = self.transport.rank, self.transport.size

    def agree(self, row: Sequence[float], error: Exception | None = None) -> NDArray[np.float64]:
        """Every rank's row. If any rank brings an error, all raise."""
        text = b"" if error is None else f"{type(error).__name__}: {error}".encode(errors="replace")
        with self._talking():
            table = np.array(self.transport.gather([len(text), *row]))
        if any(lengths := [int(length) for length in table[:, 0]]):
            mine = torch.tensor(list(text * self.size), dtype=torch.uint8, device="cpu")
            texts = self.swap(mine, [len(text)] * self.size, lengths).split(lengths)
            rank = int(np.flatnonzero(lengths)[0])
            raise error or RuntimeError(f"rank {rank} failed with {bytes(texts[rank]).decode()}")
        return table[:, 1:]

    def announce(
        self, call: Call, table: int, numbers: Sequence[int] = (), error: Exception | None = None
    ) -> tuple[Call, int, Ints]:
        """The call and table of the ranks that are not idle, and each rank's `numbers`.

        There may be one number for each rank, and at least two.
        """
        padding = [0] * (max(self.size, 2) - len(numbers))
        rows = self.agree([call, table, *numbers, *padding], error).astype(np.int64)
        calls = [(Call(kind), number) for kind, number in rows[:, :2].tolist()]
        first = calls.index(max(calls))
        for rank, other in enumerate(calls):
            if other != calls[first] and (other[0], calls[first][0]) != (Call.IDLE, Call.EVALUATE):
                raise RuntimeError(
                    f"rank {first} {calls[first][0]} (table {calls[first][1]}), but rank {rank} "
                    f"{other[0]} (table {other[1]}). All ranks must use their embedding tables "
                    "in the same order, and evaluate under torch.no_grad()."
                )
        return *calls[first], rows[:, 2:]

    def swap(self, data: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        """All-to-all: rank r gets the next `sends[r]` rows of `data`, and gives `receives[r]`."""
        return self.start_swap(data, sends, receives)()

    def start_swap(
        self, data: Tensor, sends: Sequence[int], receives: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Other calls may come before the result is asked for: messages keep their order."""
        if self.size == 1:
            return lambda: data
        device = data.device
        if not self.transport.carries_cuda:
            data = data.cpu()
        result = data.new_empty((sum(receives), *data.shape[1:]))
        outgoing, incoming = data.contiguous().split(list(sends)), result.split(list(receives))
        transfers = [
            [(peer, part) for peer, part in enumerate(parts) if peer != self.rank and part.numel()]
            for parts in (outgoing, incoming)
        ]
        with self._talking():
            wait = self.transport.post(*transfers) if any(transfers) else None
        incoming[self.rank].copy_(outgoing[self.rank])

        def finish() -> Tensor:
            if wait:
                with self._talking():
                    wait()
            return to_device(result, device)

        return finish

    def swap_ints(self, data: Ints, sends: Sequence[int], receives: Sequence[int]) -> Ints:
        return self.swap(torch.from_numpy(data), sends, receives).numpy()

    def swap_flags(self, data: Mask, sends: Sequence[int], receives: Sequence[int]) -> Mask:
        flags = torch.from_numpy(data.view(np.uint8))
        return self.swap(flags, sends, receives).numpy().view(np.bool_)

    def all_reduce(self, tensor: Tensor) -> None:
        self._comm.all_reduce(tensor)

    def to_others(self, sends: Sequence[int]) -> int:
        return sum(sends) - sends[self.rank]

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        self._comm.executor.join()
        try:
            yield
        except Exception as error:
            raise self._comm.fail("an embedding table's exchange", error) from error
