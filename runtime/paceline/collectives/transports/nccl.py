"""NCCL, through torch.distributed. Calls are enqueued; the host never waits for the device.

With checkpoints, `job/members.py` notices a dead peer and aborts the group. Otherwise a watchdog
ends the process after the timeout.
"""

import os
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.collectives.transports.base import Gathering, Transfer, Transport, Wait
from paceline.compat.internals import all_gather_single, reduce_scatter_single, urgent_nccl_options
from paceline.job import peers
from paceline.startup import addresses, groups


class TorchGrouped(Transport):
    """The calls that NCCL needs, which torch.distributed also offers on its other backends."""

    is_stream_ordered = True

    def __init__(
        self, name: str, device: torch.device, timeout: timedelta, **group_options: Any
    ) -> None:
        """The group must carry tensors on the host as well as on `device`."""
        self.name, self.device = name, device
        self._group = groups.new(group_options.pop("backend", name), timeout, **group_options)
        self.rank, self.size = self._group.rank(), self._group.size()
        # A group's first call must involve every rank, which a batch of sends need not.
        self.barrier()

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def post(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> Wait:
        batch = [dist.P2POp(dist.irecv, tensor, peer, self._group) for peer, tensor in receives]
        batch += [dist.P2POp(dist.isend, tensor, peer, self._group) for peer, tensor in sends]
        works = dist.batch_isend_irecv(batch)
        return lambda: [work.wait() for work in works]

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._group.allreduce([tensor]).wait

    def start_broadcast(self, tensor: Tensor, src: int) -> Wait:
        work: dist.Work = dist.broadcast(tensor, src, group=self._group, async_op=True)
        return work.wait

    def start_reduce_scatter(self, output: Tensor, tensor: Tensor) -> Wait:
        work: dist.Work = reduce_scatter_single(output, tensor, group=self._group, async_op=True)
        return work.wait

    def all_gather(self, tensor: Tensor, own: Tensor) -> None:
        all_gather_single(tensor, own, group=self._group)

    def gather(self, row: Sequence[float]) -> list[list[float]]:
        return self.start_gather(row)()

    def start_gather(self, row: Sequence[float]) -> Gathering:
        arrival = peers.start_gather(self._group, row)
        return lambda: arrival().tolist()


class Nccl(TorchGrouped):
    carries_cuda = True

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        # NCCL's kernels run in a stream of torch's own, out of reach of the executor's priority.
        urgent = urgent_nccl_options(timeout)
        super().__init__("nccl", device, timeout, backend="cpu:gloo,cuda:nccl", pg_options=urgent)
        host = os.environ.get("NCCL_HOSTID") or addresses.host_id()
        self.pods = [row[0] for row in self.gather([zlib.crc32(host.encode())])]
