"""What the ranks train. The data is random: only time is measured."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from bench import language


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    data: Callable[[int], TensorDataset]
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    batch: int
    bucket_mbs: tuple[float, ...]
    """Those that DDP tries beside its default."""
    settle_steps: int
    """Untimed steps in which the shares and the gradient exchange are found."""
    clip: float | None = None


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 14 * 14, 16), nn.ReLU(), nn.Linear(16, 10)),
    )


def _images(count: int) -> TensorDataset:
    return TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(10, (count,)))


def _sequences(tokens: int, vocabulary: int, count: int) -> TensorDataset:
    rows = torch.randint(vocabulary, (count, tokens))
    return TensorDataset(rows, rows)


def _next_token(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = model(tokens, labels=labels).loss
    return loss


CNN = Workload(
    _cnn,
    _images,
    lambda model, x, y: F.cross_entropy(model(x), y),
    partial(torch.optim.SGD, lr=0.001, momentum=0.9),
    batch=168,
    bucket_mbs=(0.05, 0.25),
    settle_steps=60,
)
LANGUAGE = Workload(
    language.llama,
    partial(_sequences, language.TOKENS, language.VOCABULARY),
    _next_token,
    partial(torch.optim.AdamW, lr=5e-5, fused=True),
    batch=language.BATCH,
    bucket_mbs=(1, 4),
    settle_steps=24,
    clip=1.0,
)
SHORT = Workload(
    partial(language.llama, layers=2, width=64, feed_forward=172, vocabulary=512),
    partial(_sequences, 64, 512),
    _next_token,
    LANGUAGE.optimizer,
    batch=language.BATCH,
    bucket_mbs=(0.05, 0.25),
    settle_steps=120,
    clip=1.0,
)
