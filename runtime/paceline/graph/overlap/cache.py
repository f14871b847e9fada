"""Results kept between steps, within a bound. The one unused for longest leaves first."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from paceline.graph.overlap.values import buffers

MISSING: Any = object()

ENTRY_BYTES = 1024
"""Charged for the Python objects of an entry, so that tiny results are bounded too."""


class Cache:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bytes = 0
        self.overflowed = False
        """Whether it has ever lacked room."""
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return MISSING
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        # A view keeps all of its storage alive.
        storages = [tensor.untyped_storage() for tensor in buffers(value)]
        size = ENTRY_BYTES + sum({s.data_ptr(): s.nbytes() for s in storages}.values())
        with self._lock:
            self.overflowed |= self.bytes + size > self.limit
            if size > self.limit or key in self._entries:
                return
            while self.bytes + size > self.limit:
                self.bytes -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, size
            self.bytes += size
