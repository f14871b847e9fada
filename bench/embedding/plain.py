"""The contenders that torch alone can make: a replicated table, and parameter servers."""

import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import TCPStore
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from bench.embedding.case import Clicks, Model, Trainer
from bench.embedding.sizes import DIM, FIELDS, IDS, LEARNING_RATE, SERVERS, WORKERS
from paceline.collectives.transports.gloo import calm_network_threads

_OFFSETS = torch.arange(FIELDS) * IDS
_SERVER_ROWS = FIELDS * IDS // SERVERS
_STOP = -1


def ddp_sparse() -> Trainer:
    table = nn.Embedding.from_pretrained(_new_rows(FIELDS * IDS), freeze=False, sparse=True)
    table.register_forward_pre_hook(lambda _, args: args[0] + _OFFSETS)
    # Every rank makes the same values, so they need not be sent.
    model, data = _ddp(Model(table), init_sync=False), Clicks()
    return Trainer(model, model.parameters(), data, data)


def join_servers() -> Any:
    """A group of the workers and, after them, the servers."""
    rank, size, timeout = int(os.environ["RANK"]), WORKERS + SERVERS, timedelta(minutes=10)
    port = int(os.environ["MASTER_PORT"]) + 1
    store = TCPStore(os.environ["MASTER_ADDR"], port, size, rank == 0, timeout)
    group = dist.ProcessGroupGloo(store, rank, size, timeout)
    calm_network_threads()
    return group


class Remote(nn.Module):
    """Pulls the rows of the worker's batch, and pushes their gradients."""

    def __init__(self, group: Any, *, deduplicate: bool) -> None:
        super().__init__()
        self._deduplicate = deduplicate
        self._group, self._servers = group, range(WORKERS, WORKERS + SERVERS)

    def forward(self, ids: Tensor) -> Tensor:
        rows = (ids + _OFFSETS).numpy()
        places = rows % SERVERS * _SERVER_ROWS + rows // SERVERS
        if not self._deduplicate:
            places = places * rows.size + np.arange(rows.size).reshape(rows.shape)
        distinct, index = np.unique(places, return_inverse=True)
        distinct //= 1 if self._deduplicate else rows.size
        self._counts = np.bincount(distinct // _SERVER_ROWS, minlength=SERVERS).tolist()
        wanted = torch.from_numpy(distinct % _SERVER_ROWS).split(self._counts)
        self._rows = torch.empty(len(distinct), DIM)
        works = []
        for server, part, into in zip(
            self._servers, wanted, self._rows.split(self._counts), strict=True
        ):
            works.append(self._group.recv([into], server, 0))
            works.append(self._group.send([torch.tensor([len(part)])], server, 0))
            works.append(self._group.send([part], server, 0))
        _finish(works)
        return F.embedding(torch.from_numpy(index).view(ids.shape), self._rows.requires_grad_())

    def push(self) -> None:
        assert self._rows.grad is not None
        parts = zip(self._servers, self._rows.grad.split(self._counts), strict=True)
        _finish([self._group.send([part], server, 0) for server, part in parts])

    def stop(self) -> None:
        _finish([self._group.send([torch.tensor([_STOP])], server, 0) for server in self._servers])


def parameter_server(table: Remote) -> Trainer:
    """Only the table is on the servers. The dense layers use DDP, which is the faster way."""
    model, data = _ddp(Model(table)), Clicks()
    return Trainer(model, model.parameters(), data, data, table.push)


def serve(group: Any) -> None:
    """Answers no pull until it has applied every worker's push of the step before."""
    table, workers = _new_rows(_SERVER_ROWS), range(WORKERS)
    while True:
        counts = torch.zeros(WORKERS, 1, dtype=torch.int64)
        _finish([group.recv([counts[worker]], worker, 0) for worker in workers])
        if counts[0] == _STOP:
            return
        wanted = [torch.empty(int(count), dtype=torch.int64) for count in counts]
        _finish([group.recv([wanted[worker]], worker, 0) for worker in workers])
        works = [group.send([table.index_select(0, wanted[n])], n, 0) for n in workers]
        gradients = [torch.empty(len(rows), DIM) for rows in wanted]
        pushes = [group.recv([gradients[worker]], worker, 0) for worker in workers]
        _finish(works)
        for push, rows, gradient in zip(pushes, wanted, gradients, strict=True):
            push.wait()
            table.index_add_(0, rows, gradient.mul_(-LEARNING_RATE / WORKERS))


def _ddp(model: nn.Module, **options: Any) -> nn.Module:
    """One matrix is nearly all of the dense layers, so the size of the buckets does not matter."""
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def _new_rows(count: int) -> Tensor:
    return torch.empty(count, DIM).uniform_(-0.02, 0.02, generator=torch.Generator().manual_seed(0))


def _finish(works: list[Any]) -> None:
    for work in works:
        work.wait()
