"""One rank of the balance benchmark. The images are random: only time is measured."""

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from statistics import stdev
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline
from bench.balance import EVEN_CORES, UNEVEN_CORES
from bench.harness import interleave, paired
from bench.ranks import limit_own_cpu, pin, report

BATCH = 168
SETTLE_STEPS = 60
"""Untimed steps in which the shares and the gradient exchange are found."""

EVEN_SECONDS = 130
"""On a host too noisy to agree with itself in this time, `even_noise` shows the miss."""


def reference_cnn() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 14 * 14, 16), nn.ReLU(), nn.Linear(16, 10)),
    )


def images(count: int) -> TensorDataset:
    return TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))


class Trainer:
    """The same loop for every contender."""

    def __init__(self, model: nn.Module, loader: Iterable[Any], samples: int) -> None:
        self.model, self.loader, self.samples = model, loader, samples
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def steps(self) -> Iterator[float]:
        """Train an epoch, and give the seconds that each step took."""
        start = time.perf_counter()
        for x, y in self.loader:
            self._optimizer.zero_grad()
            F.cross_entropy(self.model(x), y).backward()
            self._optimizer.step()
            yield time.perf_counter() - start
            start = time.perf_counter()

    def epoch(self) -> float:
        """Seconds for each sample, from when all ranks start until all have finished."""
        dist.barrier()
        start = time.perf_counter()
        sum(self.steps())
        return _longest(time.perf_counter() - start) / self.samples


def stock(steps: int) -> Trainer:
    data = images(steps * BATCH)
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=DistributedSampler(data))
    return Trainer(DistributedDataParallel(reference_cnn()), loader, len(data))


def balanced(steps: int) -> Trainer:
    data = images(steps * BATCH)
    model, loader = paceline.prepare(reference_cnn(), DataLoader(data, BATCH, shuffle=True))
    trainer = Trainer(model, loader, len(data))
    for _ in range(SETTLE_STEPS // steps):
        trainer.epoch()
    return trainer


def single(batch: int, steps: int) -> Trainer:
    data = images(steps * batch)
    return Trainer(reference_cnn(), DataLoader(data, batch, shuffle=True), len(data))


def alone(trainer: Trainer, rank: int) -> float:
    """Time one rank while the others sleep."""
    dist.barrier()
    return _longest(sum(trainer.steps()) / trainer.samples if dist.get_rank() == rank else 0.0)


def unsynchronised(trainer: Trainer) -> float:
    dist.barrier()
    speed = torch.tensor(trainer.samples / sum(trainer.steps()))
    dist.all_reduce(speed)
    return 1 / float(speed)


def uneven() -> dict[str, Any]:
    rank = dist.get_rank()
    limit_own_cpu(UNEVEN_CORES[rank])
    ours: Any = balanced(6)
    ddp, plain = stock(2), single(ours.loader.shares[rank], 2)
    contenders: dict[str, Callable[[], float]] = {
        "ddp": ddp.epoch,
        "paceline": ours.epoch,
        "unsynchronised": functools.partial(unsynchronised, plain),
    }
    for other in range(len(UNEVEN_CORES)):
        contenders[f"alone_{other}"] = functools.partial(alone, plain, other)
    ddp.epoch()
    plain.epoch()
    return {**interleave(contenders, rounds=11, warmup=0), "shares": ours.loader.shares}


def even() -> dict[str, Any]:
    """Adds rounds until DDP agrees with itself. Paceline's own times play no part in stopping.

    A sample is an epoch of one step, so that a pair lies as close together in time as it can. That
    also charges Paceline's work at the start and end of an epoch to every step.
    """
    limit_own_cpu(EVEN_CORES)
    ours: Any = balanced(1)
    contenders = {"paceline": ours.epoch, "ddp": stock(1).epoch, "ddp_again": stock(1).epoch}
    start = time.monotonic()
    samples = interleave(contenders, rounds=30, warmup=2)
    while _longest(time.monotonic() - start) < EVEN_SECONDS:
        if _agree(samples["ddp_again"], samples["ddp"]):
            break
        for name, more in interleave(contenders, rounds=2, warmup=0).items():
            samples[name] += more
    return {**samples, "shares": ours.loader.shares}


def recovery() -> list[dict[str, Any]]:
    rank = dist.get_rank()
    ours: Any = balanced(300)
    steps = ours.steps()

    def run(count: int, cores: list[float]) -> list[dict[str, Any]]:
        limit_own_cpu(cores[rank])
        records, used = [], torch.zeros(count, dtype=torch.float64)
        for index in range(count):
            start = time.process_time()
            records.append({"seconds": next(steps), "shares": ours.loader.shares})
            used[index] = time.process_time() - start
        dist.all_reduce(used)
        return [
            {**record, "busy": cpu / (record["seconds"] * sum(cores))}
            for record, cpu in zip(records, used.tolist(), strict=True)
        ]

    trials = []
    for slowed in (0, 1, 2, 0, 1):
        halved = [cores / 2 if n == slowed else cores for n, cores in enumerate(UNEVEN_CORES)]
        before = run(20, list(UNEVEN_CORES))[-7:]
        trials.append({"rank": slowed, "before": before, "after": run(25, halved)})
    return trials


def _agree(first: list[float], second: list[float]) -> bool:
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    return abs(paired(first, second) - 1) <= 0.02 and stdev(ratios) <= 0.01 * len(ratios) ** 0.5


def _longest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


if __name__ == "__main__":
    pin(int(os.environ["RANK"]))
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    stock(1).epoch()  # Loads all that DDP needs before the quotas fall.
    cases = {"uneven": uneven, "even": even, "recovery": recovery}
    samples = {}
    for name in sys.argv[1:]:
        if dist.get_rank() == 0:
            print(f"Timing the {name} case, which takes a few minutes", flush=True)
        samples[name] = cases[name]()
    report(samples)
    limit_own_cpu(None)
    dist.barrier()
