"""Runs in the lab's pods, and trains a few steps whenever the benchmark says so.

`job` is a TrainingJob's worker. `host` forks a worker on demand, so that the many pairs of nodes
need not each wait for a slow node to import torch.
"""

import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Client
from typing import Any

import torch
import torch._dynamo  # an optimiser would import it later, in every fork
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.collectives.transports.gloo import calm_network_threads

SOCKET = "/shared/placement.socket"


def network(width: int) -> nn.Module:
    """Ten square layers: 10 MiB of gradients at a width of 512."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(part for _ in range(10) for part in (nn.Linear(width, width), nn.Tanh()))
    )


def steps(model: nn.Module, loader: Any, rows: torch.Tensor) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    while True:
        for (indices,) in loader:
            optimizer.zero_grad()
            model(rows[indices]).square().mean().backward()
            optimizer.step()
            yield


def training(way: str, width: int, batch: int, bucket_mb: float | None = None) -> Iterator[None]:
    """`way` is `prepare`, `stock` (DDP with even shares, tuned if `bucket_mb`) or `alone`."""
    model, rows = network(width), torch.randn(batch, width)
    indices = TensorDataset(torch.arange(batch * 100) % batch)
    if way == "prepare":
        paceline.init()
        return steps(*paceline.prepare(model, DataLoader(indices, batch_size=batch)), rows)
    if way == "stock":
        dist.init_process_group("gloo")
        calm_network_threads()  # The peer's too, as Paceline does its own.
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=bool(bucket_mb)
        )
        batch //= 2
    return steps(model, DataLoader(indices, batch_size=batch), rows)


def obey(name: str) -> None:
    with Client(SOCKET) as bench:
        bench.send((name, int(os.environ["RANK"])))
        run = training(*bench.recv())
        while count := bench.recv():
            seconds = []
            for _ in range(count):
                began = time.perf_counter()
                next(run)
                seconds.append(time.perf_counter() - began)
            bench.send(seconds)


def host() -> None:
    with Client(SOCKET) as bench:
        bench.send((os.environ["NODE"], 0))
        bench.send(os.environ["ADDRESS"])
        while True:
            name, environment = bench.recv()
            if os.fork() == 0:
                os.environ.update(environment)
                obey(name)
                os._exit(0)


if __name__ == "__main__":
    host() if sys.argv[1] == "host" else obey(sys.argv[2])
