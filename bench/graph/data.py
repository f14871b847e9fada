"""A generated dynamic graph with the skew of SNAP's CollegeMsg, and the task trained on it."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from paceline import graph

WINDOW, GROUPS, BATCH = 4, 64, 16
FEATURES, HIDDEN = 32, 64

SCALE = 3
"""Times CollegeMsg's 1,899 people, and its 951 distinct pairs in a mean week."""

VARIATION = 1.38
"""The standard deviation of CollegeMsg's daily edge counts, over their mean."""

PERSISTENCE = 0.87
"""The correlation of their logarithms from one day to the next."""

ACTIVITY = 1.54
"""The lognormal spread at which a tenth of the people take part in 60% of messages, as there."""


def relative_sizes(count: int, dice: torch.Generator) -> Tensor:
    """Lognormal with mean 1 and exactly `VARIATION`, in the order of a random walk."""
    walk = torch.randn(count, generator=dice)
    for index in range(1, count):
        walk[index] = PERSISTENCE * walk[index - 1] + math.sqrt(1 - PERSISTENCE**2) * walk[index]
    normal = torch.special.ndtri((walk.argsort().argsort() + 0.5) / count)
    candidates = (torch.linspace(0.5, 2, 301)[:, None] * normal).softmax(dim=1) * count
    sizes: Tensor = candidates[(candidates.std(dim=1, correction=0) - VARIATION).abs().argmin()]
    return sizes


def snapshots(count: int, scale: float) -> list[Data]:
    dice = torch.Generator().manual_seed(0)
    activity = (ACTIVITY * torch.randn(round(1899 * scale), generator=dice)).exp()
    found = []
    for size in relative_sizes(count, dice).tolist():
        ends = torch.multinomial(activity, 2 * math.ceil(951 * scale * size), True, generator=dice)
        ids, edges = ends.view(2, -1).unique(return_inverse=True)
        x, y = (torch.randn(len(ids), width, generator=dice) for width in (FEATURES, 1))
        found.append(Data(x=x, y=y, edge_index=to_undirected(edges), n_id=ids))
    return found


def groups(scale: float = SCALE) -> list[graph.Group]:
    return graph.groups(snapshots(GROUPS + WINDOW - 1, scale), window=WINDOW, horizon=0)


def batches(steps: int, seed: int) -> list[list[int]]:
    """Shuffled epochs, one after another."""
    dice = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(GROUPS, generator=dice) for _ in range(steps * BATCH // GROUPS + 1)]
    return torch.cat(epochs).view(-1, BATCH)[:steps].tolist()


def loss(output: Tensor, group: graph.Group) -> Tensor:
    return F.mse_loss(output, group.target.y)
