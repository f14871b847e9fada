"""The model that both contenders train, and the log that each of their processes keeps."""

import itertools
import json
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

RANKS, WIDTH = 3, 512


@dataclass(frozen=True)
class Plan:
    folder: str
    steps: int
    batch: int = 192
    fatal_step: int | None = None
    """The last rank is killed in its forward pass."""

    def encode(self) -> str:
        return json.dumps(vars(self))


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    members: int
    samples: list[int]


def model() -> nn.Module:
    """Four megabytes of weights."""
    torch.manual_seed(0)
    blocks = (layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
    return nn.Sequential(*blocks, nn.Linear(WIDTH, 10))


class Data(TensorDataset):
    """The indices of generated samples, in a single epoch."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(torch.arange(plan.steps * plan.batch))
        generator = torch.Generator().manual_seed(1)
        self._x = torch.randn(4096, WIDTH, generator=generator)
        self._y = torch.randint(10, (4096,), generator=generator)

    def loss(self, network: nn.Module, indices: Tensor) -> Tensor:
        rows = indices % len(self._x)
        return nn.functional.cross_entropy(network(self._x[rows]), self._y[rows])


class Log:
    def __init__(self, plan: Plan, rank: int) -> None:
        self._fatal_step = plan.fatal_step if rank == RANKS - 1 else None
        self._file = Path(plan.folder, f"log-{rank}-{os.getpid()}").open("w", buffering=1)  # noqa: SIM115

    def begin(self, step: int) -> None:
        if step == self._fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def end(self, step: int, members: int, indices: Tensor) -> None:
        print(json.dumps([step, time.monotonic(), members, indices.tolist()]), file=self._file)


def read(folder: Path, rank: int | str = "*") -> list[Entry]:
    """Of a step that a process took twice, only the second counts."""
    entries: list[Entry] = []
    for file in folder.glob(f"log-{rank}-*"):
        whole_lines = file.read_text().split("\n")[:-1]
        found = (Entry(*json.loads(line)) for line in whole_lines)
        entries += {entry.step: entry for entry in found}.values()
    return entries


def gaps(entries: Sequence[Entry]) -> list[float]:
    return [later.time - entry.time for entry, later in itertools.pairwise(entries)]
