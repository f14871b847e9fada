"""The workload, which is the same for every contender. The clicks are generated."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from bench.embedding.sizes import BATCH, DIM, FIELDS, IDS, LEARNING_RATE, SKEW, STEPS

Batch = tuple[Tensor, Tensor]


@functools.cache
def skewed(ids: int, number: int) -> Batch:
    """A batch in which each field's ids follow Zipf's law, in an order that says nothing."""
    dice = np.random.default_rng(number)
    cumulative, shuffled = _popularity(ids)
    drawn = shuffled[np.searchsorted(cumulative, dice.random((BATCH, FIELDS)))]
    labels = (dice.random(BATCH) < 0.25).astype(np.float32)
    return torch.from_numpy(drawn), torch.from_numpy(labels)


@functools.cache
def _popularity(ids: int) -> tuple[Any, Any]:
    cumulative = np.cumsum(np.arange(1, ids + 1) ** -SKEW)
    return cumulative / cumulative[-1], np.random.default_rng(0).permutation(ids)


class Clicks(Dataset[Batch]):
    """Each pass has the next `steps` batches, so no contender meets a batch twice."""

    def __init__(self, batch: Callable[[int], Batch] | None = None, steps: int = STEPS) -> None:
        self._batch = batch or functools.partial(skewed, IDS)
        self.steps, self._first = steps, -steps

    def advance(self) -> None:
        self._first += self.steps

    def draw_ahead(self) -> None:
        for step in range(self.steps):
            self._batch(self._first + step)

    def __len__(self) -> int:
        return self.steps * BATCH

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        step, start = divmod(indices[0], BATCH)
        ids, labels = self._batch(self._first + step)
        return ids[start : start + len(indices)], labels[start : start + len(indices)]

    def loader(self) -> DataLoader[Batch]:
        return DataLoader(self, BATCH, collate_fn=lambda batch: batch)

    def __iter__(self) -> Iterator[Batch]:
        """This rank's even share of each batch."""
        first, last = (BATCH * (dist.get_rank() + n) // dist.get_world_size() for n in (0, 1))
        for start in range(0, len(self), BATCH):
            yield self.__getitems__(range(start + first, start + last))


class Model(nn.Module):
    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table
        torch.manual_seed(0)
        self.dense = nn.Sequential(nn.Linear(FIELDS * DIM, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, ids: Any) -> Tensor:
        logits: Tensor = self.dense(self.table(ids).flatten(1))
        return logits.squeeze(1)


class Trainer:
    """The same loop for every contender. `after` is its own part of the optimiser's step."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Iterable[nn.Parameter],
        data: Clicks,
        batches: Iterable[Any],
        after: Callable[[], object] = lambda: None,
    ) -> None:
        self.model, self.data, self._batches, self._after = model, data, batches, after
        self._optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE)

    def run(self) -> float:
        """Seconds a step, from when all ranks start a pass until all have finished it."""
        self.data.advance()
        self.data.draw_ahead()
        dist.barrier()
        start = time.perf_counter()
        for ids, labels in self._batches:
            self._optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(self.model(ids), labels)
            loss.backward()
            self._optimizer.step()
            self._after()
        seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if not loss.isfinite():
            raise RuntimeError(f"the loss is {loss}")
        return float(seconds) / self.data.steps
