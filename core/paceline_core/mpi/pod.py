"""One pod's part of the job. Its supervisor and its ranks' wrappers meet in a folder."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from paceline_core.mpi import KEY_FILE

FOLDER = "PACELINE_MPI_FOLDER"
ORDERS, STOPPING = "orders.json", "stopping"
PROGRAM = Path(sys.argv[0]).absolute()
TERMINATED = 128 + signal.SIGTERM


class LaunchError(Exception):
    """The ranks cannot be started, and the message says why."""


def gang_key() -> bytes:
    """Differs by attempt, so that a pod left from an earlier one is a stranger."""
    return (PROGRAM.parent / KEY_FILE).read_bytes() + os.environ["PACELINE_ATTEMPT"].encode()


def shell_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


class Pod:
    def __init__(self, processes: int, command: list[str]) -> None:
        self.index, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.processes = processes
        # The one place that every worker can write to, even with a read-only file system.
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self._folder = Path(tempfile.mkdtemp(prefix="paceline-", dir=memory))
        # Not through mpiexec, which would read a `:` among the user's words as its own.
        orders = {"command": command, "supervisor": os.getpid()}
        (self._folder / ORDERS).write_text(json.dumps(orders))
        os.environ[FOLDER] = str(self._folder)
        if not os.access(os.environ.get("TMPDIR", "/tmp"), os.W_OK):
            os.environ["TMPDIR"] = str(self._folder)

    def __enter__(self) -> Pod:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    async def supervise(self, role: Awaitable[int]) -> int:
        """`role` ends with mpiexec's exit code. Return the pod's."""
        task = asyncio.ensure_future(role)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop, task)
        # MPICH lets the others run on when a rank that never called MPI_Init fails.
        while not task.done() and (not self.failure() or (self._folder / STOPPING).exists()):
            await asyncio.wait([task], timeout=1)
        await asyncio.wait([task], timeout=2)
        if own := self.failure():
            return own
        if task.cancelled():
            return TERMINATED
        code = task.result()
        if code:
            # The operator knows these words for those of a bystander.
            print(f"paceline: a remote process exited, and mpiexec with {code}", file=sys.stderr)
        return code

    def failure(self) -> int:
        """The code of the first of this pod's ranks to fail by itself."""
        ends = sorted(self._folder.glob("*.failed"), key=lambda file: file.stat().st_mtime_ns)
        return int(ends[0].read_text() or 1) if ends else 0

    def _stop(self, task: asyncio.Future[int]) -> None:
        """Tell the ranks, not mpiexec: Open MPI would kill them before they could save."""
        (self._folder / STOPPING).touch()
        running = list(self._folder.glob("*.pid"))
        for file in running:
            with suppress(ProcessLookupError):
                os.kill(int(file.stem), signal.SIGTERM)
        if not running and not any(self._folder.glob("*.ended")):  # none has started
            task.cancel()
