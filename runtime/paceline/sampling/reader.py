"""Reading a stream so that its place can be saved and found again."""

import contextlib
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline.common.log import logger
from paceline.common.nested import leaves
from paceline.sampling import randomness, shards

_PLAIN = (type(None), bool, int, float, str, bytes, torch.Tensor)

Item = list[Any]
"""What is read at a time. Only the end of the stream is an empty one."""


class Place(TypedDict):
    """A place in a stream, as a checkpoint stores it."""

    start: randomness.State
    taken: int
    next: int | None
    """The fingerprint of the item that follows."""
    own: NotRequired[Any]
    """The stream's own state before that item, if it can give it."""


class Reader:
    """It goes back to a place by the stream's own state, or else by reading up to it."""

    def __init__(
        self, loader: DataLoader[Any], stream: Any, items: Callable[[Any], Iterator[Item]]
    ) -> None:
        """`items` opens `stream`, or a copy of it, with the loader's options."""
        self._stream = self._original = stream
        self._open_items, self._generators = items, randomness.generators_of(loader)
        # A loader's workers read copies, whose state cannot be reached from here.
        self._stateful = not loader.num_workers and shards.saves_its_place(stream)
        self._unread = self._own_state()
        self._start: randomness.State = {}
        self._items: Iterator[Item] = iter(())
        self._ahead: Item | None = None
        self._taken, self._own = 0, None

    def begin(self, start: randomness.State, saved: Place | None) -> None:
        """Shuffles and workers' seeds are drawn from `start`, which is left as the random state."""
        self._start = saved["start"] if saved else start
        own = saved.get("own") if saved and self._stateful else None
        self._open(own, skip=0 if own is not None or not saved else saved["taken"])
        if saved is None:
            return
        if own is not None and saved["next"] != fingerprint(self.peek()):
            self._open(self._unread, skip=saved["taken"])
            own = None
        self._taken, self._own = saved["taken"], own
        if saved["next"] not in (None, fingerprint(self.peek())):
            logger.warning(
                "the data set gave another stream than before the resume, so this epoch may "
                "repeat or skip samples. Seed it from the epoch number."
            )

    def peek(self) -> Item:
        if self._ahead is None:
            self._ahead = next(self._items, [])
        return self._ahead

    def take(self, count: int = 1) -> list[Item]:
        """Fewer at the end of the stream."""
        taken = [self.peek(), *itertools.islice(self._items, count - 1)] if self.peek() else []
        if taken:
            self._ahead, self._own = None, self._own_state()
            self._taken += len(taken)
        return taken

    def place(self) -> Place:
        following = fingerprint(self.peek())
        return Place(start=self._start, taken=self._taken, next=following, own=self._own)

    def end(self) -> None:
        self._items, self._ahead, self._taken, self._own = iter(()), None, 0, None

    def _open(self, state: Any, *, skip: int) -> None:
        self.end()
        self._stream = self._original if state is None else shards.at_place(self._original, state)
        randomness.restore(self._start, self._generators)
        self._items = itertools.islice(self._open_items(self._stream), skip, None)
        self.peek()

    def _own_state(self) -> Any:
        """None if a checkpoint could not hold it, or if the stream has none before it is read."""
        if self._stateful:
            with contextlib.suppress(AttributeError):
                state = self._stream.state_dict()
                if all(type(leaf) in _PLAIN for leaf in leaves(state)):
                    return copy.deepcopy(state)
        return None


def fingerprint(item: Item) -> int:
    return _digest([len(item), item[:1], item[-1:]], 0)


def _digest(value: Any, crc: int) -> int:
    """A checksum of a spread of the values inside. Objects of other kinds add nothing."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().reshape(-1)[:: max(1, value.numel() // 256)].cpu()
        return _digest((flat.float() if flat.is_floating_point() else flat).numpy(), crc)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        flat_values = value.reshape(-1)[:: max(1, value.size // 256)]
        return zlib.crc32(flat_values.tobytes(), crc)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value[:256]:
            crc = _digest(item, crc)
        return crc
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), crc)
    return crc
