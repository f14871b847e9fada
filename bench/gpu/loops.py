"""One training loop, under stock DDP and under Paceline."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import paceline
from bench.gpu.delay import delay
from bench.gpu.model import Shape, Transformer


class Tokens(Dataset[Tensor]):
    """Overlapping windows on one random text."""

    def __init__(self, shape: Shape, count: int) -> None:
        dice = torch.Generator().manual_seed(0)
        text = torch.randint(shape.vocabulary, (count + shape.context,), generator=dice)
        self._windows = text.unfold(0, shape.context + 1, 1)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Tensor:
        return self._windows[index]


class Times(NamedTuple):
    """Seconds per step, on the rank that took longest."""

    step: float
    host: float
    """For the host to queue a step on a device that has nothing left to do."""


@dataclass(frozen=True)
class Workload:
    """What every contender trains."""

    shape: Shape
    share: int
    """Sequences per rank in a step, when shares are even."""
    steps: int
    """In an epoch, at least two."""
    compiler: str | None
    """The back end of torch.compile, or None for eager mode."""

    def parts(self) -> tuple[nn.Module, Tokens, int]:
        """A new model, the data and the global batch size."""
        torch.manual_seed(0)
        batch = self.share * dist.get_world_size()
        model = Transformer(self.shape).to(paceline.init().device)
        return model, Tokens(self.shape, self.steps * batch), batch


class Trainer:
    """AdamW on float32 weights, under bfloat16 autocast."""

    def __init__(self, model: Any, loader: Any) -> None:
        self.model, self.loader = model, loader
        self.delay_per_sample = 0.0
        self._device = paceline.init().device
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def epoch(self, *, exchanging: bool = True) -> Times:
        """Collective. Time from when all devices are idle until all are idle again.

        The epoch's start and end are left out, as a real one has thousands of steps. It does end
        here, or Paceline would take the other contenders' turns for part of its last step.
        """
        steps, batches = len(self.loader), iter(self.loader)
        first, queued = next(batches), []
        self._synchronize()
        longest(0.0)
        start = time.perf_counter()
        with nullcontext() if exchanging else self.model.no_sync():
            self._step(first)
            for tokens in islice(batches, steps - 1):
                queued.append(time.perf_counter() - start)
                self._step(tokens)
        self._synchronize()
        seconds = time.perf_counter() - start
        next(batches, None)
        return Times(longest(seconds) / steps, longest(queued[0]))

    def check_replicas(self) -> None:
        """Collective. The ranks train on different data, so only an exchange keeps them equal."""
        total = sum(float(p.detach().double().abs().sum()) for p in self.model.parameters())
        if not longest(total) + longest(-total) <= 1e-7 * total:
            raise RuntimeError("the replicas differ, so these steps did not exchange gradients")

    def _step(self, tokens: Tensor) -> None:
        if self.delay_per_sample:
            delay(self._device, self.delay_per_sample * len(tokens))
        tokens = tokens.to(self._device, non_blocking=True)
        with torch.autocast(self._device.type, torch.bfloat16):
            logits = self.model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def stock(workload: Workload, bucket_mb: int) -> Trainer:
    module, data, _ = workload.parts()
    model: Any = DistributedDataParallel(
        module, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
    )
    if workload.compiler:
        # Its shapes never change. This also keeps it from sharing compiled code with Paceline.
        model = torch.compile(model, backend=workload.compiler, dynamic=False)
    sampler: DistributedSampler[Tensor] = DistributedSampler(data)
    return Trainer(model, DataLoader(data, workload.share, sampler=sampler, pin_memory=_pinning()))


def prepared(workload: Workload, *, balance: bool) -> Trainer:
    module, data, batch = workload.parts()
    loader = DataLoader(data, batch, shuffle=True, pin_memory=_pinning())
    model: Any
    model, shares = paceline.prepare(module, loader, balance=balance)
    if workload.compiler:
        model = torch.compile(model, backend=workload.compiler)
    return Trainer(model, shares)


def longest(seconds: float) -> float:
    """Collective. It passes through the hosts, and leaves the devices alone."""
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def _pinning() -> bool:
    return paceline.init().device.type == "cuda"
