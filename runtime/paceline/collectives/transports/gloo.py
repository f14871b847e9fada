"""Gloo, through torch.distributed, for tensors in host memory."""

import os
import sys
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from paceline.collectives.transports.base import Transfer, Transport, Wait
from paceline.compat.internals import all_gather_single, reduce_scatter_single
from paceline.job import peers
from paceline.startup import groups


class Gloo(Transport):
    name = "gloo"
    progresses_in_background = True

    def __init__(self, timeout: timedelta) -> None:
        if not dist.is_gloo_available():
            raise RuntimeError("this torch was built without Gloo; install an official build")
        # Sharing DDP's group from another thread would interleave its calls with ours.
        with calming_new_threads():
            self._group = groups.new("gloo", timeout)
        self.rank, self.size = self._group.rank(), self._group.size()

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        works = [self._group.recv([tensor], peer, 0) for peer, tensor in receives]
        works += [self._group.send([tensor], peer, 0) for peer, tensor in sends]
        return lambda: [work.wait() for work in works]

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._group.allreduce([tensor]).wait

    def start_broadcast(self, tensor: Tensor, src: int) -> Wait:
        return self._group.broadcast(tensor, src).wait

    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait:
        work: dist.Work = reduce_scatter_single(output, tensor, group=self._group, async_op=True)
        return work.wait

    def all_gather(self, tensor: Tensor, own: Tensor) -> None:
        all_gather_single(tensor, own, group=self._group)

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        rows: list[list[float]] = peers.start_gather(self._group, row)().tolist()
        return rows


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").glob("*"))


@contextmanager
def calming_new_threads() -> Iterator[None]:
    others = _threads()
    yield
    calm_network_threads(others)


def calm_network_threads(except_for: Set[Path] = frozenset()) -> None:
    """Stop Gloo's network threads from preempting others as they wake. Their share is unchanged.

    One spins while another thread holds a connection's lock. On crowded cores it would preempt
    that very thread, and then spin for a whole time slice.
    """
    if sys.platform == "linux":
        for thread in _threads() - except_for:
            with suppress(OSError):
                if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
