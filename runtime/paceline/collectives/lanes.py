"""Where collectives run while the caller goes on: first in, first out, on a thread or a stream."""

import atexit
import queue
import threading
from collections.abc import Callable
from functools import cache

import torch

Job = Callable[[], None]
"""Reports its own outcome, and never raises."""


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    # High priority, so that the exchange's small kernels do not queue behind backward's.
    return torch.cuda.Stream(device, priority=-1)


class StreamLane:
    """For NCCL, whose calls only enqueue. Jobs run at once, on a stream beside the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def submit(self, job: Job, device: torch.device) -> None:
        stream = side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            job()

    def join(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(side_stream(self._device))


class ThreadLane:
    """For Gloo and MPI, whose transfers need a thread that waits for them."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Job | None] = queue.Queue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job, device: torch.device) -> None:
        if self._thread is None:
            # A daemon, so that a job stuck on a dead peer cannot hold up the process's exit.
            self._thread = threading.Thread(target=self._serve, name="paceline-comm", daemon=True)
            self._thread.start()
            atexit.register(self._close, self._thread)
        self._jobs.put(_after_current_stream(job, device) if device.type == "cuda" else job)

    def join(self) -> None:
        if self._jobs.unfinished_tasks:
            self._jobs.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            finally:
                del job  # or its tensors would live until the next one comes
                self._jobs.task_done()
        self._jobs.task_done()

    def _close(self, thread: threading.Thread) -> None:
        self._jobs.put(None)
        thread.join(timeout=2)


def _after_current_stream(job: Job, device: torch.device) -> Job:
    ready = torch.cuda.current_stream(device).record_event()

    def run() -> None:
        torch.cuda.set_device(device)
        with torch.cuda.stream(side_stream(device)):
            side_stream(device).wait_event(ready)
            job()

    return run
