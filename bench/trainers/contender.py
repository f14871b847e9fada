"""A training script that is timed one epoch at a time, in turn with others."""

import gc
import logging
import os
import queue
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from bench.language import llama
from bench.ranks import pin
from bench.trainers.scripts import Job
from paceline.collectives.transports.gloo import calm_network_threads

SETTLE_STEPS = 24
"""Untimed steps in which the shares and the gradient exchange are found."""

_STOCK_SETTLE_STEPS = 2

Script = Callable[[Job], None]


class Contender:
    """A trainer owns its loop, so it runs in a thread that waits between epochs."""

    def __init__(
        self,
        script: Script,
        *,
        with_paceline: bool,
        steps: int,
        rounds: int,
        bucket_mb: int | None = None,
        untimed: int | None = None,
    ) -> None:
        self._steps = steps
        self._go: queue.Queue[None] = queue.Queue()
        self._paused: queue.Queue[BaseException | None] = queue.Queue()
        if untimed is None:  # In epochs.
            untimed = -(-(SETTLE_STEPS if with_paceline else _STOCK_SETTLE_STEPS) // steps)
        job = Job(with_paceline, untimed + rounds, steps, self._pause, bucket_mb)
        self._thread = threading.Thread(target=self._run, args=(script, job), daemon=True)
        self._thread.start()
        self._wait()
        for _ in range(untimed):
            self.epoch()

    def epoch(self) -> float:
        """Seconds a step, from when all ranks start until all have finished."""
        dist.barrier()
        start = time.perf_counter()
        self._go.put(None)
        self._wait()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds) / self._steps

    def finish(self) -> None:
        self._go.put(None)
        self._thread.join()

    def _run(self, script: Script, job: Job) -> None:
        try:
            script(job)
        except BaseException as error:
            self._paused.put(error)

    def _pause(self) -> None:
        self._paused.put(None)
        self._go.get()

    def _wait(self) -> None:
        if error := self._paused.get():
            raise error


def join_ranks() -> int:
    """Make this process ready to be timed, and return its rank."""
    rank = int(os.environ["RANK"])
    os.environ["NODE_RANK"] = str(rank)
    pin(rank)
    logging.getLogger("paceline").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    calm_network_threads()  # The peers' too, as Paceline does its own.
    llama()
    gc.freeze()  # One collection of all that is imported would take seconds under a quota.
    return rank
