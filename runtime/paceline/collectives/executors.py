"""Where collectives run while the caller goes on: first in, first out, on a thread or a stream."""

import queue
import threading
from collections.abc import Callable

import torch

from paceline.common import shutdown
from paceline.hardware import devices

Job = Callable[[], None]
"""Reports its own outcome, and never raises."""


class StreamExecutor:
    """For NCCL, whose calls only enqueue. Jobs run at once, on a stream beside the caller's."""

    def __init__(self, device: devices.Device) -> None:
        self._device = device
        # Urgent, so that the exchange's small kernels do not queue behind backward's.
        self._stream = device.new_stream(urgent=True)

    def submit(self, job: Job, place: torch.device) -> None:
        self._stream.wait_for(self._device.mark())
        with self._stream.current():
            job()

    def join(self) -> None:
        """Order the caller's stream behind all jobs. The host does not wait."""
        self._device.stream().wait_for(self._stream.mark())

    def close(self) -> None:
        self.join()


class ThreadExecutor:
    """For Gloo and MPI, whose transfers need a thread that waits for them."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Job | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._streams: dict[torch.device, devices.Stream] = {}

    def submit(self, job: Job, place: torch.device) -> None:
        if self._thread is None:
            # A daemon, so that a job stuck on a dead peer cannot hold up the process's exit.
            self._thread = threading.Thread(target=self._serve, name="paceline-comm", daemon=True)
            self._thread.start()
            shutdown.at_exit(self.close)
        device = devices.of(place)
        self._jobs.put(self._in_own_stream(job, device) if device.is_async else job)

    def join(self) -> None:
        """Wait until all jobs are done, on the device too."""
        if self._jobs.unfinished_tasks:
            self._jobs.join()

    def _in_own_stream(self, job: Job, device: devices.Device) -> Job:
        if device.place not in self._streams:
            self._streams[device.place] = device.new_stream(urgent=True)
        stream, ready = self._streams[device.place], device.mark()

        def run() -> None:
            device.activate()
            stream.wait_for(ready)
            with stream.current():
                job()
            stream.mark().wait()

        return run

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            finally:
                del job  # or its tensors would live until the next one comes
                self._jobs.task_done()
        self._jobs.task_done()

    def close(self) -> None:
        if thread := self._thread:
            self._thread = None
            self._jobs.put(None)
            thread.join(timeout=2)
