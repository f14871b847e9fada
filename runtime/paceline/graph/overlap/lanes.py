"""Running a program's tasks: in order, on two threads, or on two streams of a GPU."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from paceline.graph.overlap.program import Program
from paceline.graph.overlap.topology import Slot, Task, TaskTimes, schedule
from paceline.hardware.devices import Device, Mark, Stream

Span = tuple[Mark, Mark]
_Run = Callable[[int, Stream | None], None]


class Lanes:
    def __init__(self, device: Device) -> None:
        self.times = TaskTimes()
        self._device = device
        self._thread = ThreadPoolExecutor(1, "paceline-lane")
        self._streams: list[Stream] = []

    def run(self, program: Program, lanes: int) -> dict[int, Span]:
        """Run every task, and say when each did. Nothing still runs if this raises."""
        spans: dict[int, Span] = {}
        kind = self._device.place.type
        # Both are settings of a thread, so the second lane would not inherit them.
        casting, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

        def run(task: int, stream: Stream | None) -> None:
            start = self._device.mark()
            if casting:
                # A weight cast once and kept would tie the operators' backward passes together.
                with torch.autocast(kind, dtype, not program.is_backward(task), False):
                    program.run(task, stream)
            else:
                program.run(task, stream)
            spans[task] = start, self._device.mark()

        if lanes == 1:
            for task in range(len(program)):
                run(task, None)
        else:
            tasks = program.tasks(self.times)
            slots = schedule(tasks)
            on_two = self._on_streams if self._device.is_async else self._on_threads
            on_two(slots, _crossings(tasks, slots), run)
        return spans

    def _on_threads(self, slots: Sequence[Slot], waits: Sequence[list[int]], run: _Run) -> None:
        done = {need: threading.Event() for needs in waits for need in needs}
        failed = threading.Event()

        def work(lane: int) -> None:
            try:
                for task in (slot.task for slot in slots if slot.lane == lane):
                    for need in waits[task]:
                        done[need].wait()
                    if failed.is_set():
                        return
                    run(task, None)
                    if task in done:
                        done[task].set()
            except BaseException:
                for event in (failed, *done.values()):
                    event.set()
                raise

        second = self._thread.submit(work, 1)
        try:
            work(0)
        finally:
            second.exception()
        second.result()

    def _on_streams(self, slots: Sequence[Slot], waits: Sequence[list[int]], run: _Run) -> None:
        """One thread enqueues all, in the planned order. The device does the waiting."""
        if not self._streams:
            self._streams = [self._device.new_stream() for _ in range(2)]
            # Parameters collect their gradients on the caller's stream, on purpose.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        caller, awaited = self._device.stream(), {need for needs in waits for need in needs}
        done: dict[int, Mark] = {}
        for stream in self._streams:
            stream.wait_for(caller.mark())
        try:
            for task, lane, _ in slots:
                stream = self._streams[lane]
                for need in waits[task]:
                    stream.wait_for(done[need])
                with stream.current():
                    run(task, stream)
                if task in awaited:
                    done[task] = stream.mark()
        finally:
            for stream in self._streams:
                caller.wait_for(stream.mark())


def _crossings(tasks: Sequence[Task], slots: Sequence[Slot]) -> list[list[int]]:
    """For each task, what it needs from the other lane."""
    lane = {slot.task: slot.lane for slot in slots}
    return [
        [need for need in task.needs if lane[need] != lane[index]]
        for index, task in enumerate(tasks)
    ]
