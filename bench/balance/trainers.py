"""The contenders. All run the same loop."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import paceline
from bench.balance.workloads import Workload


class Trainer:
    def __init__(
        self, work: Workload, model: nn.Module, loader: Any, samples: int, weight: float = 1
    ) -> None:
        self.loader, self.samples = loader, samples
        self._work, self._model, self._weight = work, model, weight
        self._parameters: Iterable[nn.Parameter] = list(model.parameters())
        self._optimizer = work.optimizer(self._parameters)

    def steps(self, batches: Iterable[Any] | None = None) -> Iterator[float]:
        """Train an epoch, and give the seconds that each step took."""
        start = time.perf_counter()
        for x, y in self.loader if batches is None else batches:
            self._optimizer.zero_grad()
            (self._work.loss(self._model, x, y) * self._weight).backward()
            if self._work.clip:
                nn.utils.clip_grad_norm_(self._parameters, self._work.clip)
            self._optimizer.step()
            yield time.perf_counter() - start
            start = time.perf_counter()

    def epoch(self) -> float:
        """Seconds for each sample, from when all ranks start until all have finished."""
        dist.barrier()
        start = time.perf_counter()
        sum(self.steps())
        return _longest(time.perf_counter() - start) / self.samples

    def stepper(self, folder: str | None) -> Callable[[], float]:
        """Each call times one more step of one endless run, with checkpoints in any `folder`."""
        paceline.checkpoint(self.loader, {"optimizer": self._optimizer}, directory=folder)
        steps = self.steps(self.loader.steps(10**6))

        def step() -> float:
            dist.barrier()
            start = time.perf_counter()
            next(steps)
            return _longest(time.perf_counter() - start)

        return step

    def alone(self, rank: int) -> float:
        """Time one rank while the others sleep."""
        dist.barrier()
        return _longest(sum(self.steps()) / self.samples if dist.get_rank() == rank else 0.0)

    def unsynchronised(self) -> float:
        dist.barrier()
        speed = torch.tensor(self.samples / sum(self.steps()))
        dist.all_reduce(speed)
        return 1 / float(speed)


def stock(
    work: Workload, steps: int, bucket_mb: float | None = None, shares: Sequence[int] = ()
) -> Trainer:
    """DDP, with even shares unless others are given."""
    size = dist.get_world_size()
    share = shares[dist.get_rank()] if shares else work.batch // size
    model = DistributedDataParallel(
        work.model(), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
    )
    loader = DataLoader(work.data(steps * share), share, shuffle=True)
    trainer = Trainer(work, model, loader, steps * work.batch, share * size / work.batch)
    for _ in range(-(-2 // steps)):  # DDP rebuilds its buckets in the second step.
        trainer.epoch()
    return trainer


def prepared(work: Workload, steps: int, *, balance: bool = True) -> Trainer:
    torch.manual_seed(0)
    data = work.data(steps * work.batch)
    loader = DataLoader(data, work.batch, shuffle=True)
    trainer = Trainer(work, *paceline.prepare(work.model(), loader, balance=balance), len(data))
    for _ in range(work.settle_steps // steps):
        trainer.epoch()
    return trainer


def single(work: Workload, batch: int, steps: int) -> Trainer:
    data = work.data(steps * batch)
    trainer = Trainer(work, work.model(), DataLoader(data, batch, shuffle=True), len(data))
    trainer.epoch()
    return trainer


def _longest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)
