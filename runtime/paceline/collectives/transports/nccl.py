"""NCCL, through torch.distributed. Calls are enqueued; the host never waits for the device.

A dead peer is noticed by torch's NCCL watchdog, which ends the process after the timeout.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collectives.transports.base import Transfer, Transport, Wait
from paceline.collectives.transports.gloo import Gloo, reduce_scatter_single


class TorchGrouped(Transport):
    """The calls that NCCL needs, which torch.distributed also offers on its other backends."""

    grouped = True

    def __init__(self, backend: str, device: torch.device, timeout: timedelta) -> None:
        self.name, self.device = backend, device
        self._group = cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout))
        self._hosts = Gloo(timeout)
        self.rank, self.size = self._group.rank(), self._group.size()
        # A group's first call must involve every rank, which a batch of sends need not.
        self.barrier()

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        batch = [dist.P2POp(dist.irecv, tensor, peer, self._group) for peer, tensor in receives]
        batch += [dist.P2POp(dist.isend, tensor, peer, self._group) for peer, tensor in sends]
        works = dist.batch_isend_irecv(batch)
        return lambda: [work.wait() for work in works]

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        work: dist.Work = dist.all_reduce(tensor, group=self._group, async_op=True)
        return work.wait

    def start_broadcast(self, tensor: Tensor, src: int) -> Wait:
        work: dist.Work = dist.broadcast(tensor, src, group=self._group, async_op=True)
        return work.wait

    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait:
        work: dist.Work = reduce_scatter_single(output, tensor, group=self._group, async_op=True)
        return work.wait

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        return self._hosts.gather(row)


class Nccl(TorchGrouped):
    carries_cuda = True

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__("nccl", device, timeout)
