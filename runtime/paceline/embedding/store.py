"""Rows by number: the first in host memory, and those past its allowance in a mapped file."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from paceline.embedding.keys import Ints, Rows
from paceline.hardware.cgroup import cgroup_limit
from paceline.job.session import Session

_FILE_STEP = 1 << 20
_MACHINE_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Allowance:
    """Host memory for the rows of one or more tables."""

    def __init__(self, nbytes: int) -> None:
        self.total = self.left = min(nbytes, _MACHINE_BYTES)

    def give_back(self, taken: list[int]) -> None:
        self.left += sum(taken)


def own_host_memory(session: Session) -> int:
    """This process's part of the container's limit, or of the machine."""
    return min(cgroup_limit() or _MACHINE_BYTES, _MACHINE_BYTES) // session.world.local_size


def shared_allowance(session: Session) -> Allowance:
    return Allowance(own_host_memory(session) // 3)


class Store:
    def __init__(
        self, width: int, dtype: DTypeLike, allowance: Allowance, directory: Path | None
    ) -> None:
        self._width, self._dtype = width, np.dtype(dtype)
        self._row_bytes = width * self._dtype.itemsize
        self._allowance, self._directory = allowance, directory
        # Pages cost nothing until written. Shared ones are not copied when loader workers fork.
        self._memory = self._view(mmap.mmap(-1, max(allowance.total, 1)))
        self._disk = self._memory[:0]
        self._file: IO[bytes] | None = None
        self._in_memory = 0
        self._taken = [0]
        weakref.finalize(self, allowance.give_back, self._taken)

    def reserve(self, count: int) -> None:
        """Make room for the rows numbered below `count`. If that fails, nothing is lost."""
        if self._file is None and count > self._in_memory:
            more = min(count - self._in_memory, max(self._allowance.left, 0) // self._row_bytes)
            self._in_memory += more
            self._allowance.left -= more * self._row_bytes
            self._taken[0] += more * self._row_bytes
        if count > self._in_memory + len(self._disk):
            needed = (count - self._in_memory) * self._row_bytes
            try:
                self._grow_file(needed + max(needed // 8, _FILE_STEP))
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"the table has outgrown its {self._taken[0]:,} bytes of memory, and "
                    f"{self._directory or tempfile.gettempdir()} cannot hold the other "
                    f"{needed:,}: {error.strerror}. Set memory_bytes or directory",
                ) from None

    def read(self, numbers: Ints) -> Rows:
        far = numbers >= self._in_memory
        if not far.any():
            return self._memory.take(numbers, axis=0)
        rows = np.empty((len(numbers), self._width), dtype=self._dtype)
        rows[~far] = self._memory.take(numbers[~far], axis=0)
        rows[far] = self._disk.take(numbers[far] - self._in_memory, axis=0)
        return rows

    def write(self, numbers: Ints, rows: Rows) -> None:
        far = numbers >= self._in_memory
        if not far.any():
            self._memory[numbers] = rows
        else:
            self._memory[numbers[~far]] = rows[~far]
            self._disk[numbers[far] - self._in_memory] = rows[far]

    def _grow_file(self, nbytes: int) -> None:
        if self._file is None:
            # It has no name, so even a killed process leaves nothing behind.
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if hasattr(os, "posix_fallocate"):
            # A full disk must show now: found through the mapping, it would be a SIGBUS.
            os.posix_fallocate(self._file.fileno(), self._disk.nbytes, nbytes - self._disk.nbytes)
        else:
            self._file.truncate(nbytes)
        mapping = mmap.mmap(self._file.fileno(), nbytes)
        mapping.madvise(mmap.MADV_RANDOM)
        self._disk = self._view(mapping)

    def _view(self, mapping: Any) -> Rows:
        count = len(mapping) // self._row_bytes
        return np.frombuffer(mapping, self._dtype, count * self._width).reshape(count, self._width)
