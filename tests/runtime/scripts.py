"""Small training scripts. Each runs with or without Paceline, so it is its own oracle."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

import paceline
from paceline.balance.balancer import Balancer
from paceline.balance.shares import proportional


class Points(Dataset):
    """Generated points in three classes, each with its own index."""

    def __init__(self, count=50):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(count, 6, generator=generator, dtype=torch.float64)
        self.y = torch.randint(3, (count,), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index], int(index)


class Stream(IterableDataset):
    def __iter__(self):
        points, worker = Points(), torch.utils.data.get_worker_info()
        order = torch.randperm(50).tolist()
        if worker:
            order = [index for index in order if index % worker.num_workers == worker.id]
        return (points[index] for index in order)


def mlp(middle=None):
    return nn.Sequential(nn.Linear(6, 8), middle or nn.Tanh(), nn.Linear(8, 3)).double()


def plain(model, loader, **options):
    """Stands where `paceline.prepare` does, in the single-process run."""
    return model, loader


def shuffle_shares():
    """Make the shares change at every step, to any split: timings would not do that on demand."""
    steps = itertools.count()

    def observe(self, seconds, *, room=None):
        dice = random.Random(next(steps))
        weights = [dice.random() ** 2 + 0.01 for _ in self.shares]
        self.shares = proportional(self.batch, weights, self._limits, least=self._least)

    Balancer.observe = observe


def fit(prepare, *, model=mlp, data=Points, loss=None, epochs=3, options=None, **loader_options):
    """Train with momentum and weight decay. Returns the parameters and each step's samples."""
    torch.manual_seed(0)
    random.seed(0)
    model = model()
    if "batch_sampler" in loader_options:
        loader_options["batch_sampler"] = loader_options["batch_sampler"]()
    else:
        loader_options = {"batch_size": 16, "shuffle": True, **loader_options}
    model, loader = prepare(model, DataLoader(data(), **loader_options), **(options or {}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    seen = []
    for _ in range(epochs):
        for x, y, index in loader:
            optimizer.zero_grad()
            (loss(model, x, y) if loss else F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            seen.append(index.tolist())
    return model.state_dict(), seen


def with_paceline(script, *args, **kwargs):
    shuffle_shares()
    return script(paceline.prepare, *args, **kwargs)


def batches_of(seen_by_rank):
    """Put the ranks' parts together again. A rank with no share repeats the batch's first."""
    return [
        list(dict.fromkeys(itertools.chain(*parts))) for parts in zip(*seen_by_rank, strict=True)
    ]
