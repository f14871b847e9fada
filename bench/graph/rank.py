"""One rank of the graph benchmark. Every contender is timed on the same steps."""

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import paceline
from bench.graph import data, partition
from bench.graph.cases import CORES, ROUNDS
from bench.harness import interleave
from bench.ranks import limit_own_cpu, pin, report
from paceline import graph
from paceline.collectives.transports.gloo import calm_network_threads
from paceline.graph.overlap.trial import Trial

MODELS = {"evolvegcn": graph.EvolveGCN, "tgcn": graph.TGCN, "gat_lstm": graph.GATLSTM}

Batches = list[list[int]]
Trainer = Callable[[nn.Module, list[graph.Group], Batches], Iterator[None]]
"""Runs one forward and backward pass for each item drawn."""

EPOCH = data.GROUPS // data.BATCH
SETTLE_STEPS = 1 + Trial.STEPS
"""Untimed steps, in which costs are fitted, lanes are tried and the cache fills."""


class _MeanLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, groups: Sequence[graph.Group]) -> Tensor:
        return torch.stack([data.loss(self.model(group.window), group) for group in groups]).mean()


def ddp(model: nn.Module, groups: list[graph.Group], batches: Batches) -> Iterator[None]:
    wrapped = DistributedDataParallel(_MeanLoss(model))
    rank, size = dist.get_rank(), dist.get_world_size()
    for batch in batches:
        own = [groups[index] for index in batch[rank::size]]
        (wrapped(own) * (len(own) * size / len(batch))).backward()
        yield


def split_snapshots(owner: partition.Owner) -> Trainer:
    def train(model: Any, groups: list[graph.Group], batches: Batches) -> Iterator[None]:
        for batch in batches:
            partition.Step([groups[index] for index in batch], owner, data.loss).backward(model)
            yield

    return train


def ours(*, threads: int = 1, **options: Any) -> Trainer:
    def train(model: nn.Module, groups: Any, batches: Batches) -> Iterator[None]:
        _, loader = graph.prepare(model, DataLoader(groups, batch_sampler=batches), **options)
        for batch in loader:
            torch.set_num_threads(threads)
            batch.backward(data.loss)
            torch.set_num_threads(1)
            yield

    return train


# Each with its untimed steps. From `plain` on, each adds one thing to the one before.
CONTENDERS: dict[str, dict[str, tuple[Trainer, int]]] = {
    "even": {
        "partition_by_time": (split_snapshots(partition.by_time), 1),
        "partition_by_position": (split_snapshots(partition.by_position), 1),
        "ddp": (ddp, 2),
        "paceline": (ours(), SETTLE_STEPS),
        "no_cache": (ours(cache_bytes=0), SETTLE_STEPS),
        "plain": (ours(balance=False, cache_bytes=0, lanes=1), SETTLE_STEPS),
        "reuse": (ours(balance=False, lanes=1), EPOCH),
        "balance": (ours(lanes=1), EPOCH),
        "overlap": (ours(lanes=2), EPOCH),
    },
    "uneven": {
        "ddp": (ddp, 2),
        "paceline": (ours(), SETTLE_STEPS),
        "reuse": (ours(balance=False, lanes=1), EPOCH),
    },
    "alone": {
        "one_lane": (ours(lanes=1), EPOCH),
        "two_lanes": (ours(lanes=2), EPOCH),
        "two_threads": (ours(lanes=1, threads=2), EPOCH),
    },
}


def start(
    name: str, groups: list[graph.Group], trainer: Trainer, untimed: int
) -> Callable[[], float]:
    """Settle a contender, and give a function that times its next step."""
    torch.manual_seed(0)
    model = MODELS[name](data.FEATURES, data.HIDDEN, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    passes = trainer(model, groups, data.batches(untimed, 0) + data.batches(ROUNDS, 1))

    def run(steps: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            next(passes)
            optimizer.step()
        dist.barrier()
        return (time.perf_counter() - began) / steps

    run(untimed)
    return functools.partial(run, 1)


def main(case: str) -> None:
    rank = int(os.environ["RANK"])
    if cores := CORES[case][rank]:
        pin(rank, in_turn=case == "even")
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    calm_network_threads()  # The peers' too, as Paceline does its own.
    groups = data.groups()
    start("evolvegcn", data.groups(0.05), ddp, 1)  # Loads all that is needed, before quotas fall.
    if cores:
        limit_own_cpu(cores)
    samples = {}
    for name in MODELS:
        if rank == 0:
            print(f"Timing {name} in the {case} case", flush=True)
        timers = {key: start(name, groups, *entry) for key, entry in CONTENDERS[case].items()}
        samples[name] = interleave(timers, rounds=ROUNDS, warmup=0)
    report(samples)
    if cores:
        limit_own_cpu(None)
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
