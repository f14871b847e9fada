"""A training script in processes of its own, timed an epoch at a time, in turn with others.

So a peer never runs where Paceline has hooks.
"""

import itertools
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.harness import interleave
from bench.language import LLAMA, Language
from bench.ranks import pin
from bench.trainers.job import Job
from paceline.collectives.transports.gloo import calm_network_threads
from paceline.reporting import process
from paceline_core.contract import env

SETTLE_STEPS = 24
"""Untimed steps in which the shares and the gradient exchange are found."""

_STOCK_SETTLE_STEPS = 2

Script = Callable[[Job], object]

_processes = multiprocessing.get_context("forkserver")
_ports = itertools.count(29501)


class Contender:
    """A trainer owns its loop, so the script waits between epochs."""

    def __init__(
        self,
        script: Script,
        *,
        with_paceline: bool,
        steps: int,
        rounds: int,
        bucket_mb: float | None = None,
        untimed: int | None = None,
        language: Language = LLAMA,
        folder: str | None = None,
    ) -> None:
        """`untimed` is in epochs. With a `folder`, checkpoints are on."""
        self._steps = steps
        if untimed is None:
            untimed = -(-(SETTLE_STEPS if with_paceline else _STOCK_SETTLE_STEPS) // steps)
        self._pipe, theirs = _processes.Pipe()
        job = Job(with_paceline, untimed + rounds, steps, theirs, bucket_mb, language, folder)
        self._process = _processes.Process(target=_run, args=(script, job, next(_ports)))
        self._process.start()
        theirs.close()
        self._pipe.recv()
        self.seconds_to_prepare = self._go_on()
        for _ in range(untimed):
            self.epoch()

    def epoch(self) -> float:
        """Seconds a step."""
        return self._go_on() / self._steps

    def finish(self) -> dict[str, Any]:
        """Each step's `seconds`, the last `shares`, and what the script has `returned`."""
        self._pipe.send(None)
        found: dict[str, Any] = self._pipe.recv()
        self._process.join()
        return found

    def _go_on(self) -> float:
        """From when all ranks start until all have paused."""
        dist.barrier()
        start = time.perf_counter()
        self._pipe.send(None)
        self._pipe.recv()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)


def race(contenders: Mapping[Any, Contender], rounds: int) -> dict[Any, Any]:
    """Each one's seconds a step in each round, and under `ends` what `finish` gave."""
    seconds = interleave({name: c.epoch for name, c in contenders.items()}, rounds=rounds, warmup=0)
    return {**seconds, "ends": {name: each.finish() for name, each in contenders.items()}}


def join_ranks() -> int:
    """Make this process ready to time others, and return its rank."""
    rank = int(os.environ["RANK"])
    os.environ["NODE_RANK"] = str(rank)
    _processes.set_forkserver_preload(["bench.trainers.preloaded"])
    (loading := _processes.Process()).start()
    loading.join()
    pin(rank)
    dist.init_process_group("gloo")
    calm_network_threads()
    return rank


def _run(script: Script, job: Job, port: int) -> None:
    os.environ["MASTER_PORT"] = str(port)
    if job.folder:
        os.environ[env.CHECKPOINT_DIR] = job.folder
    pin(int(os.environ["RANK"]))
    logging.getLogger("paceline").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    calm_network_threads()  # The peers' too, as Paceline does its own.
    job.pause()
    updates = [job.clock()]
    register_optimizer_step_post_hook(lambda *_: updates.append(job.clock()))
    returned = script(job)
    dist.barrier()
    seconds = [end - start for start, end in itertools.pairwise(updates)]
    shares = [rank.share for rank in process.current().ranks]
    job.pipe.send({"seconds": seconds, "shares": shares, "returned": returned})
