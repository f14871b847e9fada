"""The demo's job: `python train.py ddp` or `python train.py paceline`. It prints its step time."""

import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline

WIDTH, LAYERS, GLOBAL_BATCH, TIMED_STEPS = 512, 10, 1024, 7
# Paceline first times the ranks and tries its ways to exchange gradients.
UNTIMED_STEPS = {"ddp": 2, "paceline": 30}
GO = Path("/packages/go")
"""The demo makes it once nothing else is starting."""


def train(way: str) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = (part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model: nn.Module = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    rows = torch.randn(GLOBAL_BATCH, WIDTH)
    steps = UNTIMED_STEPS[way] + TIMED_STEPS
    data = TensorDataset(torch.arange(GLOBAL_BATCH * steps) % GLOBAL_BATCH)
    each = GLOBAL_BATCH // dist.get_world_size()
    loader: Any = DataLoader(data, batch_size=each, sampler=DistributedSampler(data))
    if way == "paceline":
        model, loader = paceline.prepare(model, loader)
    optimizer, ends = torch.optim.SGD(model.parameters(), lr=1e-3), []
    while not GO.exists():
        time.sleep(0.2)
    for (indices,) in loader:
        optimizer.zero_grad()
        model(rows[indices]).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    print(f"seconds per step: {statistics.median(seconds[-TIMED_STEPS:]):.3f}")


if __name__ == "__main__":
    train(sys.argv[1])
